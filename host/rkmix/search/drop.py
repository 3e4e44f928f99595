"""A variant's paired accuracy drop from FP32, with a 95% interval, for any metric.

The interval comes from a jackknife over groups of neighbouring samples. That needs nothing of a
metric but its score on a subset, and allows for neighbours being alike, as video frames are.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

MAX_GROUPS = 50
# For a metric that counts rare events, seeing none still leaves room for three, of 100 points each.
_UNSEEN_POINTS = 300
ScoreOf = Callable[[Sequence[int]], float]  # the score, in points, of the samples at these indices
Group = tuple[int, ...]


@dataclass(frozen=True)
class Drop:
    """In points; positive when the variant is worse."""

    points: float
    low: float
    high: float
    samples: int

    @property
    def standard_error(self) -> float:
        return (self.high - self.low) / 4

    @property
    def changed_points(self) -> float:
        """The share of answers, in points, that would give this noise by changing. The width that
        an interval always has for rare events does not count."""
        least = _UNSEEN_POINTS / self.samples / 2
        return max(self.standard_error**2 - least**2, 0.0) * self.samples / 100


def sample_groups(count: int) -> list[Group]:
    return [tuple(map(int, part)) for part in np.array_split(range(count), min(count, MAX_GROUPS))]


def leave_one_out(groups: Sequence[Group], score_of: ScoreOf) -> list[float]:
    """The score of all the groups, followed by the score without each one."""
    whole = sorted(index for group in groups for index in group)
    left_out = map(set, groups) if len(groups) > 1 else ()
    return [score_of(whole), *(score_of([i for i in whole if i not in out]) for out in left_out)]


def paired_drop(reference: Sequence[float], variant: Sequence[float], samples: int) -> Drop:
    """Both arguments come from `leave_one_out` on the same groups."""
    drop, *others = np.subtract(reference, variant).tolist()
    groups = len(others)
    if groups < 2:
        return Drop(drop, drop - 100, drop + 100, samples)
    half = float(stdtrit(groups - 1, 0.975) * np.std(others) * math.sqrt(groups - 1))
    if np.mean(np.isclose(others, np.median(others), rtol=0, atol=1e-9)) > 0.5:
        half = max(half, _UNSEEN_POINTS / samples)
    return Drop(drop, drop - half, drop + half, samples)
