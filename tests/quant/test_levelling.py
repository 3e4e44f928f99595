"""Levelling: what it gains, where it applies, and that the toolkit builds what was meant."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rkmix.core.variant import Base, Variant
from rkmix.graph.editor import Graph
from rkmix.quant.equalise import ChannelLinks, equalise
from rkmix.quant.fake_quant import FakeQuantModel
from rkmix.quant.level import Level, apply_levels
from rkmix.quant.level_search import LevelSearch
from rkmix.quant.levelling import find_site
from rkmix.quant.statistics import collect_statistics
from rkmix.toolkit.bases import BaseStore
from tests.support import tiny
from tests.support.operator_zoo import share_equal

TUNED = Base(algorithm="tuned")
GAINS = np.array([4, 3, 0.03, 0.02, 0.05, 0.02, 0.03, 0.04]).reshape(8, 1, 1, 1)


def uneven_block():
    """As in a MobileNet: quiet channels beside loud ones, which the next layer makes up for. They
    come before a padded depthwise convolution, and again before a squeeze-and-excitation."""
    graph = tiny.Graph()
    image, zeros = graph.input("input", (1, 3, tiny.SIZE, tiny.SIZE)), np.zeros(8)

    def weights(*shape):
        return graph.random.normal(0, np.prod(shape[1:]) ** -0.5, shape)

    x = graph.op("Conv", graph.conv(image, 3, 8, stride=2), weights(8, 8, 1, 1) * GAINS, zeros)
    x = graph.op("HardSwish", x, out="expanded")
    x = graph.op("Conv", x, weights(8, 1, 3, 3) / GAINS * GAINS[::-1], zeros, group=8, pads=[1] * 4)
    x = graph.op("Mul", x, graph.op("Sigmoid", x), out="filtered")
    gate = graph.op("Conv", graph.op("GlobalAveragePool", x), weights(8, 8, 1, 1), zeros)
    x = graph.op("Mul", x, graph.op("Sigmoid", gate), out="gated")
    x = graph.op("Conv", x, weights(8, 8, 1, 1) / GAINS[::-1].swapaxes(0, 1), zeros, out="mixed")
    x = graph.op("Add", x, graph.op("Relu", graph.conv(x, 8, 8)))
    return graph.model(graph.conv(x, 8, 8), opset=14)


@pytest.fixture(scope="module")
def quantizer(quantizer_for):
    quantizer = quantizer_for(uneven_block())
    quantizer.prepare(TUNED)
    return quantizer


def fake_quant_outputs(quantizer, lifted, tuning, samples):
    tuner = quantizer.tuner(TUNED)
    probe = tuner.fake_quant.probe(tuner.rounding.variant_quantizers(lifted, tuning))
    return [probe(tuner.fake_quant.checkpoint(quantizer.source.feed(x)))[0] for x in samples]


def test_it_lowers_the_error_on_other_samples(quantizer):
    tuning, samples = quantizer.bases.tuning(TUNED), quantizer.workload.validation
    assert {level.tensor for level in tuning.levels} >= {"expanded", "filtered"}
    truth = np.array([quantizer.source.fp32_outputs(sample)[0] for sample in samples])
    before, after = (
        np.square(fake_quant_outputs(quantizer, (), each, samples) - truth).mean()
        for each in (replace(tuning, levels=()), tuning)
    )
    assert after < before / 2


@pytest.mark.parametrize("lifted", [(), ("expanded",), ("expanded", "filtered")])
def test_the_toolkit_builds_the_levelled_weights_from_a_reopened_store(quantizer, lifted, tmp_path):
    """The last leaves one convolution with a level on its output but none on its input."""
    variant, samples = Variant(TUNED, lifted), quantizer.workload.validation[:4]
    build = quantizer.build(variant, tmp_path / "build", samples)
    found = fake_quant_outputs(quantizer, lifted, quantizer.bases.variant_tuning(variant), samples)
    assert share_equal(found, [outputs[0] for outputs in build.simulated]) > (
        0.7 if lifted else 0.95
    )
    again = BaseStore(quantizer.scratch / "bases").write_recipe(variant, tmp_path / "again")
    assert all(file.digest == build.artifact.recipe[role].digest for role, file in again.items())


def test_a_tensor_that_is_not_rounded_or_goes_to_the_cpu_keeps_its_own_weights(quantizer):
    rounding, tuning = quantizer.bases.rounding(TUNED), quantizer.bases.tuning(TUNED)

    def levelled(lifted, split=()):
        return {level.tensor for level in rounding.variant_tuning(lifted, tuning, split).levels}

    assert levelled(()) - levelled(("expanded", "filtered")) == {"expanded"}
    assert levelled(()) - levelled((), ("gated",)) == {"filtered"}
    everything = rounding.units.liftable
    exact = rounding.variant_tuning(everything, tuning)
    assert exact.ranges == tuning.ranges
    for name, value in rounding.variant_constants(everything, exact).items():
        np.testing.assert_array_equal(value, rounding.graph.constants[name])


def test_only_convolutions_can_undo_a_level(quantizer):
    rounding = quantizer.bases.rounding(TUNED)
    assert find_site(rounding, "filtered").products == ("gated",)
    assert find_site(rounding, "mixed") is None  # a sum reads it too
    assert find_site(rounding, rounding.graph.outputs[0]) is None


def test_a_level_that_the_held_out_samples_do_not_confirm_is_left_out(quantizer, monkeypatch):
    tuner, tuning = quantizer.tuner(TUNED), replace(quantizer.bases.tuning(TUNED), levels=())
    sources = quantizer.bases.tuned_sources(TUNED)
    misleading = {
        name: replace(seen, values=seen.values / 50, lows=seen.lows / 50, highs=seen.highs / 50)
        for name, seen in tuner.statistics.items()
    }
    monkeypatch.setattr(tuner, "statistics", misleading)
    assert tuner.level(tuning, sources) == (tuning, list(sources))


@given(st.integers(0, 1000), st.sampled_from([1, 2, 4]))
def test_levels_are_exact_without_a_bend_however_they_chain(seed, groups):
    random = np.random.default_rng(seed)
    constants = {f"w{i}": random.normal(size=(4, 4 // groups, 1, 1)) for i in range(3)}
    constants |= {f"b{i}": random.normal(size=4) for i in range(3)}

    def level(i):
        gain, offset = random.uniform(0.1, 10, 4), random.normal(size=4)
        names = (f"w{i}", f"b{i}"), ((f"w{i + 1}", f"b{i + 1}"),)
        return Level(str(i), *names, gain, offset, 1 / gain, (-offset / gain)[None])

    def run(values, x):
        for i in range(3):
            weights = values[f"w{i}"].reshape(groups, 4 // groups, -1)
            x = (weights @ x.reshape(groups, -1, 1)).ravel() + values[f"b{i}"]
        return x

    x, changed = random.normal(size=4), apply_levels([level(0), level(1)], constants)
    np.testing.assert_allclose(run(constants | changed, x), run(constants, x), atol=1e-8)


@pytest.mark.parametrize(("size", "is_widened"), [(8, True), (1, False)])
def test_equalisation_does_not_trust_a_pooled_channel_to_stay_quiet(size, is_widened):
    graph, gains = tiny.Graph(), np.array([1, 0.05]).reshape(2, 1, 1, 1)
    x = graph.op("Conv", graph.input("input", (1, 2, size, size)), gains, np.zeros(2), group=2)
    edited = Graph(graph.model(graph.op("Conv", x, 1 / gains, np.zeros(2), group=2)))
    feeds = [{"input": graph.random.normal(size=(1, 2, size, size)).astype("f")} for _ in range(8)]
    links = ChannelLinks(edited)
    seen = collect_statistics(FakeQuantModel(edited.copy()), links.groups, feeds)
    assert bool(equalise(edited, links, seen)) == is_widened


def test_levels_that_harm_the_whole_model_are_dropped(quantizer, monkeypatch):
    tuning, sources = quantizer.bases.tuning(TUNED), quantizer.bases.tuned_sources(TUNED)
    spoilt = replace(tuning, levels=tuple(replace(x, slope=8 * x.slope) for x in tuning.levels))
    monkeypatch.setattr(LevelSearch, "run", lambda *_: (spoilt, []))
    plain = replace(tuning, levels=())
    assert quantizer.tuner(TUNED).level(plain, sources) == (plain, list(sources))
