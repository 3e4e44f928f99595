"""Decoders for YOLO outputs: one joined tensor, the Rockchip model zoo's split heads, or the rows
of an end-to-end head.

The outputs' shapes tell the first two apart. A shape that fits none raises ValueError.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rkmix_agent.arrays import Array
from rkmix_agent.metrics.boxes import Detections, corners

DECODERS = ("yolov5", "yolov8", "yolov8-corners", "end-to-end")
# YOLOv5's default (width, height) pairs, from the finest head to the coarsest.
YOLOV5_ANCHORS = (
    (10, 13, 16, 30, 33, 23),
    (30, 61, 62, 45, 59, 119),
    (116, 90, 156, 198, 373, 326),
)
# The model zoo's layouts that a split can have: the decoder of each, and whether it has angles.
HEAD_LAYOUTS = {
    "yolov8": ("yolov8", False),
    "yolov5": ("yolov5", False),
    "yolov8-obb": ("yolov8", True),
}
BOX_CHANNELS = 64  # of a head that joins boxes and scores
_SUM_ROUNDING = 0.01  # how far INT8 can put the sum of a place's scores below the best of them


@dataclass(frozen=True)
class Candidates:
    """One row for each place where the model can put a box."""

    boxes: Array
    class_scores: Array
    extras: Array
    prototypes: Array | None

    def best_classes(self, min_score: float) -> Detections:
        scores = self.class_scores.max(axis=1)
        kept = np.flatnonzero(scores > min_score)
        classes = self.class_scores[kept].argmax(axis=1)
        return Detections(
            self.boxes[kept], scores[kept], classes, self.extras[kept], self.prototypes
        )

    def every_class(self, min_score: float, limit: int) -> Detections:
        """Best first. A box comes once for each class that it may be."""
        rows, classes = np.nonzero(self.class_scores > min_score)
        best = np.argsort(-self.class_scores[rows, classes], kind="stable")[:limit]
        rows, classes = rows[best], classes[best]
        scores = self.class_scores[rows, classes]
        return Detections(self.boxes[rows], scores, classes, self.extras[rows], self.prototypes)


def decode_yolo(
    outputs: Sequence[Array],
    size: Sequence[int],
    decoder: str,
    anchors: Sequence[Sequence[float]] = YOLOV5_ANCHORS,
    keypoints: Sequence[int] = (0, 0),
    has_angle: bool = False,
    min_score: float = -np.inf,
) -> Candidates:
    """`size` is the input's width and height. YOLOv5 and v7 have anchors; later ones have none.

    Split heads leave out the places that score no more than `min_score`, before any box is decoded.
    """
    has_anchors = decoder == "yolov5"
    extra_count = 1 if has_angle else math.prod(keypoints)
    if decoder == "yolov8" and are_joined_heads([each.shape for each in outputs], extra_count):
        return _joined_heads(outputs, size, extra_count, has_angle, min_score)
    if sum(output.ndim == 3 for output in outputs) == 1:
        return _joined(outputs, size, decoder, keypoints, has_angle)
    if has_angle or keypoints[0]:
        raise ValueError("expected one 3-D output")
    maps = [output[0] for output in outputs if output.ndim == 4]
    grids = sorted({each.shape[1:] for each in maps}, reverse=True)
    heads = [[each for each in maps if each.shape[1:] == grid] for grid in grids]
    if not heads or any(output.ndim == 3 for output in outputs):
        raise ValueError("expected one 3-D output, or 4-D heads")
    prototypes = heads.pop(0)[0] if len(heads[0]) == 1 < len(heads[-1]) else None
    if not has_anchors:
        parts = [_free_head(head, size, prototypes is not None, min_score) for head in heads]
    elif len(anchors) == len(heads):
        parts = [_anchored_head(head, size, each, min_score) for head, each in zip(heads, anchors)]
    else:
        raise ValueError(f"{len(heads)} heads need as many rows of anchors, not {len(anchors)}")
    boxes, scores, coefficients = (np.concatenate(column) for column in zip(*parts))
    return Candidates(boxes, scores, coefficients, prototypes)


def are_joined_heads(shapes: Sequence[Sequence[int]], extra_count: int) -> bool:
    """As the zoo cuts models of poses and oriented boxes: one map of boxes and scores for each
    scale, and then the keypoints or angles of all places."""
    *heads, extras = shapes
    if not (heads and all(len(shape) == 4 and shape[1] > BOX_CHANNELS for shape in heads)):
        return False
    places = sum(shape[2] * shape[3] for shape in heads)
    return math.prod(extras[1:]) == extra_count * places and extras[-1] == places


def decode_end_to_end(
    outputs: Sequence[Array], keypoints: Sequence[int] = (0, 0), has_angle: bool = False
) -> Detections:
    """Rows of a box, a score, a class and the extras, which need no NMS."""
    rows, prototypes, extra_count = _table(outputs, keypoints, has_angle)
    if rows.shape[1] != 6 + extra_count:
        raise ValueError(f"expected rows of {6 + extra_count} values")
    rows = rows[np.isfinite(rows[:, 5]) & (rows[:, 5] > -0.5)]
    boxes = corners(rows[:, :2], rows[:, 2:4]) if has_angle else rows[:, :4]
    classes = np.rint(rows[:, 5]).astype(np.int64)  # a quantized class is not quite whole
    return Detections(boxes, rows[:, 4], classes, rows[:, 6:], prototypes)


def _table(
    outputs: Sequence[Array], keypoints: Sequence[int], has_angle: bool
) -> tuple[Array, Array | None, int]:
    """The one 3-D output, any mask prototypes, and the number of extras for each box."""
    tables, maps = ([each[0] for each in outputs if each.ndim == rank] for rank in (3, 4))
    if len(tables) != 1:
        raise ValueError("expected one 3-D output")
    if has_angle or keypoints[0]:
        return tables[0], None, 1 if has_angle else keypoints[0] * keypoints[1]
    return (tables[0], maps[0], len(maps[0])) if len(maps) == 1 else (tables[0], None, 0)


def _joined(
    outputs: Sequence[Array],
    size: Sequence[int],
    decoder: str,
    keypoints: Sequence[int],
    has_angle: bool,
) -> Candidates:
    table, prototypes, extra_count = _table(outputs, keypoints, has_angle)
    has_objectness = decoder == "yolov5"
    table = table if has_objectness else table.T
    start, end = 5 if has_objectness else 4, table.shape[1] - extra_count
    if end <= start:
        raise ValueError("the output is too narrow to hold a box and a class")
    boxes = table[:, :4] if decoder == "yolov8-corners" else corners(table[:, :2], table[:, 2:4])
    extras = table[:, end:]
    if table[:, :2].max() <= 2:  # exports to TensorFlow give fractions of the input
        boxes = boxes * np.tile(size, 2)
        if keypoints[0] and extras.max() <= 2:
            extras = extras * np.tile([*size, 1][: keypoints[1]], keypoints[0])
    scores = table[:, start:end] * table[:, 4:5] if has_objectness else table[:, start:end]
    return Candidates(boxes, scores, extras, prototypes)


def _anchored_head(
    head: list[Array], size: Sequence[int], anchors: Sequence[float], min_score: float
) -> tuple[Array, Array, Array]:
    shapes = np.reshape(anchors, (-1, 2))
    if len(head) > 2 or len(head[0]) % len(shapes) or len(head[0]) < 6 * len(shapes):
        raise ValueError(f"a head's channels should be {len(shapes)} x (5 + classes)")
    table, *extra = (each.reshape(len(shapes), -1, each[0].size) for each in head)
    table = _probabilities(table)
    anchor, kept = np.nonzero(table[:, 4] > min_score)  # no score is above the objectness
    rows, (cells, stride) = table[anchor, :, kept], _grid(head[0], size, kept)
    boxes = corners(
        (rows[:, :2] * 2 - 0.5 + cells) * stride, (rows[:, 2:4] * 2) ** 2 * shapes[anchor]
    )
    return boxes, rows[:, 5:] * rows[:, 4:5], extra[0][anchor, :, kept] if extra else rows[:, :0]


def _free_head(
    head: list[Array], size: Sequence[int], has_masks: bool, min_score: float
) -> tuple[Array, Array, Array]:
    """Distances to the sides, class scores, perhaps their sum, and perhaps mask coefficients."""
    if len(head) < (3 if has_masks else 2) or len(head[0]) % 4:
        raise ValueError("each head should give 4 x bins box channels, then class scores")
    scores, last = (each.reshape(len(each), -1) for each in (head[1], head[-1]))
    if len(head) == 3 + has_masks and len(head[2]) == 1:  # no score is above their sum
        kept = np.flatnonzero(head[2] > min_score - _SUM_ROUNDING)
        scores = _probabilities(scores[:, kept])
    else:
        scores = _probabilities(scores)
        kept = np.flatnonzero(scores.max(axis=0) > min_score)
        scores = scores[:, kept]
    coefficients = last if has_masks else last[:0]
    return _free_boxes(head[0], size, kept), scores.T, coefficients[:, kept].T


def _joined_heads(
    outputs: Sequence[Array],
    size: Sequence[int],
    extra_count: int,
    has_angle: bool,
    min_score: float,
) -> Candidates:
    """Scores are logits, keypoints are in pixels, and angles have been through a sigmoid."""
    all_extras, start, parts = outputs[-1][0].reshape(extra_count, -1), 0, []
    for head in (output[0] for output in outputs[:-1]):
        logits = head[BOX_CHANNELS:].reshape(-1, head[0].size)
        kept = np.flatnonzero(_sigmoid(logits.max(axis=0)) > min_score)
        extras = all_extras[:, start + kept].T
        extras = (extras - 0.25) * np.pi if has_angle else extras
        boxes = _free_boxes(head[:BOX_CHANNELS], size, kept, extras[:, 0] if has_angle else None)
        parts.append((boxes, _sigmoid(logits[:, kept]).T, extras))
        start += head[0].size
    boxes, scores, extras = (np.concatenate(column) for column in zip(*parts))
    return Candidates(boxes, scores, extras, None)


def _free_boxes(
    sides: Array, size: Sequence[int], kept: Array, angles: Array | None = None
) -> Array:
    """From each side's distance, or its bins. An oriented box's centre turns about its cell's."""
    cells, stride = _grid(sides, size, kept)
    bins = sides.reshape(len(sides), -1)[:, kept].reshape(4, len(sides) // 4, len(kept))
    distances = bins[:, 0]
    if bins.shape[1] > 1:
        weights = np.exp(bins - bins.max(axis=1, keepdims=True))
        distances = np.arange(bins.shape[1], dtype=np.float32) @ weights / weights.sum(axis=1)
    near, far, centres = distances[:2].T, distances[2:].T, cells + 0.5
    if angles is not None:
        (x, y), cos, sin = (far - near).T / 2, np.cos(angles), np.sin(angles)
        centres += np.stack([x * cos - y * sin - x, x * sin + y * cos - y], axis=1)
    boxes: Array = np.hstack([centres - near, centres + far]) * np.tile(stride, 2)
    return boxes


def _grid(head: Array, size: Sequence[int], cells: Array) -> tuple[Array, Array]:
    """The (x, y) of each of these cells, and a cell's size in pixels."""
    rows, columns = np.divmod(cells, head.shape[2])
    return np.stack([columns, rows], axis=1), np.divide(size, head.shape[:0:-1])


def _probabilities(values: Array) -> Array:
    """The zoo's heads end in a sigmoid. Others give logits, which are far below zero."""
    return _sigmoid(values) if values.min(initial=0) < -0.5 else values


def _sigmoid(logits: Array) -> Array:
    result: Array = (1 + np.tanh(logits / 2)) / 2
    return result
