from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rkmix.errors import InputError
from rkmix.search.budget import Budget
from rkmix.search.drop import Drop, leave_one_out, paired_drop, sample_groups
from rkmix.search.estimate import Estimate
from rkmix.search.front import Point, pareto_front, pick


def point(name, ms, drop, **more):
    observed = Drop(drop, drop - 0.5, drop + 0.5, 500)
    return Point(name, ms, ms, observed, Estimate(drop, drop), **more)


POINTS = [
    point("int8", 1, 20, class_drop=60, memory_mb=2),
    point("mix", 1.5, 0.8, class_drop=9, memory_mb=5),
    point("even", 1.7, 0.9, class_drop=2, memory_mb=3),
    point("fp16", 3, 0, class_drop=0, memory_mb=6),
]


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(-2, 9)), min_size=1))
def test_the_front_holds_exactly_what_nothing_beats(pairs):
    front = pareto_front(point(str(index), *pair) for index, pair in enumerate(pairs))
    unbeaten = {
        a for a in pairs if not any(b != a and b[0] <= a[0] and b[1] <= a[1] for b in pairs)
    }
    assert [(each.cost_ms, each.drop.points) for each in front] == sorted(unbeaten)


@pytest.mark.parametrize(
    ("budget", "expected"),
    [
        (Budget(), "mix"),
        (Budget(max_drop=25), "int8"),
        (Budget(max_drop=1, confident=True), "fp16"),
        (Budget(max_latency=2), "mix"),
        (Budget(max_latency=9), "fp16"),
        (Budget(max_latency=9, max_drop=1), "mix"),
        (Budget(max_class_drop=3), "even"),
        (Budget(max_memory=4), "even"),
    ],
)
def test_picking(budget, expected):
    chosen = pick(POINTS, budget)
    assert (chosen.point.id, chosen.misses) == (expected, ())


def test_of_variants_that_are_all_but_equally_fast_the_most_accurate_is_picked():
    points = [point("edge", 2, 0.9), point("safe", 2.01, 0.5), point("slower", 2.03, 0.1)]
    assert pick(points, Budget()).point.id == "safe"
    assert pick(points, Budget(max_drop=1, max_latency=2.005)).point.id == "edge"


@pytest.mark.parametrize("budget", [Budget(), Budget(max_latency=3), Budget(max_drop=0.1)])
def test_of_equal_bounds_the_lower_expected_drop_is_picked(budget):
    points = [replace(point(str(x), 2, 0), estimate=Estimate(x, 0.5)) for x in (0.48, 0.3)]
    assert [pick(points, budget).point] == pareto_front(points) == points[1:]


def test_the_nearest_is_shown_when_nothing_fits():
    chosen = pick(POINTS, Budget(max_latency=1.2, max_drop=1))
    assert chosen.point.id == "mix"
    assert chosen.misses == ("its latency is 1.50 ms, over the limit of 1.2",)


@pytest.mark.parametrize(
    ("observed", "bound", "miss"),
    [
        (0.2, 1.4, "expected drop with its margin is 1.40"),
        (1.8, 0.4, "observed drop is 1.80"),
        (2.0, 0.1, None),  # one answer in fifty tips over, though the outputs are all but FP32's
    ],
)
def test_both_the_expected_and_the_observed_drop_count(observed, bound, miss):
    only = replace(point("only", 1, observed), estimate=Estimate(bound, bound))
    expected = (f"its {miss} points, over the limit of 1",) if miss else ()
    assert pick([only], Budget()).misses == expected


def test_a_drop_of_exactly_the_limit_is_within_it():
    assert not pick([point("edge", 1, 100 * 0.56 - 100 * 0.55)], Budget(max_drop=1)).misses


@pytest.mark.parametrize("limits", [{"max_latency": -1}, {"max_drop": float("nan")}])
def test_a_senseless_limit_is_refused(limits):
    with pytest.raises(InputError, match="--max-"):
        Budget(**limits)


def drop_between(reference, variant):
    groups = sample_groups(len(reference))
    scores = (leave_one_out(groups, lambda i, x=x: 100 * x[i].mean()) for x in (reference, variant))
    return paired_drop(*scores, len(reference))


@pytest.mark.parametrize(("lost", "gained"), [(0.05, 0.03), (0.004, 0.0)])
def test_the_interval_covers_the_true_drop(lost, gained):
    random, covered = np.random.default_rng(0), 0
    for _ in range(150):
        fate = random.random(300)
        drop = drop_between(fate < 0.8, (fate > lost) & (fate < 0.8 + gained))
        covered += drop.low <= 100 * (lost - gained) <= drop.high
    assert covered >= 0.92 * 150


def test_identical_answers_still_leave_doubt():
    hits = np.arange(100) % 3 > 0
    assert drop_between(hits, hits) == Drop(0, -3, 3, 100)


def test_a_drop_that_is_shown_as_zero_meets_a_limit_of_zero():
    assert not pick([point("fp16", 3, 0.001)], Budget(max_drop=0)).misses
    assert pick([point("fp16", 3, 0.01)], Budget(max_drop=0)).misses
