"""Applies an export's choices to new weights, another input shape or another chip."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from rkmix.bench.connect import open_bench
from rkmix.core.outputs import Outputs
from rkmix.core.toml_files import validate
from rkmix.core.variant import Base
from rkmix.errors import InputError
from rkmix.evaluate.evaluation import Evaluator
from rkmix.evaluate.sanity import load_checked
from rkmix.evaluate.scoring import Scoring
from rkmix.inputs.config import HUB_PREFIX, Config, dump_config, load_config
from rkmix.inputs.model_files import hash_model_files
from rkmix.progress import SILENT, Progress, Step
from rkmix.search.budget import DEFAULT_DROP, Budget
from rkmix.store.export import (
    Export,
    Manifest,
    check_destination,
    make_manifest,
    open_export,
    write_export,
)
from rkmix.store.records import Trial
from rkmix.store.results import Figures, Results
from rkmix.store.samples import SAMPLES_FILE
from rkmix.toolkit.bases import BaseStore
from rkmix.toolkit.builders import local_builders, scratch_for
from rkmix.toolkit.quantizer import Quantizer
from rkmix.workflows.rebuilding import build_again, check_rebuildable
from rkmix.workflows.search.finalists import final_timings, sustained_run
from rkmix.workflows.search.run import (
    begin_run,
    bench_fingerprint,
    check_one_core,
    cost_profile,
    options_of,
    run_fingerprint,
)
from rkmix.workflows.search.trials import compiled_trial, measure_trial

SEARCH_CONFIG = "search.toml"


@dataclass(frozen=True)
class RebuildResult:
    """If there are `misses`, no export is written: `folder` is None, and `search` holds the words
    of a command that searches the new model from the old choices."""

    folder: Path | None
    metric: str
    old_reference_score: float  # FP32's
    reference_score: float
    old: Figures
    new: Figures
    budget: Budget
    misses: tuple[str, ...]
    search: tuple[str, ...]
    notes: tuple[str, ...]
    seconds: float


def rebuild(
    export: Path | str,
    out: Path | str,
    *,
    model: Path | str | None = None,
    shapes: Sequence[Sequence[int]] = (),
    target: str | None = None,
    config: Path | str | Config | None = None,
    boards: Sequence[str] = (),
    budget: Budget | None = None,
    profile: str | Path | None = None,
    progress: Progress = SILENT,
) -> RebuildResult:
    """`config` replaces the export's own, and `model`, `shapes` and `target` replace those keys
    of it. `budget` defaults to the one that the export was picked under."""
    began, old, out = time.monotonic(), open_export(export), Path(out).absolute()
    check_rebuildable(old)
    if out.resolve() == old.folder.resolve():
        raise InputError("--out is the export itself, which would be lost. Choose another.")
    if not isinstance(config, Config):
        config = load_config(config) if config else old.config
    config = _changed(config, old, model, shapes, target)
    budget = budget or _budget_of(old.manifest)
    check_one_core(config, budget)
    with scratch_for(out) as scratch, ExitStack() as stack:
        result = _rebuild(old, out, config, boards, budget, profile, scratch, stack, progress)
    return replace(result, seconds=time.monotonic() - began)


def _rebuild(
    old: Export,
    out: Path,
    config: Config,
    boards: Sequence[str],
    budget: Budget,
    profile: str | Path | None,
    scratch: Path,
    stack: ExitStack,
    progress: Progress,
) -> RebuildResult:
    reading, fp32, calibrating, measuring = Step.series(progress, 4)
    before, target, mode = old.manifest, config.model.target, config.deploy.mode
    costs = cost_profile(profile, target)
    builders = stack.enter_context(local_builders(config.search, scratch))
    bench = stack.enter_context(
        open_bench(boards, target=target, profile=costs, scratch=scratch, progress=progress)
    )
    workload = load_checked(config, scratch, reading)
    fingerprint = run_fingerprint(workload, costs) | bench_fingerprint(bench, target)
    check_destination(out, fingerprint)

    scoring, bases = Scoring.of(workload, scratch), BaseStore(scratch / "bases")
    quantizer = Quantizer(scoring.source, bases, builders, scratch, config.search, calibrating)
    base = before.variant.base
    quantizer.start_calibrating(Base() if base.rewrites else base)  # rewrites start from that one
    options = options_of(boards, profile, budget)
    evaluator, info = begin_run(workload, scoring, bench, fingerprint, budget, options, fp32)
    info = replace(info, model_files=hash_model_files(config.model))

    calibrating.stage("Calibrating")
    choices, build = build_again(old, quantizer, builders, scratch / "build")
    measuring.stage("Measuring the new build", len(workload.validation))
    blank = Trial(choices.variant.id, before.figures.role, choices.variant, "failed")
    keep = build.artifact.rknn.path.with_name(SAMPLES_FILE)
    trial = compiled_trial(blank, build, costs, mode)
    trial = measure_trial(trial, build, bench, evaluator, progress.advance, keep=keep)
    if info.latency_source == "measured":  # as closely as a search's finalists
        [timing] = final_timings(bench, evaluator, [build.artifact])
        sustained = sustained_run(bench, evaluator, build.artifact) if info.npu_cores else None
        trial = replace(trial, final_timing=timing, sustained=sustained)
    if workload.test:
        tester = Evaluator(scoring, scoring.prepare(workload.test), mode)
        trial = replace(trial, test=tester.evaluate(bench, build.artifact))

    # How loss turns into points is a trait of the task, so the search's other variants still tell.
    evidence = before.evidence if before.hashes.get("metric") == fingerprint["metric"] else ()
    results = Results(info, [trial], bool(trial.variant.split), evidence)
    misses = results.unless_ruined(results.judge(trial, budget), budget).misses
    notes = [*workload.notes, choices.difference, *_cautions(before, results, trial)]
    search: tuple[str, ...] = ()
    if misses:
        Outputs(out, "rebuild").write({SEARCH_CONFIG: dump_config(config, out).encode()})
        search = ("rkmix", "search", str(out / SEARCH_CONFIG), "--out", str(out / "run"))
        search += ("--start-from", str(old.folder), *options)
    else:
        manifest = make_manifest(results, trial, build.artifact.rknn, budget)
        write_export(out, manifest, build.artifact, config)
    return RebuildResult(
        folder=None if misses else out,
        metric=info.metric,
        old_reference_score=before.reference_score,
        reference_score=info.reference.points,
        old=before.figures,
        new=results.figures(trial),
        budget=budget,
        misses=misses,
        search=search,
        notes=tuple(filter(None, notes)),
        seconds=0.0,
    )


def _changed(
    config: Config,
    old: Export,
    model: Path | str | None,
    shapes: Sequence[Sequence[int]],
    target: str | None,
) -> Config:
    content = config.model_dump(mode="json", exclude_none=True, exclude_defaults=True)
    table = content["model"]
    if model:
        table["path"] = str(model if str(model).startswith(HUB_PREFIX) else Path(model).absolute())
    if target:
        table["target"] = target
    names = [each.name for each in old.manifest.inputs]
    if shapes and len(shapes) != len(names):
        raise InputError(f"Give one --shape for each input, in this order: {', '.join(names)}.")
    inputs = {each.get("name", names[0]): each for each in table.get("inputs", ())}
    for name, shape in zip(names, shapes, strict=False):
        inputs.setdefault(name, {"name": name})["shape"] = list(shape)
    table["inputs"] = list(inputs.values())
    return validate(content | {"path": config.path}, Config, config.path)


def _budget_of(old: Manifest) -> Budget:
    """A variant that was exported by its name had none, so it is held to about what it lost."""
    return old.budget or Budget(max_drop=round(max(old.figures.drop_high, 0) + DEFAULT_DROP, 2))


def _cautions(old: Manifest, results: Results, trial: Trial) -> list[str]:
    assert trial.compiled
    notes = []
    before = {each.name: each.dtype for each in (*old.inputs, *old.outputs)}
    for name, dtype in trial.compiled.io_dtypes.items():
        if before.get(name, dtype) != dtype:
            notes.append(f"'{name}' is now natively {dtype}, and was {before[name]}.")
    if objection := results.objection(trial):
        notes.append(f"A search would not pick this variant: {objection}.")
    return notes
