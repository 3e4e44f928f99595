"""The fake-quant model against the real simulator, and the tuning that rests on it."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rkmix.core.settings import NarrowingSettings
from rkmix.core.variant import Base, Variant
from rkmix.quant.degradation import compare_tensors
from rkmix.quant.grid import Grid
from rkmix.quant.layer_errors import measure_layers
from rkmix.quant.ranges import least_error_range
from rkmix.quant.ranking import rank_sources
from rkmix.quant.rounding import Tuning
from rkmix.quant.statistics import ChannelStatistics
from rkmix.search.problem import LossSource
from tests.support import fragile, tiny
from tests.support.operator_zoo import share_equal


@pytest.mark.parametrize("model", [fragile.loud_stem, fragile.attention, tiny.detector_model])
@pytest.mark.parametrize("base", [Base(), Base(algorithm="tuned")], ids=["toolkit", "tuned"])
def test_whole_models_give_the_simulator_s_outputs(quantizer_for, model, base):
    quantizer = quantizer_for(model())
    units = quantizer.prepare(base).units.liftable
    variant = Variant(base, units[-1:])
    build = quantizer.build(
        variant, quantizer.scratch / "build", quantizer.source.tuning_samples[:4]
    )
    tuner = quantizer.tuner(base)
    probe = tuner.fake_quant.probe(
        tuner.rounding.variant_quantizers(variant.lifted, quantizer.bases.variant_tuning(variant))
    )
    found = [probe(tuner.fake_quant.checkpoint(feed))[0] for feed in quantizer.source.feeds[:4]]
    assert share_equal(found, [outputs[0] for outputs in build.simulated]) > 0.99


def test_blame_falls_on_the_cause_and_tuning_lowers_the_loss(quantizer_for):
    quantizer = quantizer_for(fragile.loud_stem())
    tuner = quantizer.tuner(Base())
    assert max(tuner.rank(Tuning()), key=lambda source: source.loss).tensors == ("stem",)
    # Later layers look as bad by what they inherit, so blame goes by the effect on the output.
    cosines = measure_layers(
        tuner.rounding, Tuning(), NarrowingSettings(), quantizer.source.feeds
    ).degradation
    assert cosines["input"] > 0.999 > cosines["stem"] > min(cosines.values())

    first = tuner.first_tuning()
    tunings = replace(first, weight_shifts={}), first
    plain, corrected = tuner.prober.losses(
        tuner.rounding.variant_quantizers((), t) for t in tunings
    )
    assert corrected < plain


def test_a_range_shrinks_when_the_next_layers_ignore_its_outliers(quantizer_for):
    graph = tiny.Graph()
    gains = np.array([60.0, *[1.0] * 7]).reshape(8, 1, 1, 1)
    weights = graph.random.normal(0, 0.2, (8, 3, 3, 3)) * gains
    x = graph.op("Conv", graph.input("input", (1, 3, tiny.SIZE, tiny.SIZE)), weights, np.zeros(8))
    x = graph.op("Tanh", graph.op("Relu", x, out="wide"))
    tuner = quantizer_for(graph.model(graph.conv(x, 8, 8))).tuner(Base())
    first = tuner.first_tuning()
    searched, _ = tuner.refine(first, tuner.rank(first))
    assert searched.ranges["wide"][1] < first.ranges["wide"][1] / 4
    before, after = tuner.prober.losses(
        tuner.rounding.variant_quantizers((), t) for t in (first, searched)
    )
    assert after < before / 3


@given(st.integers(0, 1000), st.sampled_from([1.5, 3, 30]))
def test_the_chosen_range_is_nearly_the_best_of_many(seed, tails):
    values = np.random.default_rng(seed).standard_t(tails, (2, 4000)).astype(np.float32)
    seen = ChannelStatistics(values, values.min(1)[:, None], values.max(1)[:, None], 4000)

    def error(low, high):
        return np.square(values - Grid.spanning(low, high).round(values)).sum()

    shares = np.linspace(0.3, 1, 8)
    best = min(error(values.min() * a, values.max() * b) for a in shares for b in shares)
    assert error(*least_error_range(seen, np.ones(2))) < 1.25 * best


@given(st.lists(st.integers(0, 1999), min_size=1, max_size=3, unique=True))
def test_a_few_probes_find_the_culprits_among_thousands(culprits):
    sources = [LossSource((str(index),), 0.0) for index in range(2000)]
    probed = []

    def measure(groups):
        probed.extend(groups)
        return [sum(1.0 if int(s.units[0]) in culprits else 1e-5 for s in g) for g in groups]

    ranked = sorted(rank_sources(sources, measure, 96), key=lambda source: -source.loss)
    assert {int(source.units[0]) for source in ranked[: len(culprits)]} == set(culprits)
    assert len(probed) <= 96


@pytest.mark.parametrize(
    ("measure", "statistic", "expected"),
    [
        ("cosine", "tensor", 16 / (14 * 20) ** 0.5),
        ("mse", "tensor", 0.5),
        ("absolute", "tensor", 0.5),
        ("relative", "tensor", 1 / 3),
        ("mse", "mean", 0.25),
        ("absolute", "variance", 0.5),
        ("absolute", "histogram", 0.5 / 64),
    ],
)
def test_measures_of_degradation(measure, statistic, expected):
    exact, rounded = np.array([[[0.0, 1], [2, 3]]]), np.array([[[0.0, 0], [2, 4]]])
    assert compare_tensors(exact, rounded, measure, statistic) == pytest.approx(expected)
