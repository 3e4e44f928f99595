import numpy as np
import pytest
import torch

from rkmix.core.variant import Base
from rkmix.quant.qat.student import Student
from tests.support import tiny

TUNED = Base(algorithm="tuned")


@pytest.fixture(scope="module")
def quantizer(quantizer_for):
    """As in a detector, some scores are joined with each other before they join other values."""
    graph = tiny.Graph()
    x = graph.conv(graph.input("input", (1, 3, tiny.SIZE, tiny.SIZE)), 3, 8)

    def sigmoid(bias, out):
        weights = graph.random.normal(0, 0.02, (8, 8, 1, 1))
        return graph.op("Sigmoid", graph.op("Conv", x, weights, np.full(8, bias)), out=out)

    gated = graph.op("Mul", x, sigmoid(-3.0, "gate"))
    joined = graph.op("Concat", sigmoid(-3.0, "unsure"), sigmoid(1.0, "sure"), axis=1)
    scales = graph.op("Concat", sigmoid(-2.0, "near"), sigmoid(-2.5, "far"), axis=2, out="scales")
    boxes = graph.op("Concat", gated, graph.conv(x, 8, 8), axis=2, out="boxes")
    quantizer = quantizer_for(graph.model(joined, graph.op("Concat", boxes, scales, axis=1)))
    quantizer.prepare(TUNED)
    return quantizer


def test_scores_get_room_above_what_calibration_showed_and_gates_do_not(quantizer):
    ranges, seen = quantizer.bases.tuning(TUNED).ranges, quantizer.tuner(TUNED).statistics
    for scores in ("unsure", "scales"):
        assert ranges[scores][1] == pytest.approx(1.4 * seen[scores].extent[1])
    assert seen["sure"].extent[1] < 0.9 and ranges["sure"][1] == 1
    assert ranges["gate"][1] <= seen["gate"].extent[1]
    assert ranges["boxes"][1] <= seen["boxes"].extent[1]


def test_training_leaves_them_that_room(quantizer):
    ranges = quantizer.bases.tuning(TUNED).ranges
    student = Student(quantizer.bases.rounding(TUNED), (), ranges, None, torch.device("cpu"))
    (np.log(2) * student.stretch).sum().backward()
    torch.optim.SGD([student.stretch], lr=1).step()
    learned = student.learned().ranges
    assert learned["gate"][1] == pytest.approx(ranges["gate"][1] / 2)
    for scores in ("unsure", "scales"):
        assert learned[scores] == pytest.approx(ranges[scores])


def test_a_checkpoint_that_trained_the_scores_ranges_gives_them_back(quantizer):
    ranges = quantizer.bases.tuning(TUNED).ranges
    student = Student(quantizer.bases.rounding(TUNED), (), ranges, None, torch.device("cpu"))
    stretch = torch.full_like(student.stretch, -np.log(2))
    student.load_state_dict(student.state_dict() | {"stretch": stretch})
    assert student.learned().ranges["scales"][1] == pytest.approx(ranges["scales"][1] / 2)
