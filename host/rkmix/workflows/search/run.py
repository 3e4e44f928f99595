"""One search, from the config to the confirmed pick."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

from rkmix.bench.cluster.connect import open_cluster
from rkmix.bench.connect import open_bench
from rkmix.bench.interface import Bench
from rkmix.core.deadline import Deadline, Stopped
from rkmix.core.files import write_atomically
from rkmix.core.settings import Objective
from rkmix.core.variant import Base, short_hash
from rkmix.cost.profile import CostProfile, default_profile, profile_hash, profile_json
from rkmix.cost.store import load_profile
from rkmix.errors import InputError, ToolkitError
from rkmix.evaluate.evaluation import Evaluator
from rkmix.evaluate.sanity import load_checked
from rkmix.evaluate.scoring import Scoring
from rkmix.inputs.config import Config, dump_config
from rkmix.inputs.model_files import hash_model_files
from rkmix.inputs.usage import describe_usage
from rkmix.inputs.workload import Workload
from rkmix.progress import Progress, Step
from rkmix.search.budget import Budget
from rkmix.store.export import Export
from rkmix.store.folder import CONFIG_FILE, PROFILE_FILE, REPORT_FILE, RunFolder
from rkmix.store.notes import run_notes, slow_layer_notes
from rkmix.store.records import OwnBuild, RunInfo
from rkmix.store.results import Figures, check_budget
from rkmix.toolkit.builders import local_builders
from rkmix.toolkit.building import VariantBuilder
from rkmix.toolkit.quantizer import Quantizer
from rkmix.workflows.search import finalists
from rkmix.workflows.search.controller import Controller
from rkmix.workflows.search.own_build import check_own_build, measure_own_build
from rkmix.workflows.search.planning import Planner
from rkmix.workflows.search.trials import TrialRunner
from rkmix_agent.runtimes.hardware import core_mask_bits
from rkmix_agent.runtimes.interface import AccuracySource, LatencySource, ModelError

BOARD_KIND = "kind of board"  # a part of the fingerprint
# These change how much is tried, and not what a finished trial means.
_SETTINGS_FREE_TO_CHANGE = {"trials", "baseline", "build_timeout", "placement", "split"}


@dataclass(frozen=True)
class SearchResult:
    run: Path
    name: str
    metric: str
    reference_score: float  # FP32's
    objective: Objective
    accuracy_source: AccuracySource
    latency_source: LatencySource
    front: tuple[Figures, ...]  # fastest first
    baselines: tuple[Figures, ...]  # the toolkit's own all-INT8 and all-FP16
    pick: Figures  # the nearest, if there are `misses`
    misses: tuple[str, ...]
    trials: int
    reused_trials: int
    failed_trials: int
    builds: int
    seconds: float
    out_of_time: bool
    notes: tuple[str, ...]
    report: Path
    splits: tuple[Figures, ...] = ()  # the variants that end on the CPU, fastest first
    requested: tuple[Figures, ...] = ()  # those of a type that the config asks for, such as w4a16
    own_build: OwnBuild | None = None  # `search.baseline`


def run_search(
    config: Config,
    run: RunFolder,
    boards: Sequence[str],
    budget: Budget,
    profile: str | Path | None,
    scheduler: str | None,
    progress: Progress,
    deadline: Deadline,
    start_from: Export | None = None,
) -> SearchResult:
    start = time.monotonic()
    reading, fp32, calibrating, tuning, measuring, confirming = Step.series(progress, 6)
    target = config.model.target
    check_one_core(config, budget)
    costs = cost_profile(profile or _begun_with(run, target), target)
    if own_file := config.search.baseline:
        check_own_build(own_file, target, bool(boards))
    with ExitStack() as stack:
        scratch = stack.enter_context(run.claim())
        # Workers take seconds to import the toolkit, so they start before anything is read.
        join_cluster = partial(open_cluster, build_timeout=config.search.build_timeout)
        cluster = stack.enter_context(join_cluster(scheduler)) if scheduler else None
        builders = cluster or stack.enter_context(local_builders(config.search, scratch))
        connect = partial(
            open_bench,
            target=target,
            profile=costs,
            scratch=scratch,
            progress=progress,
            shard_slots=False,
        )
        emulated = None if boards else stack.enter_context(connect(slots=1 if cluster else None))

        workload = load_checked(config, scratch, reading)
        model_files = hash_model_files(config.model)
        for note in workload.notes:
            progress.note(note)
        fingerprint = run_fingerprint(workload, costs)
        run.check_unchanged(fingerprint)
        bench = emulated or stack.enter_context(connect(boards))
        bench = cluster.simulating(bench) if cluster else bench
        fingerprint |= bench_fingerprint(bench, target)
        _check_cores(bench, config)
        stored = run.info().fingerprint if run.exists else {}
        run.check_unchanged(dict.fromkeys(stored, "") | fingerprint)  # a part may have gone too

        scoring = Scoring.of(workload, scratch)
        quantizer = Quantizer(
            scoring.source, run.bases, builders, scratch, config.search, tuning, deadline
        )
        quantizer.start_calibrating(Base())
        command = options_of(boards, profile, budget)
        command += ("--start-from", str(start_from.folder)) if start_from else ()
        evaluator, info = begin_run(workload, scoring, bench, fingerprint, budget, command, fp32)
        # Notes come from planning, so those of a plan that failed go when it is tried again.
        info = replace(info, notes=run.info().notes if run.has_plan else workload.notes)
        info = replace(info, model_files=model_files, finished=False)
        if own_file and run.exists:
            info = replace(info, own_build=run.info().own_build)
        run.save_info(info)
        write_atomically(run.path / CONFIG_FILE, dump_config(config).encode())
        write_atomically(run.path / PROFILE_FILE, profile_json(costs))

        builder = VariantBuilder(quantizer, builders, scratch)
        runner = TrialRunner(run, builder, bench, evaluator, costs, progress)
        stack.callback(runner.stop, builders)
        planner = Planner(quantizer, builder, costs, config.deploy)
        controller = Controller(info, planner, runner, measuring, deadline)
        calibrating.stage("Calibrating plain INT8")
        controller.search(start_from)
        if not controller.results.complete:
            failed = next(iter(controller.results.trials.values()))
            raise ToolkitError(f"No variant worked: {failed.error}. See {run.log(failed.id)}")
        confirming.stage("Picking a variant")
        if info.latency_source == "measured":
            try:
                finalists.confirm(
                    runner, info, connect, scratch / "finalists", confirming, deadline
                )
            except Stopped:
                controller.out_of_time = True
        picked = runner.trials[controller.results.pick(budget).point.id]
        untested = [t for t in (picked, controller.results.split_pick(budget)) if t and not t.test]
        if workload.test and untested:
            passes = 1 + len(untested)
            confirming.stage("Confirming the pick on the test set", passes * len(workload.test))
            tester = Evaluator(scoring, scoring.prepare(workload.test, progress), info.mode)
            for trial in untested:
                artifact = run.artifact(trial, scratch / "picks" / trial.id)
                test = tester.evaluate(bench, artifact, progress.advance)
                runner.record(replace(trial, test=test))
        if own_file:
            confirming.stage("Measuring your build")
            own = measure_own_build(
                own_file, info.own_build, picked, runner, builders, scratch / "own"
            )
            controller.info = replace(controller.info, own_build=own)
        controller.info = replace(controller.info, finished=True)
        run.save_info(controller.info)

    results = controller.results
    chosen = results.pick(info.budget)
    baselines = (results.baseline("int8"), results.baseline("fp16"))
    splits = (results.figures(trial) for trial in results.complete if trial.variant.split)
    return SearchResult(
        run=run.path,
        name=info.name,
        metric=info.metric,
        reference_score=info.reference.points,
        objective=info.objective,
        accuracy_source=info.accuracy_source,
        latency_source=info.latency_source,
        front=tuple(map(results.figures, results.front())),
        baselines=tuple(results.figures(trial) for trial in baselines if trial),
        pick=results.figures(results.trials[chosen.point.id]),
        misses=chosen.misses,
        trials=len(results.trials),
        reused_trials=runner.reused,
        failed_trials=sum(trial.status == "failed" for trial in results.trials.values()),
        builds=builder.builds,
        seconds=time.monotonic() - start,
        out_of_time=controller.out_of_time,
        report=run.path / REPORT_FILE,
        splits=tuple(sorted(splits, key=lambda row: row.latency_ms)),
        requested=tuple(results.figures(t) for t in results.requested() if t in results.eligible),
        own_build=results.info.own_build,
        notes=(
            *results.info.notes[len(workload.notes) :],
            *run_notes(results, chosen, info.budget),
            *slow_layer_notes(picked, run.table(picked.id)),
        ),
    )


def check_one_core(config: Config, budget: Budget) -> None:
    wants_throughput = config.search.objective == "throughput" or budget.min_fps is not None
    if wants_throughput and config.deploy.mode.shares_cores:
        raise InputError(
            "Throughput is for one context on each core, and deploy.core_mask spreads one context "
            'over several. Set it to "0", or search for latency.'
        )


def _check_cores(bench: Bench, config: Config) -> None:
    try:
        core_mask_bits(config.deploy.mode.core_mask, bench.info.runtime)
    except ModelError as error:
        raise InputError(f"Board {bench.info.name}: deploy's {error}.") from None


def _begun_with(run: RunFolder, target: str) -> Path | None:
    """A search keeps the shipped profile that it began with, though a newer one has come since."""
    stored = run.path / PROFILE_FILE
    if run.exists and stored.exists() and "--profile" not in run.info().command:
        return stored if load_profile(stored).target == target else None
    return None


def cost_profile(name: str | Path | None, target: str) -> CostProfile:
    profile = load_profile(name) if name else default_profile(target)
    if not profile.target.startswith(target):
        raise InputError(
            f"The profile '{name}' is for {profile.target}, and the config's target is {target}. "
            "Calibrate a board with that chip, or change model.target."
        )
    return profile


def run_fingerprint(workload: Workload, costs: CostProfile) -> dict[str, str]:
    config = workload.config
    return {
        **workload.fingerprint,
        "target": config.model.target,
        "deploy settings": short_hash(config.deploy.model_dump(exclude_defaults=True)),
        "search settings": short_hash(
            config.search.model_dump(exclude=_SETTINGS_FREE_TO_CHANGE, exclude_defaults=True)
        ),
        "cost profile": profile_hash(costs),
        "toolkit version": version("rknn-toolkit2"),
    }


def bench_fingerprint(bench: Bench, target: str) -> dict[str, str]:
    runtime = bench.info.runtime
    if not runtime.soc.startswith(target) and {runtime.soc, target} != {"rk3566", "rk3568"}:
        raise InputError(
            f"Board {bench.info.name} has an {runtime.soc}, and the config's target is {target}. "
            "Change model.target, or use another board."
        )
    software = {name: runtime.versions.get(name) for name in ("runtime", "driver")}
    return {
        BOARD_KIND: f"{runtime.accuracy_source}, {runtime.latency_source}",
        "board software": short_hash(software),
    }


def begin_run(
    workload: Workload,
    scoring: Scoring,
    bench: Bench,
    fingerprint: dict[str, str],
    budget: Budget,
    command: tuple[str, ...],
    progress: Progress,
) -> tuple[Evaluator, RunInfo]:
    """Scores the FP32 model, and refuses a budget that this run could not judge."""
    config, runtime = workload.config, bench.info.runtime
    progress.stage("Running the FP32 model", len(workload.validation))
    data = scoring.prepare(workload.validation, progress, keeps_outputs=True)
    evaluator = Evaluator(scoring, data, config.deploy.mode)
    info = RunInfo(
        name=config.name,
        target=config.model.target,
        metric=scoring.name,
        reference=evaluator.reference,
        samples=len(evaluator.samples),
        objective=config.search.objective,
        mode=config.deploy.mode,
        keep_io_dtypes=config.deploy.keep_io_dtypes,
        board=bench.info.name,
        accuracy_source=runtime.accuracy_source,
        latency_source=runtime.latency_source,
        versions={
            "rkmix": version("rkmix"),
            "toolkit": version("rknn-toolkit2"),
            **runtime.versions,
        },
        fingerprint=fingerprint,
        budget=budget,
        command=command,
        batch=workload.batch.size,
        npu_cores=runtime.npu_cores,
        usage=describe_usage(workload),
    )
    check_budget(budget, info, bench.info.measures_energy)
    return evaluator, info


def options_of(
    boards: Sequence[str], profile: str | Path | None, budget: Budget
) -> tuple[str, ...]:
    words = [word for board in boards for word in ("--board", board)]
    words += ["--profile", str(profile)] if profile else []
    for name, limit in vars(budget).items():
        if limit is not None and limit is not False:
            words.append(f"--{name.replace('_', '-')}")
            if limit is not True:
                words.append(f"{limit:g}")
    return tuple(words)
