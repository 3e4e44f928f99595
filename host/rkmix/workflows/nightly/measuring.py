"""One reading of one case, on a leased board."""

import time
from collections.abc import Callable, Sequence

import numpy as np

from rkmix.bench.interface import Bench
from rkmix.core.files import Artifact
from rkmix.cost.model import predict
from rkmix.cost.profile import default_profile
from rkmix.store.nights import Layer, Reading
from rkmix.workflows.nightly.latency import TakeRounds, Times
from rkmix.workflows.nightly.subject import Subject
from rkmix_agent.arrays import Array
from rkmix_agent.layer_table import parse_layer_table
from rkmix_agent.statistics import totals
from rkmix_agent.timing import Timing, TimingPlan

SAMPLES_PER_ROUND = 5
FEWEST_ROUNDS = 10


def take_reading(
    bench: Bench,
    subject: Subject,
    sample_rounds: Callable[[TakeRounds], Times],
    seconds: float,
    control: Artifact | None = None,
) -> tuple[Reading, list[Array]]:
    """Also gives each sample's tally. Batches of rounds after the first fit in `seconds`."""
    mode = subject.source.config.deploy.mode
    tallies = bench.evaluate(subject.artifact, subject.samples, subject.scoring.metric, mode)
    score = subject.score(tallies)
    timer = _Timer(bench, subject, seconds, control)
    times = sample_rounds(timer.take)
    first, last = timer.timings[0], timer.timings[-1]
    reading = Reading(
        metric=subject.scoring.name,
        score=score.points,
        data=subject.data,
        reference=subject.reference,
        latency=times.build,
        rounds=timer.rounds,
        memory=first.memory,
        disturbed=timer.disturbed,
        versions={**first.versions, **subject.versions},
        conditions=last.after,
        per_class=score.per_class,
        layers=_layers(first, subject, bench.info.runtime.soc),
        control=times.control,
        fp32_score=subject.score(subject.fp32).points if subject.fp32 else None,
        drop=subject.drop(tallies) if subject.fp32 else None,
    )
    return reading, tallies


class _Timer:
    def __init__(
        self, bench: Bench, subject: Subject, seconds: float, control: Artifact | None
    ) -> None:
        self._bench, self._subject, self._seconds = bench, subject, seconds
        self._builds = [subject.artifact, *([control] if control else [])]
        self._start = time.monotonic()
        self.timings: list[Timing] = []
        self.rounds = 0
        self.disturbed = False

    def take(self, count: int) -> Array | None:
        spent = time.monotonic() - self._start
        if self.timings:
            count = min(count, int(self.rounds * (self._seconds - spent) / spent))
            if count < FEWEST_ROUNDS or self.disturbed or self.timings[0].source == "modelled":
                return None
        plan = TimingPlan(
            samples_per_round=SAMPLES_PER_ROUND,
            min_rounds=count,
            max_rounds=count,
            max_seconds=(self._seconds - spent) / len(self._builds),
            layers=not self.timings,
        )
        subject, mode = self._subject, self._subject.source.config.deploy.mode
        timings = self._bench.time(self._builds, subject.samples[0], mode, plan)
        timing = timings[0]
        self.timings.append(timing)
        self.rounds += len(timing.rounds)
        self.disturbed = timing.disturbed or timing.clocks_locked != self._bench.info.clocks_locked
        return np.vstack([_medians(each) for each in timings])


def _medians(timing: Timing) -> Array:
    stages = [
        (each.input_ms, each.run_ms, each.output_ms, total)
        for each, total in zip(timing.rounds, totals(timing.rounds), strict=True)
    ]
    return np.array([np.median(each, axis=1) for each in stages]).T


def _layers(timing: Timing, subject: Subject, soc: str) -> tuple[Layer, ...]:
    """By the runtime's table, or else by the compiler's."""
    table = timing.layers()
    if not table.rows and (log := subject.artifact.recipe.get("layers")):
        table = parse_layer_table(log.path.read_text("utf-8", errors="replace"))
    times: Sequence[float | None]
    if timing.source == "modelled":
        times = predict(table, default_profile(soc), timing.mode).layer_ms
    else:
        times = [None if row.time_us is None else row.time_us / 1e3 for row in table.rows]
    return tuple(
        Layer(row.name or row.op, row.op, row.is_cpu_fallback, ms)
        for row, ms in zip(table.rows, times, strict=True)
    )
