"""Detector heads and attention, in the forms that exporters write, on a tiny two-scale body."""

import numpy as np

from tests.support import tiny

SIDES = (8, 4)  # of the feature maps
POSITIONS = sum(side**2 for side in SIDES)
GRID = np.hstack([np.indices((side, side))[::-1].reshape(2, -1) + 0.5 for side in SIDES])[None]
STRIDES = np.hstack([np.full(side**2, tiny.SIZE / side) for side in SIDES])[None]


def silu(net, x):
    return net.op("Mul", x, net.op("Sigmoid", x))


def attention(net, x, channels=32, side=8):
    """As YOLO11 has it, with the scale applied before the product."""
    heads = net.op("Reshape", net.conv(x, channels, 2 * channels, 1), [1, 2, channels, side**2])
    query, key, value = (part(net, heads, 2, *span) for span in ((0, 8), (8, 16), (16, 32)))
    query = net.op("Transpose", net.op("Mul", query, 8**-0.5), perm=[0, 1, 3, 2])
    weights = net.op("Softmax", net.op("MatMul", query, key), axis=-1)
    mixed = net.op("MatMul", value, net.op("Transpose", weights, perm=[0, 1, 3, 2]))
    return net.op("Add", x, net.op("Reshape", mixed, [1, channels, side, side]))


def body(seed=0, attends=False):
    net = tiny.Graph(seed)
    x = silu(net, net.conv(net.input("input", (1, 3, tiny.SIZE, tiny.SIZE)), 3, 16, stride=2))
    x = silu(net, net.conv(x, 16, 32, stride=2))
    x = attention(net, x) if attends else x
    return net, [x, silu(net, net.conv(x, 32, 32, stride=2))]


def part(net, x, axis, start, end):
    return net.op("Slice", x, [start], [end], [axis])


def flat(net, maps, channels):
    parts = [net.op("Reshape", net.conv(x, 32, channels, 1), [1, channels, -1]) for x in maps]
    return net.op("Concat", *parts, axis=-1)


def distances(net, maps):
    """To a box's near and far sides, each as the mean of a distribution over 16 bins."""
    bins = net.op("Reshape", flat(net, maps, 64), [1, 4, 16, POSITIONS])
    weights = net.op("Softmax", net.op("Transpose", bins, perm=[0, 2, 1, 3]), axis=1)
    means = net.op("Conv", weights, np.arange(16.0).reshape(1, 16, 1, 1), kernel_shape=[1, 1])
    means = net.op("Reshape", means, [1, 4, POSITIONS])
    return part(net, means, 1, 0, 2), part(net, means, 1, 2, 4)


def boxes(net, maps):
    near, far = distances(net, maps)
    low, high = net.op("Sub", GRID, near), net.op("Add", GRID, far)
    centre, size = net.op("Div", net.op("Add", low, high), 2.0), net.op("Sub", high, low)
    return net.op("Mul", net.op("Concat", centre, size, axis=1), STRIDES)


def scores(net, maps, classes=tiny.CLASSES):
    return net.op("Sigmoid", flat(net, maps, classes))


def detection(net, maps):
    return net.op("Concat", boxes(net, maps), scores(net, maps), axis=1, out="output0")


def pose(net, maps):
    points = net.op("Reshape", flat(net, maps, 15), [1, 5, 3, POSITIONS])
    places = net.op("Add", net.op("Mul", part(net, points, 2, 0, 2), 2.0), GRID[0])
    seen = net.op("Sigmoid", part(net, points, 2, 2, 3))
    points = net.op("Concat", net.op("Mul", places, STRIDES), seen, axis=2)
    points = net.op("Reshape", points, [1, 15, POSITIONS])
    return net.op("Concat", boxes(net, maps), scores(net, maps, 1), points, axis=1, out="output0")


def turned(net, offsets, angle):
    x, y = part(net, offsets, 1, 0, 1), part(net, offsets, 1, 1, 2)
    cos, sin = net.op("Cos", angle), net.op("Sin", angle)
    across = net.op("Sub", net.op("Mul", x, cos), net.op("Mul", y, sin))
    down = net.op("Add", net.op("Mul", x, sin), net.op("Mul", y, cos))
    return net.op("Concat", across, down, axis=1)


def oriented(net, maps):
    angle = net.op("Mul", net.op("Sub", scores(net, maps, 1), 0.25), np.pi)
    near, far = distances(net, maps)
    half = net.op("Div", net.op("Sub", far, near), 2.0)
    centre = net.op("Add", turned(net, half, angle), GRID)
    box = net.op("Mul", net.op("Concat", centre, net.op("Add", near, far), axis=1), STRIDES)
    return net.op("Concat", box, scores(net, maps), angle, axis=1, out="output0")


def anchored(net, maps, sides=SIDES, anchors=None):
    """As the classic YOLOv5 has it: three anchors at each position, and channels last."""
    width, rows = 5 + tiny.CLASSES, []
    for scale, (x, side) in enumerate(zip(maps, sides, strict=True)):
        x = net.op("Reshape", net.conv(x, 32, 3 * width, 1), [1, 3, width, side, side])
        x = net.op("Sigmoid", net.op("Transpose", x, perm=[0, 1, 3, 4, 2]))
        grid = np.indices((side, side))[::-1].transpose(1, 2, 0) - 0.5
        centre = net.op("Add", net.op("Mul", part(net, x, 4, 0, 2), 2.0), grid)
        size = net.op("Pow", net.op("Mul", part(net, x, 4, 2, 4), 2.0), 2.0)
        shapes = np.array(anchors[scale], float) if anchors else net.random.uniform(4, 16, 6)
        size = net.op("Mul", size, shapes.reshape(1, 3, 1, 1, 2))
        centre = net.op("Mul", centre, tiny.SIZE / side)
        x = net.op("Concat", centre, size, part(net, x, 4, 4, width), axis=4)
        rows.append(net.op("Reshape", x, [1, -1, width]))
    return net.op("Concat", *rows, axis=1, out="output0")


def best_first(net, maps):
    """The tail goes on to mix positions, as a head that needs no NMS does."""
    joined = net.op("Concat", boxes(net, maps), scores(net, maps), axis=1)
    rows = net.op("Transpose", joined, perm=[0, 2, 1])
    best = net.op("ReduceMax", part(net, rows, 2, 4, 4 + tiny.CLASSES), [2])
    weights = net.op("Softmax", best, axis=1)
    return net.op("Mul", net.op("CumSum", part(net, rows, 2, 0, 4), 1), weights, out="output0")


HEADS = (detection, pose, oriented, anchored, best_first)
