"""The naive search: Optuna with one free bit for each candidate, each trial built and simulated."""

import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import optuna

from benchmarks.yardstick import split_ms
from rkmix.core.variant import Base, Variant
from rkmix.errors import BuildError
from rkmix.evaluate.scoring import Scoring
from rkmix.inputs.config import load_config
from rkmix.inputs.load import load_workload
from rkmix.inputs.workload import Workload
from rkmix.quant.layer_errors import measure_layers
from rkmix.quant.rounding import Tuning
from rkmix.search.narrowing import candidate_set, primary_set
from rkmix.toolkit.bases import BaseStore
from rkmix.toolkit.builders import Builders, local_builders
from rkmix.toolkit.building import build_variant
from rkmix.toolkit.quantizer import Quantizer

TRIALS = 60
Point = tuple[float, float]  # yardstick milliseconds, and simulator score


@dataclass(frozen=True)
class PlainResult:
    points: tuple[Point, ...]
    seconds: float  # of the trials alone


def hypervolume(points: Iterable[Point], slowest_ms: float) -> float:
    """The area that the points dominate, between a score of zero and `slowest_ms`."""
    area = best = 0.0
    for ms, score in sorted(points):
        area += max(slowest_ms - ms, 0) * max(score - best, 0)
        best = max(best, score)
    return area


def run_plain_optuna(config: Path) -> PlainResult:
    settings = load_config(config)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        with local_builders(settings.search, scratch) as builders:
            workload = load_workload(settings, scratch)
            return _search(workload, builders, scratch)


def _search(workload: Workload, builders: Builders, scratch: Path) -> PlainResult:
    scoring, settings = Scoring.of(workload, scratch), workload.config.search
    bases, narrowing = BaseStore(scratch / "bases"), settings.narrowing
    quantizer = Quantizer(scoring.source, bases, builders, scratch, settings)
    tuner = quantizer.tuner(Base())
    samples = scoring.prepare(workload.validation).samples
    feeds = scoring.source.feeds[:16]
    cosines = measure_layers(tuner.rounding, Tuning(), narrowing, feeds).degradation
    candidates = candidate_set(tuner.rounding.units, primary_set(cosines, narrowing), narrowing)

    def objective(trial: optuna.Trial) -> Point:
        lifted = tuple(
            name for name in candidates if trial.suggest_categorical(name, [False, True])
        )
        build = build_variant(
            Variant(Base(), lifted), quantizer, builders, scratch / "build", samples
        )
        tallies = list(map(scoring.tally, samples, build.simulated))
        return sum(split_ms(build.table)), scoring.summarise(samples, tallies).points

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler = optuna.samplers.TPESampler(seed=0)
    study = optuna.create_study(directions=["minimize", "maximize"], sampler=sampler)
    start = time.perf_counter()
    study.optimize(objective, n_trials=TRIALS, catch=(BuildError,))
    points = tuple((trial.values[0], trial.values[1]) for trial in study.trials if trial.values)
    return PlainResult(points, time.perf_counter() - start)
