"""Rounding that keeps a depthwise kernel's sum."""

from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rkmix.core.variant import Base, Variant
from rkmix.quant.grid import Grid
from rkmix.quant.kernels import round_keeping_sums
from rkmix.toolkit.bases import BaseStore
from tests.support import tiny
from tests.support.operator_zoo import share_equal


@given(st.integers(0, 1000), st.sampled_from([3, 5]), st.sampled_from([0, 5]))
def test_sums_are_kept_on_a_grid_that_the_toolkit_finds_again(seed, size, mean):
    weights = np.random.default_rng(seed).normal(mean, 1, (6, 1, size, size)).astype(np.float32)
    rounded, steps = round_keeping_sums(weights), Grid.of_weights(weights, (1, 2, 3)).scale
    lost = (weights - rounded) / steps
    assert np.abs(lost.sum(axis=(1, 2, 3))).max() < 0.501
    assert np.abs(lost).max() < 1.5
    again = Grid.of_weights(rounded, (1, 2, 3)).round(rounded)
    assert np.abs((again - rounded) / steps).max() < 0.01


def test_edge_finders_get_it_and_the_toolkit_keeps_their_weights(quantizer_for, tmp_path):
    graph, base = tiny.Graph(), Base(algorithm="tuned")
    x = graph.conv(graph.input("input", (1, 3, tiny.SIZE, tiny.SIZE)), 3, 8, kernel=1)
    edges = graph.random.normal(0, 1, (8, 1, 5, 5))
    edges -= edges.mean(axis=(2, 3), keepdims=True)
    x = graph.op("Conv", x, edges, np.zeros(8), group=8, out="edges")
    quantizer = quantizer_for(graph.model(graph.op("Relu", x)))
    quantizer.prepare(base)
    tuner, tuning = quantizer.tuner(base), BaseStore(quantizer.scratch / "bases").tuning(base)
    assert len(tuning.kept_sums) == 1

    samples = quantizer.workload.validation[:4]
    build = quantizer.build(Variant(base), tmp_path, samples)
    shares, tuning = [], quantizer.bases.variant_tuning(Variant(base))
    for each in (tuning, replace(tuning, kept_sums=())):
        probe = tuner.fake_quant.probe(tuner.rounding.variant_quantizers((), each))
        found = [probe(tuner.fake_quant.checkpoint(quantizer.source.feed(x)))[0] for x in samples]
        shares.append(share_equal(found, [outputs[0] for outputs in build.simulated]))
    assert shares[0] > 0.99 > shares[1]
