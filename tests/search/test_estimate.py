import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import norm

from rkmix.search.drop import Drop, leave_one_out, paired_drop, sample_groups
from rkmix.search.estimate import estimate_drops

LOSSES = [0.3, 0.06, 0.04, 0.025, 0.015, 0.008, 0.003, 1e-5]  # fastest first


def observed(points, error, samples=500):
    return Drop(points, points - 2 * error, points + 2 * error, samples)


def classifier_run(random, samples):
    """Each variant changes answers in step with its noise, and shares part of that noise."""
    margins, shared = random.normal(2, 2, samples), random.normal(size=samples)
    groups = sample_groups(samples)

    def scores(hits):
        return leave_one_out(groups, lambda indices: 100 * hits[indices].mean())

    def hits(loss):
        noise = 0.6 * shared + 0.8 * random.normal(size=samples)
        return margins + 4 * loss**0.5 * noise > 0

    return [paired_drop(scores(margins > 0), scores(hits(loss)), samples) for loss in LOSSES]


def true_drop(loss):
    return 100 * (norm.cdf(1) - norm.cdf(2 / (4 + 16 * loss) ** 0.5))


def test_picks_lose_no_more_than_was_promised_where_the_observed_drop_flatters():
    random, lost, promised, lucky = np.random.default_rng(0), [], [], []
    for _ in range(40):
        drops = classifier_run(random, 300)
        estimates = estimate_drops(drops, LOSSES, 84)
        pick = next(i for i, each in enumerate(estimates) if each.bound <= 1)
        lost.append(true_drop(LOSSES[pick]))
        promised.append(estimates[pick].points)
        lucky.append(
            true_drop(next(x for x, d in zip(LOSSES, drops, strict=True) if d.points <= 1))
        )
    assert np.mean(lost) < 1 < np.mean(lucky)
    # Here changed answers cancel more often than in real models, so the promise errs safely.
    assert 0 <= np.mean(promised) - np.mean(lost) < 0.5
    assert np.mean(lost) > true_drop(LOSSES[-2])  # and it is not simply the safest


def test_one_lucky_variant_is_judged_by_its_neighbours():
    drops = [observed(x, 1) for x in (25, 6, 4, 0.6, 1.4, 0.9, 0.2, 0)]
    assert estimate_drops(drops, LOSSES, 80)[3].points > 1.5  # the others say 2.3


def test_a_clear_departure_from_the_curve_is_believed():
    drops = [observed(x, 0.1) for x in (25, 6, 4, 2.6, 1.4, 12, 0.3, 0)]
    assert estimate_drops(drops, LOSSES, 80)[5].points == pytest.approx(12, abs=0.2)


def test_fewer_samples_widen_the_margin():
    def margin(error):
        drops = [observed(100 * loss, error) for loss in LOSSES]
        estimate = estimate_drops(drops, LOSSES, 80)[5]
        return estimate.bound - estimate.points

    assert margin(4) > margin(1) > margin(0.1) > 0


def test_outputs_equal_to_fp32s_are_safe_on_any_number_of_samples():
    [estimate] = estimate_drops([observed(0, 15, 10)], [0.0], 80)
    assert estimate.bound < 1


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.floats(-20, 100), st.floats(0, 50), st.floats(0, 1)), max_size=5),
    st.floats(0.01, 100),
)
def test_any_evidence_gives_finite_estimates_under_their_bounds(variants, reference):
    drops = [observed(points, error) for points, error, _ in variants]
    for estimate in estimate_drops(drops, [loss for *_, loss in variants], reference):
        assert np.isfinite(estimate.bound) and estimate.points <= estimate.bound


def test_a_ruined_variant_loses_no_more_than_fp32s_score_unless_it_scored_under_zero():
    for lost in (79.9, 95):
        drops = [observed(lost, 2), observed(2.4, 1.3), observed(-1, 0.7)]
        ruined = estimate_drops(drops, [0.95, 0.06, 0.015], 80)[0]
        assert lost - 1 < ruined.points <= max(lost, 80)


def test_a_variant_that_escaped_the_rare_mistakes_does_not_vouch_for_the_others():
    drops = [observed(*each, 24) for each in ((1.8, 0.7), (1.5, 0.6), (1.3, 0.6), (0.3, 0.03))]
    assert estimate_drops(drops, [0.0021, 0.0017, 0.0016, 0.0008], 100)[1].bound > 1


def right_or_wrong(samples, lost, won):
    """The drop of a variant that changes so many of FP32's answers."""
    fp32 = np.arange(samples) >= won
    variant = fp32 ^ (np.arange(samples) < won + lost)
    order, groups = np.random.default_rng(0).permutation(samples), sample_groups(samples)
    scores = (
        leave_one_out(groups, lambda i, x=x[order]: 100 * x[i].mean()) for x in (fp32, variant)
    )
    return paired_drop(*scores, samples)


def test_the_noise_of_a_drop_tells_how_many_answers_changed():
    assert right_or_wrong(500, 20, 20).changed_points == pytest.approx(8, rel=0.3)
    assert right_or_wrong(500, 1, 0).changed_points == pytest.approx(0)


def test_many_changed_answers_that_happen_to_cancel_do_not_pass_until_enough_samples_say_so():
    def bound(samples, changed):
        half = round(samples * changed / 200)
        drops = [right_or_wrong(samples, samples // 8, samples // 50)]
        drops += [right_or_wrong(samples, half, half), right_or_wrong(samples, 0, 0)]
        return estimate_drops(drops, [0.45, 0.011, 1e-5], 88)[1].bound

    assert bound(300, changed=1) < 1 < bound(300, changed=8)
    assert bound(30_000, changed=8) < 1
