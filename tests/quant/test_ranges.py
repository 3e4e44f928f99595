import numpy as np
import pytest

from rkmix.core.variant import Base
from tests.support import tiny


def test_scores_get_room_above_what_calibration_showed_and_gates_do_not(quantizer_for):
    graph, base = tiny.Graph(), Base(algorithm="tuned")
    x = graph.conv(graph.input("input", (1, 3, tiny.SIZE, tiny.SIZE)), 3, 8)

    def sigmoid(bias, out):
        weights = graph.random.normal(0, 0.02, (8, 8, 1, 1))
        return graph.op("Sigmoid", graph.op("Conv", x, weights, np.full(8, bias)), out=out)

    gated = graph.op("Mul", x, sigmoid(-3.0, "gate"))
    joined = graph.op("Concat", sigmoid(-3.0, "unsure"), sigmoid(1.0, "sure"), axis=1)
    quantizer = quantizer_for(graph.model(joined, gated))
    quantizer.prepare(base)
    ranges, seen = quantizer.bases.tuning(base).ranges, quantizer.tuner(base).statistics
    assert ranges["unsure"][1] == pytest.approx(1.4 * seen["unsure"].extent[1])
    assert seen["sure"].extent[1] < 0.9 and ranges["sure"][1] == 1
    assert ranges["gate"][1] <= seen["gate"].extent[1]
