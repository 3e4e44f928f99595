"""A closer look at the variants that a user may ship."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from rkmix.bench.interface import Bench
from rkmix.core.deadline import NEVER, Deadline
from rkmix.core.files import Artifact
from rkmix.core.parallel import parallel_map
from rkmix.errors import BenchError, ModelFailure
from rkmix.evaluate.evaluation import Evaluator
from rkmix.progress import Progress
from rkmix.search.budget import Budget
from rkmix.store.records import RunInfo, Trial
from rkmix.store.results import Results
from rkmix.workflows.search.trials import TrialRunner
from rkmix_agent.timing import Sustained, Timing, TimingPlan

# All of them are loaded on the board at once, and then simulated.
_MAX_FINALISTS = 6
_SUSTAIN_SECONDS = 3


def choose_finalists(results: Results, budget: Budget) -> list[Trial]:
    """The baselines, the pick, any split pick, and the points of the front nearest to the pick."""
    picked = results.trials[results.pick(budget).point.id]
    front = sorted(results.front(), key=lambda trial: abs(_p50(trial) - _p50(picked)))
    baselines = results.baseline("int8"), results.baseline("fp16")
    chosen = (*baselines, picked, results.split_pick(budget), *front)
    return list({trial.id: trial for trial in chosen if trial}.values())[:_MAX_FINALISTS]


def confirm(
    runner: TrialRunner,
    info: RunInfo,
    open_simulator: Callable[[], AbstractContextManager[Bench]],
    scratch: Path,
    progress: Progress,
    deadline: Deadline = NEVER,
) -> None:
    """On a board: times the finalists together, measures their throughput, and simulates them.
    Leaves out what an earlier, interrupted search has done already."""
    evaluator = runner.evaluator

    def results() -> Results:
        return runner.results(info)

    def artifact(trial: Trial) -> Artifact:
        return runner.run.artifact(trial, scratch / trial.id)

    def time_together(trials: Sequence[Trial]) -> None:
        """In interleaved rounds on one board, so that drift falls on all alike."""
        progress.stage("Timing the finalists together")
        timings = final_timings(runner.bench, evaluator, list(map(artifact, trials)))
        for trial, timing in zip(trials, timings, strict=True):
            runner.record(replace(runner.trials[trial.id], final_timing=timing))

    def sustain(trial: Trial) -> None:
        progress.stage("Measuring throughput with every core busy")
        if run := sustained_run(runner.bench, evaluator, artifact(trial)):
            runner.record(replace(runner.trials[trial.id], sustained=run))

    def simulate(simulator: Bench, trial: Trial) -> None:
        # The board decides, so a variant is not lost for the simulator's sake.
        with suppress(ModelFailure):
            accuracy = evaluator.evaluate(simulator, artifact(trial), deadline=deadline)
            runner.record(replace(runner.trials[trial.id], simulated=accuracy))

    chosen = choose_finalists(results(), info.budget)
    leader = chosen[0].id
    if not all(trial.final_timing for trial in chosen) or incomparable(results(), leader):
        time_together(chosen)
    for trial in incomparable(results(), leader):
        time_together([trial])
    for trial in incomparable(results(), leader):
        reasons = " ".join(trial.best_timing.warnings if trial.best_timing else ())
        raise BenchError(
            f"The board could not time the variants under like conditions. {reasons} "
            "Finished trials are saved; the same command times them again."
        )
    tried = {trial.id for trial in results().complete if trial.sustained}
    # A measured rate can change the pick, and so who the finalists are.
    while info.npu_cores and (
        untried := [t for t in choose_finalists(results(), info.budget) if t.id not in tried]
    ):
        deadline.check()
        tried.add(untried[0].id)
        sustain(untried[0])
    if waiting := [t for t in choose_finalists(results(), info.budget) if not t.simulated]:
        deadline.check()
        progress.stage("Comparing the board with the simulator")
        with open_simulator() as simulator:
            list(parallel_map(partial(simulate, simulator), waiting))


def final_timings(bench: Bench, evaluator: Evaluator, builds: Sequence[Artifact]) -> list[Timing]:
    return bench.time(builds, evaluator.samples[0], evaluator.mode, TimingPlan())


def sustained_run(bench: Bench, evaluator: Evaluator, build: Artifact) -> Sustained | None:
    try:
        return bench.sustain(build, evaluator.mode, _SUSTAIN_SECONDS)
    except ModelFailure:  # a context for each core may not fit in memory
        return None


def incomparable(results: Results, leader: str) -> list[Trial]:
    """The trials whose timing was disturbed, or not taken as the trial `leader`'s was."""
    timings = {trial.id: trial.best_timing for trial in results.complete if trial.best_timing}
    setting = timings[leader].board, timings[leader].clocks_locked
    return [
        results.trials[name]
        for name, timing in timings.items()
        if timing.disturbed or (timing.board, timing.clocks_locked) != setting
    ]


def _p50(trial: Trial) -> float:
    assert trial.best_timing
    return trial.best_timing.total.p50
