from dataclasses import replace

import numpy as np
import pytest
import torch

from rkmix.core.deadline import NEVER
from rkmix.core.variant import Base
from rkmix.progress import SILENT
from rkmix.quant.qat import range_learning
from rkmix.toolkit.quantizer import is_transformer
from tests.support import tiny

TUNED, TOKENS, WIDTH = Base(algorithm="tuned"), 16, 32


def normalised_blocks():
    graph = tiny.Graph()
    x = graph.conv(graph.input("input", (1, 3, tiny.SIZE, tiny.SIZE)), 3, WIDTH, 7, stride=8)
    x = graph.op("Transpose", graph.op("Reshape", x, [1, WIDTH, TOKENS]), perm=[0, 2, 1])
    for _ in range(2):
        mixed = graph.op("MatMul", x, graph.random.normal(0, 0.25, (WIDTH, WIDTH)))
        x = graph.op("Add", x, graph.op("Relu", mixed))
        x = graph.op("LayerNormalization", x, *graph.random.uniform(0.5, 1.5, (2, WIDTH)))
    return graph.model(x, opset=17)


@pytest.fixture(scope="module")
def quantizer(quantizer_for):
    return quantizer_for(normalised_blocks())


def test_only_a_model_with_a_normalisation_for_each_few_products_is_a_transformer(
    quantizer, quantizer_for
):
    assert is_transformer(quantizer.fused(Base()))
    assert not is_transformer(quantizer_for(tiny.classifier_model()).fused(Base()))


def test_ranges_that_clip_too_much_are_widened_and_the_edges_stay(quantizer):
    tuner, source, threads = quantizer.tuner(TUNED), quantizer.source, torch.get_num_threads()
    tuning, graph = tuner.first_tuning(False), tuner.rounding.graph
    edges = {x: tuning.ranges[x] for x in (*graph.inputs, *graph.outputs) if x in tuning.ranges}
    sums = {node.input[0] for node in tuner.rounding.fused.graph.nodes if node.op_type == "exNorm"}
    halved = {x: tuple(np.multiply(tuning.ranges[x], 0.5)) for x in sums}
    narrow = replace(tuning, ranges={**tuning.ranges, **halved})

    how = source, source.tuning_samples[4:], 30, SILENT, NEVER
    ranges = range_learning.learn_ranges(tuner.rounding, narrow, *how)
    learned = replace(narrow, ranges={**narrow.ranges, **ranges})
    assert tuner.if_better(learned, narrow, source.feeds[:4]) is learned
    assert tuner.if_better(narrow, learned, source.feeds[:4]) is learned
    assert all(learned.ranges[x] == pytest.approx(span) for x, span in edges.items())
    assert torch.get_num_threads() == threads


def test_learned_ranges_that_do_harm_are_not_stored(quantizer, monkeypatch):
    tried = []

    def spoil(rounding, tuning, *_):
        tried.append(tuning)
        return {name: (low * 30, high * 30) for name, (low, high) in tuning.ranges.items()}

    monkeypatch.setattr(range_learning, "learn_ranges", spoil)
    quantizer.prepare(TUNED)
    stored = quantizer.bases.tuning(TUNED)
    assert stored.ranges == tried[0].ranges and stored.input_shifts
