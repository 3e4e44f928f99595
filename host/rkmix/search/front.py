"""The Pareto front, and picking from it under a budget."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from rkmix.search.budget import Budget
from rkmix.search.drop import Drop
from rkmix.search.estimate import Estimate

# Scores are ratios of counts, so a drop of exactly one point can come out as 1.0000000000000142.
_ROUNDING = 1e-9
# With a bound under this share of the limit, only luck can put the observed drop over it.
_CLEARLY_SAFE = 0.25
_AS_FAST = 1.01  # neither a model nor a board tells times apart more closely


@dataclass(frozen=True)
class Point:
    """A fully evaluated variant, reduced to what choosing needs."""

    id: str
    cost_ms: float  # the search's objective: latency, transfer time, or the time between frames
    latency_ms: float  # end to end; where measured, the upper bound of the 90th percentile
    drop: Drop  # as observed
    estimate: Estimate  # of the drop on new data
    class_drop: float | None = None  # of the class that lost most
    memory_mb: float = 0.0
    energy_mj: float | None = None
    fps: float | None = None


@dataclass(frozen=True)
class Pick:
    """When nothing meets the budget, `point` is the nearest, and `misses` says by how much."""

    point: Point
    misses: tuple[str, ...] = ()


class _Limit(NamedTuple):
    what: str
    value: float | None
    limit: float | None
    unit: str
    side: Literal["over", "under"] = "over"  # on which the limit is broken

    @property
    def excess(self) -> float:
        """As a share of the limit; 0 if it is kept."""
        if self.value is None or self.limit is None:
            return 0.0
        beyond = self.value - self.limit if self.side == "over" else self.limit - self.value
        return beyond / (abs(self.limit) or 1) if beyond > _ROUNDING else 0.0


def pareto_front(points: Iterable[Point]) -> list[Point]:
    """Fastest first; each is expected to be more accurate than the one before."""
    front: list[Point] = []
    for point in sorted(points, key=lambda p: (p.cost_ms, p.estimate.points)):
        if not front or point.estimate.points < front[-1].estimate.points - _ROUNDING:
            front.append(point)
    return front


def pick(points: Sequence[Point], budget: Budget) -> Pick:
    """Looks at all the points: one off the front may be the only one within, say, a class limit."""

    def by_accuracy(point: Point) -> tuple[float, ...]:
        return _drop(point, budget), round(point.estimate.points, 2), point.cost_ms

    def rank(point: Point) -> tuple[float, ...]:
        excess = sum(limit.excess for limit in _excesses(point, budget))
        return excess, point.cost_ms if budget.wants_speed else 0, *by_accuracy(point)

    best = min(points, key=rank)
    if budget.wants_speed and not _excesses(best, budget):
        as_fast = (x for x in points if x.cost_ms <= _AS_FAST * best.cost_ms)
        passed = (x for x in as_fast if not _excesses(x, budget))
        best = min(passed, key=by_accuracy)
    return judge(best, budget)


def judge(point: Point, budget: Budget) -> Pick:
    misses = (
        f"its {what} is {value:.2f} {unit}, {side} the limit of {limit:g}"
        for what, value, limit, unit, side in _excesses(point, budget)
    )
    return Pick(point, tuple(misses))


def is_accurate_enough(point: Point, budget: Budget) -> bool:
    """Whatever its latency, memory and energy."""
    return not any(limit.excess for limit in _accuracy_limits(point, budget))


def _drop(point: Point, budget: Budget) -> float:
    bound = round(point.estimate.bound, 2)  # as it is shown; or a limit of 0 could never be met
    return max(bound, point.drop.high) if budget.confident else bound


def _excesses(point: Point, budget: Budget) -> list[_Limit]:
    limits = (
        _Limit("latency", point.latency_ms, budget.max_latency, "ms"),
        _Limit("throughput", point.fps, budget.min_fps, "frames a second", "under"),
        *_accuracy_limits(point, budget),
        _Limit("memory", point.memory_mb, budget.max_memory, "MB"),
        _Limit("energy", point.energy_mj, budget.max_energy, "mJ"),
    )
    return [limit for limit in limits if limit.excess]


def _accuracy_limits(point: Point, budget: Budget) -> tuple[_Limit, _Limit]:
    what = "drop's upper bound" if budget.confident else "expected drop with its margin"
    drop, limit = _drop(point, budget), budget.drop_limit
    # A few ruined samples hardly move the estimate, so the observed drop has a say too.
    if limit is not None and _CLEARLY_SAFE * limit < drop <= limit < point.drop.points:
        what, drop = "observed drop", point.drop.points
    return (
        _Limit(what, drop, limit, "points"),
        _Limit("worst class's drop", point.class_drop, budget.max_class_drop, "points"),
    )
