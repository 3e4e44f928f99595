"""COCO mAP of a detector's boxes or masks.

A sample's truth is in pixels of the model's input, which leaves every IoU as it is in the picture:
`boxes`, `classes`, `crowd`, and `frame`, the box that the picture fills. For masks it also has
`masks`, which cover the frame and are packed eight pixels to a byte along rows of `mask_width`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from rkmix_agent.arrays import Array
from rkmix_agent.metrics.average_precision import average_precisions, tally_matches
from rkmix_agent.metrics.boxes import Detections, areas, box_ious, intersections, shares, suppress
from rkmix_agent.metrics.interface import Score
from rkmix_agent.metrics.masks import mask_areas, packed_masks
from rkmix_agent.metrics.yolo import DECODERS, YOLOV5_ANCHORS, decode_end_to_end, decode_yolo


@dataclass(frozen=True)
class MeanAveragePrecision:
    size: Sequence[int]  # the input's width and height
    decoder: str
    masks: bool = False
    anchors: Sequence[Sequence[float]] = YOLOV5_ANCHORS
    min_score: float = 0.001
    nms_iou: float = 0.65
    max_detections: int = 300
    clip_boxes: bool = True
    truth_score: float = 0.25
    class_names: Sequence[str] = ()
    keypoints: Sequence[int] = (0, 0)  # how many follow the class scores, and the values in each

    has_angle: ClassVar[bool] = False
    max_per_class: ClassVar[int | None] = 100

    def __post_init__(self) -> None:
        if self.decoder not in (*DECODERS, "own"):
            raise ValueError(f"unknown decoder {self.decoder!r}")

    def decode(self, outputs: Sequence[Array]) -> Detections:
        layout = self.anchors, self.keypoints, self.has_angle, self.min_score
        if self.decoder != "end-to-end":
            found = decode_yolo(outputs, self.size, self.decoder, *layout)
            return found.best_classes(self.min_score)
        if all(each.ndim == 4 for each in outputs):  # cut at its heads, before it chose its rows
            found = decode_yolo(outputs, self.size, "yolov8", *layout)
            return found.every_class(self.min_score, self.max_detections)
        return decode_end_to_end(outputs, self.keypoints, self.has_angle)

    def detect(self, outputs: Sequence[Array], frame: Array | None = None) -> Detections:
        """The detections that are scored, best first."""
        with np.errstate(all="ignore"):  # a broken build's NaNs are dropped here
            found = self.decode(outputs)
            is_valid = (found.scores > self.min_score) & np.isfinite(found.boxes).all(axis=1)
            if found.extras is not None:
                is_valid &= np.isfinite(found.extras).all(axis=1)
            found = found.take(is_valid)
            if self.decoder == "end-to-end":
                found = found.take(np.argsort(-found.scores, kind="stable")[: self.max_detections])
            else:
                shapes = self._shapes(found)
                found = suppress(found, self.nms_iou, self.max_detections, shapes, self._ious)
        if self.clip_boxes:
            frame = self._whole_frame if frame is None else frame
            boxes = found.boxes.clip(np.tile(frame[:2], 2), np.tile(frame[2:], 2))
            found = replace(found, boxes=boxes)
        found = found.take(areas(found.boxes) > 0)
        is_counted = np.zeros(len(found.scores), bool)
        for label in np.unique(found.classes):
            is_counted[np.flatnonzero(found.classes == label)[: self.max_per_class]] = True
        return found.take(is_counted)

    def truth_from(self, outputs: Sequence[Array]) -> dict[str, Array]:
        """What the FP32 model detects with confidence, for samples that have no labels."""
        found = self.detect(outputs)
        return self.as_truth(found.take(found.scores >= self.truth_score))

    def tally(self, outputs: Sequence[Array], truth: Mapping[str, Array]) -> Array:
        found = self.detect(outputs, truth["frame"])
        return tally_matches(
            found.classes,
            found.scores,
            truth["classes"],
            truth["crowd"],
            self._ignored(truth),
            lambda chosen, objects: self.overlaps(found.take(chosen), truth, objects),
        )

    def summarise(self, tallies: Sequence[Array]) -> Score:
        by_class, names = average_precisions(tallies), dict(enumerate(self.class_names))
        points = 100 * float(np.mean(list(by_class.values()))) if by_class else 0.0
        return Score(points, {names.get(c, str(c)): 100 * ap for c, ap in by_class.items()})

    @property
    def _whole_frame(self) -> Array:
        return np.array([0, 0, *self.size], float)

    def as_truth(self, found: Detections) -> dict[str, Array]:
        crowd, frame = np.zeros(len(found.scores), bool), self._whole_frame
        truth = {"boxes": found.boxes, "classes": found.classes, "crowd": crowd, "frame": frame}
        if self.masks:
            truth.update(masks=packed_masks(found, self.size), mask_width=np.array(self.size[0]))
            truth["crowd"] = ~truth["masks"].any(axis=(1, 2))  # an empty mask need not be found
        return truth

    def _ignored(self, truth: Mapping[str, Array]) -> Array:
        return truth["crowd"]

    def overlaps(self, found: Detections, truth: Mapping[str, Array], objects: Array) -> Array:
        """Each detection's IoU with each of the truth's `objects`."""
        if self.masks:
            masks = np.unpackbits(truth["masks"][objects], axis=-1, count=int(truth["mask_width"]))
            shared, own, theirs = mask_areas(found, self.size, masks, truth["frame"])
        else:
            boxes = truth["boxes"][objects]
            shared = intersections(found.boxes, boxes)
            own, theirs = areas(found.boxes), areas(boxes)
        is_crowd = truth["crowd"][objects]  # a detection may lie anywhere in a crowd
        ious = shares(shared, own[:, None] + np.where(is_crowd, 0, theirs - shared))
        ious[np.ix_(own == 0, is_crowd & (theirs == 0))] = 1  # FP32's own empty masks
        return ious

    def _shapes(self, found: Detections) -> Array:
        """What NMS compares, by `_ious`."""
        return found.boxes

    def _ious(self, first: Array, second: Array) -> Array:
        return box_ious(first, second)
