"""Small models whose last part is slow on the NPU."""

import numpy as np
import onnx

from rkmix_agent.metrics.yolo import YOLOV5_ANCHORS
from tests.support import heads, tiny

SIDES, CLASSES = (32, 16, 8), 64
POSITIONS = sum(side**2 for side in SIDES)


def yolo(masks=0, form="plain"):
    """As Ultralytics exports a YOLOv8, with the boxes and scores of each scale joined. `form` may
    also be corners, oriented or end-to-end."""
    net, parts, coefficients = tiny.Graph(), [], []
    extra_count = masks or int(form == "oriented")
    x = heads.silu(net, net.conv(net.input("input", (1, 3, tiny.SIZE, tiny.SIZE)), 3, 16))
    prototypes = []
    if masks:
        finer = net.op("Resize", x, "", np.array([1.0, 1, 2, 2]), mode="nearest")
        prototypes = [net.conv(finer, 16, masks, out="output1")]
    for side in SIDES:
        x = heads.silu(net, net.conv(x, 16, 16, stride=1 if side == tiny.SIZE else 2))
        weights = net.random.normal(0, 0.3, (CLASSES, 16, 1, 1))
        logits = net.op("Conv", x, weights, np.full(CLASSES, -5.0), kernel_shape=[1, 1])
        joined = net.op("Concat", net.conv(x, 16, 64, 1), logits, axis=1)
        parts.append(net.op("Reshape", joined, [1, 64 + CLASSES, -1]))
        if extra_count:
            extra = net.conv(x, 16, extra_count, 1)
            coefficients.append(net.op("Reshape", extra, [1, extra_count, -1]))
    table = net.op("Concat", *parts, axis=2)
    bins = net.op("Reshape", heads.part(net, table, 1, 0, 64), [1, 4, 16, POSITIONS])
    weights = net.op("Softmax", net.op("Transpose", bins, perm=[0, 2, 1, 3]), axis=1)
    means = net.op("Conv", weights, np.arange(16.0).reshape(1, 16, 1, 1), kernel_shape=[1, 1])
    means = net.op("Reshape", means, [1, 4, POSITIONS])
    grid = np.hstack([np.indices((side, side))[::-1].reshape(2, -1) + 0.5 for side in SIDES])[None]
    low = net.op("Sub", grid, heads.part(net, means, 1, 0, 2))
    high = net.op("Add", grid, heads.part(net, means, 1, 2, 4))
    centre, size = net.op("Div", net.op("Add", low, high), 2.0), net.op("Sub", high, low)
    strides = np.hstack([np.full(side**2, tiny.SIZE / side) for side in SIDES])[None]
    extras = [net.op("Concat", *coefficients, axis=2)] if extra_count else []
    if form == "oriented":
        extras = [net.op("Mul", net.op("Sub", net.op("Sigmoid", *extras), 0.25), np.pi)]
        centre = net.op("Add", heads.turned(net, net.op("Sub", centre, grid), *extras), grid)
    sides = (low, high) if form in ("corners", "end-to-end") else (centre, size)
    boxes = net.op("Mul", net.op("Concat", *sides, axis=1), strides)
    scores = net.op("Sigmoid", heads.part(net, table, 1, 64, 64 + CLASSES))
    if form == "end-to-end":
        return net.model(_best_rows(net, boxes, scores))
    return net.model(net.op("Concat", boxes, scores, *extras, axis=1, out="output0"), *prototypes)


def _best_rows(net, boxes, scores, count=50):
    best = net.op("TopK", net.op("Reshape", scores, [1, -1]), [count])
    net.nodes[-1].output.append("order")
    classes = net.op("Cast", net.op("Div", "order", POSITIONS), to=onnx.TensorProto.FLOAT)
    places = net.op("Reshape", net.op("Mod", "order", POSITIONS), [count])
    columns = (net.op("Reshape", each, [1, 1, count]) for each in (best, classes))
    table = net.op("Concat", net.op("Gather", boxes, places, axis=2), *columns, axis=1)
    return net.op("Transpose", table, perm=[0, 2, 1], out="output0")


def anchored_yolo():
    """The classic YOLOv5, with its default anchors."""
    net, maps = tiny.Graph(), []
    x = net.conv(net.input("input", (1, 3, tiny.SIZE, tiny.SIZE)), 3, 32)
    for side in SIDES:
        x = heads.silu(net, net.conv(x, 32, 32, stride=1 if side == tiny.SIZE else 2))
        maps.append(x)
    return net.model(heads.anchored(net, maps, SIDES, YOLOV5_ANCHORS))


def with_nms():
    """Gives a row of corners, score and class for each box that it keeps."""
    net, cells = tiny.Graph(), (tiny.SIZE // 4) ** 2
    x = net.backbone(net.input("input", (1, 3, tiny.SIZE, tiny.SIZE)))
    shifts, scores = (
        net.op("Reshape", net.op("Sigmoid", net.conv(x, 8, count, 1)), [1, count, cells])
        for count in (4, tiny.CLASSES)
    )
    rows, columns = np.indices((tiny.SIZE // 4,) * 2).reshape(2, -1) * 4.0
    corners = net.op("Add", shifts, np.stack([columns, rows, columns + 6, rows + 6])[None])
    boxes = net.op("Transpose", corners, perm=[0, 2, 1])
    best = net.op("ReduceMax", scores, axes=[1])
    classes = net.op("Cast", net.op("ArgMax", scores, axis=1), to=onnx.TensorProto.FLOAT)
    table = net.op("Transpose", net.op("Concat", corners, best, classes, axis=1), perm=[0, 2, 1])
    kept = net.op("NonMaxSuppression", boxes, best, [100], [0.15], [0.1])
    return net.model(
        net.op("Gather", table, net.op("Gather", kept, 2, axis=1), axis=1, out="found")
    )


def wide_softmax():
    """A text recogniser's end: a few positions, each with thousands of classes."""
    net = tiny.Graph()
    x = net.backbone(net.input("input", (1, 3, tiny.SIZE, tiny.SIZE)))
    x = net.op("Transpose", net.op("Reshape", x, [1, 32, 16]), perm=[0, 2, 1])
    x = net.op("MatMul", x, net.random.normal(0, 0.2, (32, 4000)))
    return net.model(net.op("Softmax", x, axis=2, out="letters"))
