"""Moves a profile's coefficients towards measurements, as far as the measurements justify."""

import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, sparse
from threadpoolctl import threadpool_limits

from rkmix.cost import model, terms
from rkmix.cost.profile import CostProfile
from rkmix.cost.terms import Demand
from rkmix_agent.deploy_mode import DeployMode
from rkmix_agent.layer_table import LayerTable, parse_layer_table
from rkmix_agent.timing import Timing

Vector = NDArray[np.float64]

# Standard deviations, in natural logarithms, of what may plausibly change.
_BOARD_SPREAD = 1.0  # all NPU prices together, or all CPU prices
_COEFFICIENT_SPREAD = 0.5
_UNSETTLED_SPREAD = 2.0  # these depend on the kernel and the runtime, or have no data behind them
_UNSETTLED = re.compile(r"profiling\.layer|.*\.call|crossing\.latency|input\.shared|gpu\.")
_CORRECTION_SPREAD = 0.3
_OVERHEAD_SPREAD = 0.5  # of profiling's overhead, from one layer to the next
_LIMIT = 6.0
_OUTLIER = 2.0  # in units of an observation's spread
_FLOOR_MS = 0.005  # tables are rounded to microseconds, so tiny times are judged absolutely
_STEP = 1e-6
_UNITLESS = ("overlap", "three_cores.shared", "three_cores.other", "profiling.factor")
_ON_CPU = ("cpu.", "crossing.", "edge.", "input.", "output.")


@dataclass(frozen=True)
class Observation:
    """A measured time, and the demands that add up to it."""

    demands: tuple[Demand, ...]
    measured_ms: float
    spread: float  # its relative error, with that of the model's form
    profiled_layers: int = 0  # how many rows of a per-layer table it covers


def refit(profile: CostProfile, measured: Iterable[tuple[LayerTable, Timing]]) -> CostProfile:
    """`profile`, corrected by builds' compiled tables and their timings on one board.

    Pass all timings so far with the profile that the search began with: refitting an earlier
    result counts its timings twice. Modelled timings are ignored.
    """
    timed = [(table, timing) for table, timing in measured if timing.source == "measured"]
    if not timed:
        return profile
    stages, layers, labels = [], [], set(profile.measured_ops)
    for table, timing in timed:
        stages += _stage_observations(table, timing)
        profiled = parse_layer_table(timing.layer_table)
        layers += _unprofiled_layers(profiled, timing)
        if total_ms := sum(row.time_us or 0 for row in profiled.rows) / 1e3:
            whole = run_observation(profiled, timing.mode, total_ms, 0.08)
            stages.append(replace(whole, profiled_layers=len(profiled.rows)))
        labels.update(terms.op_label(row) for row in profiled.rows if row.time_us is not None)
    return replace(
        fit(profile, stages + _merge_repeats(layers), one_board=True),
        calibrated=True,
        error=None,
        measured_ops=tuple(sorted(labels)),
        core_masks=tuple(sorted({*profile.core_masks, *(t.mode.core_mask for _, t in timed)})),
    )


def _stage_observations(table: LayerTable, timing: Timing) -> list[Observation]:
    mode = timing.mode
    setting = Observation(tuple(model.input_demands(table, mode)), timing.input.p50, 0.03)
    running = run_observation(table, mode, timing.run.p50, 0.01)
    getting = Observation(tuple(model.output_demands(table, mode)), timing.output.p50, 0.03)
    if mode.input == "copy":
        return [setting, running, getting]
    # With zero-copy the runtime converts inside the run, so the stages count only as a sum.
    demands = setting.demands + running.demands + getting.demands
    return [Observation(demands, timing.total.p50 - timing.tail_ms, 0.01)]


def _unprofiled_layers(profiled: LayerTable, timing: Timing) -> list[Observation]:
    """Less what collecting their times added. The more that was, the less a short layer tells."""
    doubt_ms = _OVERHEAD_SPREAD * profiled.overhead_us(timing.run.p50) / 1e3
    return [
        Observation(
            seen.demands, seen.measured_ms, 0.08 + doubt_ms / (seen.measured_ms + _FLOOR_MS)
        )
        for seen in layer_observations(timing.layers(), timing.mode, 0)
    ]


def layer_observations(table: LayerTable, mode: DeployMode, spread: float) -> list[Observation]:
    return [
        Observation((terms.layer_demand(row, mode), *crossings), row.time_us / 1e3, spread, 1)
        for row, crossings in zip(table.rows, model.crossing_demands(table), strict=True)
        if row.time_us is not None
    ]


def run_observation(
    table: LayerTable, mode: DeployMode, measured_ms: float, spread: float
) -> Observation:
    layers = [terms.layer_demand(row, mode) for row in table.rows]
    crossings = [crossing for row in model.crossing_demands(table) for crossing in row]
    return Observation((model.RUN_CALL, *layers, *crossings), measured_ms, spread)


def fit(prior: CostProfile, observations: Sequence[Observation], *, one_board: bool) -> CostProfile:
    """Robust least squares on logarithms, so prices stay positive and errors are relative.

    Measurements of `one_board` also yield corrections, for what the formula misses on it.
    """
    problem = _LeastSquares(prior, [seen for seen in observations if seen.demands], one_board)
    with threadpool_limits(1, "blas"):  # on such small matrices, threads only wait for each other
        solution = optimize.least_squares(
            problem.residuals,
            np.zeros(len(problem.spreads)),
            problem.jacobian,
            bounds=(-_LIMIT, _LIMIT),
            ftol=1e-4,
            max_nfev=60,
        )
    prices, corrections = problem.unpack(solution.x[:, None])
    return replace(prior, coefficients=_rounded(prices), corrections=_rounded(corrections))


class _LeastSquares:
    """The unknowns are logarithms of changes: NPU, CPU, each coefficient, each correction."""

    def __init__(self, prior: CostProfile, observations: Sequence[Observation], one_board: bool):
        self._prior = prior
        columns: dict[str, int] = {}
        self._demands: list[Demand] = []
        cells = []
        for index, observation in enumerate(observations):
            for demand in observation.demands:
                column = columns.setdefault(repr(demand), len(columns))
                if column == len(self._demands):
                    self._demands.append(demand)
                cells.append((index, column))
        self._sums = sparse.csr_array((np.ones(len(cells)), tuple(zip(*cells, strict=True))))
        self._measured, self._errors, self._profiled = np.array(
            [(seen.measured_ms, seen.spread, seen.profiled_layers) for seen in observations]
        ).T[:, :, None]
        self._traits = (
            sorted({name for d in self._demands for name in d.traits}) if one_board else []
        )
        wide = [one_board and _UNSETTLED.match(name) for name in prior.coefficients]
        self.spreads = np.array(
            [_BOARD_SPREAD] * 2
            + [_UNSETTLED_SPREAD if is_wide else _COEFFICIENT_SPREAD for is_wide in wide]
            + [_CORRECTION_SPREAD] * len(self._traits)
        )

    def unpack(self, trials: Vector) -> tuple[dict[str, Vector], dict[str, Vector]]:
        """`trials` has one column for each set of unknowns."""
        npu, cpu, *changes = np.exp(trials)
        own = iter(changes)

        def board(name: str) -> Any:
            return 1 if name in _UNITLESS else cpu if name.startswith(_ON_CPU) else npu

        prices = {
            name: value * next(own) * board(name)
            for name, value in self._prior.coefficients.items()
        }
        prices["overlap"] = np.minimum(prices["overlap"], 15)  # beyond this, powers overflow
        corrections = {
            name: np.full_like(npu, value) for name, value in self._prior.corrections.items()
        }
        corrections.update({name: corrections.get(name, 1) * next(own) for name in self._traits})
        return prices, corrections

    def residuals(self, unknowns: Vector) -> Vector:
        return self._evaluate(unknowns[:, None])[:, 0]

    def jacobian(self, unknowns: Vector) -> Vector:
        steps = _STEP * np.eye(len(unknowns), len(unknowns) + 1, k=1)
        values = self._evaluate(unknowns[:, None] + steps)
        return (values[:, 1:] - values[:, :1]) / _STEP

    def _evaluate(self, trials: Vector) -> Vector:
        prices, corrections = self.unpack(trials)
        plain = self._sums @ np.array([model.price(d, prices, corrections) for d in self._demands])
        modelled = np.where(self._profiled, model.profiled(plain, self._profiled, prices), plain)
        misfit = np.log((modelled + _FLOOR_MS) / (self._measured + _FLOOR_MS)) / self._errors
        # The soft L1 loss, for measurements alone: an outlier pulls less, and the prior holds.
        misfit *= np.sqrt(2 / (1 + np.hypot(1, misfit / _OUTLIER)))
        return np.vstack([misfit, trials / self.spreads[:, None]])


def _merge_repeats(observations: Iterable[Observation]) -> list[Observation]:
    """Variants share most layers, and seeing one again says nothing new about the formula."""
    groups = defaultdict(list)
    for observation in observations:
        groups[repr(observation.demands)].append(observation)
    return [
        replace(group[0], measured_ms=statistics.median(seen.measured_ms for seen in group))
        for group in groups.values()
    ]


def _rounded(values: Mapping[str, Vector]) -> dict[str, float]:
    return {name: float(f"{value[0]:.4g}") for name, value in values.items()}
