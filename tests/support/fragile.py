"""Tiny models that INT8 harms, each in its own way."""

import numpy as np

from tests.support import tiny


def _start():
    graph = tiny.Graph()
    return graph, graph.input("input", (1, 3, tiny.SIZE, tiny.SIZE))


def _body(graph, x, channels=8):
    for width in (channels, 32, 32):
        x = graph.op("Relu", graph.conv(x, width, 32))
    return graph.conv(x, 32, 8, kernel=1, out="features")


def loud_stem():
    """One channel of the first layer is 500 times the rest, behind a HardSwish that no rescaling
    can cross. Only lifting the layer and its reader saves the others."""
    graph, image = _start()
    gains = np.array([500.0, *[1.0] * 7]).reshape(8, 1, 1, 1)
    weights = graph.random.normal(0, 0.3, (8, 3, 3, 3)) * gains
    x = graph.op("Conv", image, weights, np.zeros(8), strides=[2, 2], pads=[1] * 4)
    x = graph.op("HardSwish", x, out="stem")
    x = graph.op("Conv", x, 1 / gains, np.zeros(8), group=8)
    return graph.model(_body(graph, graph.op("Relu", x)), opset=14)


def overflowing():
    """One tensor reaches millions."""
    graph, image = _start()
    x = graph.op("Conv", image, graph.random.normal(0, 2e4, (8, 3, 5, 5)), np.zeros(8))
    x = graph.op("Relu", x, out="huge")
    x = graph.op("Conv", x, graph.random.normal(0, 1e-6, (8, 8, 3, 3)), np.zeros(8))
    return graph.model(_body(graph, graph.op("Tanh", x)))


def attention():
    """Masked self-attention with a layer norm and a GELU, as exporters write them."""
    graph, image = _start()
    tokens, heads, width = 16, 2, 32
    x = graph.conv(image, 3, width, kernel=7, stride=8)
    x = graph.op("Transpose", graph.op("Reshape", x, [1, width, tokens]), perm=[0, 2, 1])

    def linear(source):
        product = graph.op("MatMul", source, graph.random.normal(0, 0.25, (width, width)))
        return graph.op("Add", product, graph.random.normal(0, 0.1, width))

    def split(source, perm):
        return graph.op("Transpose", graph.op("Reshape", source, [1, tokens, heads, -1]), perm=perm)

    query, key, value = (split(linear(x), p) for p in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]))
    scores = graph.op("Div", graph.op("MatMul", query, key), 4.0)
    mask = np.where(np.arange(tokens) < 12, 0, -3.4e38).reshape(1, 1, 1, tokens)
    weights = graph.op("Softmax", graph.op("Add", scores, mask), axis=-1)
    mixed = graph.op("Transpose", graph.op("MatMul", weights, value), perm=[0, 2, 1, 3])
    x = graph.op("Add", x, linear(graph.op("Reshape", mixed, [1, tokens, width])))
    x = linear(graph.op("LayerNormalization", x, *graph.random.uniform(0.5, 1.5, (2, width))))
    gate = graph.op("Add", graph.op("Erf", graph.op("Div", x, 2**0.5)), 1.0)
    return graph.model(linear(graph.op("Mul", graph.op("Mul", x, gate), 0.5)), opset=17)


def windowed(graph, x, height, width):
    """A linear layer inside windows, as Swin has them, on eight channels of 8 x 8 pixels."""
    rows, columns = 8 // height, 8 // width

    def swap(tensor, before, after):
        tiles = graph.op("Transpose", graph.op("Reshape", tensor, before), perm=[0, 1, 3, 2, 4, 5])
        return graph.op("Reshape", tiles, after)

    x = graph.op("Transpose", x, perm=[0, 2, 3, 1])
    x = swap(x, [1, rows, height, columns, width, 8], [rows * columns, height * width, 8])
    x = graph.op("Softmax", graph.op("MatMul", x, graph.random.normal(0, 0.3, (8, 8))), axis=1)
    x = swap(x, [1, rows, columns, height, width, 8], [1, 8, 8, 8])
    return graph.conv(graph.op("Transpose", x, perm=[0, 3, 1, 2]), 8, 8)


def mistranslated():
    """Toolkit 2.5.0 mixes up the axes of these windows, in every precision."""
    graph, image = _start()
    return graph.model(windowed(graph, graph.backbone(image), 4, 4))
