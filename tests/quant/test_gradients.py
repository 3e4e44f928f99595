from dataclasses import replace

import numpy as np
import pytest
import torch

from rkmix.core.deadline import NEVER
from rkmix.core.variant import Base
from rkmix.progress import SILENT
from rkmix.quant import gradients
from rkmix.quant.gradients import GradientTuner, is_transformer
from rkmix.quant.qat import range_learning
from rkmix.quant.tuner import Tuner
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


def with_halved_ranges(tuning, tensors):
    halved = {name: tuple(np.multiply(tuning.ranges[name], 0.5)) for name in tensors}
    return replace(tuning, ranges={**tuning.ranges, **halved})


def loss(quantizer, tuning):
    """On samples that tuning never sees."""
    tuner, source = quantizer.tuner(TUNED), quantizer.source
    feeds = [source.feed(sample) for sample in quantizer.workload.validation]
    return tuner.losses([tuner.rounding.variant_quantizers((), tuning)], feeds)[0]


def test_learning_widens_ranges_that_clip_too_much_and_leaves_the_edges(quantizer):
    tuner, threads = quantizer.tuner(TUNED), torch.get_num_threads()
    graph = tuner.rounding.fused.graph
    sums = {node.input[0] for node in graph.nodes if node.op_type == "exNorm"}
    narrow = with_halved_ranges(tuner.first_tuning(False), sums)
    learned = GradientTuner(tuner, quantizer.source).learn_ranges(narrow)
    assert loss(quantizer, learned) < loss(quantizer, narrow) / 2
    for edge in (*graph.inputs, *graph.outputs):
        assert learned.ranges[edge] == pytest.approx(narrow.ranges[edge])
    assert torch.get_num_threads() == threads


def test_learned_ranges_that_do_harm_are_not_stored(quantizer, monkeypatch):
    tried = []

    def spoil(rounding, tuning, *_):
        tried.append(tuning)
        return {name: (low * 30, high * 30) for name, (low, high) in tuning.ranges.items()}

    monkeypatch.setattr(range_learning, "learn_ranges", spoil)
    monkeypatch.setattr(Tuner, "level", lambda _, *given: tried.append("levels") or given)
    quantizer.prepare(TUNED)
    stored = quantizer.bases.tuning(TUNED)
    assert stored.ranges == tried[0].ranges and stored.input_shifts
    assert tried[1:] == ["levels"]  # as any other model gets them


def test_a_gradient_that_is_not_finite_moves_no_range(quantizer, monkeypatch):
    monkeypatch.setattr(range_learning, "output_distance", lambda _, x, __: (0 * x).sqrt().sum())
    tuner, source = quantizer.tuner(TUNED), quantizer.source
    tuning = tuner.first_tuning(False)
    how = source, source.tuning_samples, 2, SILENT, NEVER
    assert np.isfinite([*range_learning.learn_ranges(tuner.rounding, tuning, *how).values()]).all()


def peak_finder():
    """As in a detector, the outputs hang on the few largest values of a map."""
    graph = tiny.Graph()
    x = graph.conv(graph.input("input", (1, 3, tiny.SIZE, tiny.SIZE)), 3, 8)
    x = graph.op("Mul", x, graph.op("Mul", x, x), out="peaked")
    x = graph.op("Conv", x, np.eye(8).reshape(8, 8, 1, 1), np.zeros(8), out="mixed")
    return graph.model(graph.op("GlobalMaxPool", x))


@pytest.fixture(scope="module")
def detector(quantizer_for):
    return quantizer_for(peak_finder())


def test_weighing_restores_the_values_that_the_outputs_hang_on(detector, monkeypatch):
    tuner = detector.tuner(TUNED)
    narrow = with_halved_ranges(tuner.first_tuning(False), ["peaked"])
    by_gradients = GradientTuner(tuner, detector.source)
    assert by_gradients.weigh_ranges(narrow) is narrow  # probes serve a small model well
    monkeypatch.setattr(gradients, "_LARGE_MS", 0)
    weighed = by_gradients.weigh_ranges(narrow)
    assert weighed.ranges["peaked"][1] > 0.9 * tuner.statistics["peaked"].extent[1]
    assert loss(detector, weighed) < loss(detector, narrow) / 2


def test_a_failed_backward_pass_leaves_the_ranges_as_they_were(quantizer, detector, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("derivative is not implemented")

    monkeypatch.setattr(gradients, "_LARGE_MS", 0)
    monkeypatch.setattr(torch.autograd, "grad", fail)
    monkeypatch.setattr(torch.autograd, "backward", fail)
    for each in (quantizer, detector):
        tuning = each.tuner(TUNED).first_tuning()
        by_gradients = GradientTuner(each.tuner(TUNED), each.source)
        assert by_gradients.weigh_ranges(tuning) is tuning
        assert by_gradients.learn_ranges(tuning) is None


def test_weighed_ranges_that_do_harm_are_dropped(detector, monkeypatch):
    monkeypatch.setattr(gradients, "_LARGE_MS", 0)
    monkeypatch.setattr(gradients, "least_harm_range", lambda *_: (-0.01, 0.01))
    tuner = detector.tuner(TUNED)
    tuning = tuner.first_tuning()
    assert GradientTuner(tuner, detector.source).weigh_ranges(tuning) is tuning
