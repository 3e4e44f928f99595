"""Agreement of a detector's decoded objects.

Which of several like boxes survives NMS is a toss-up that costs a task nothing. So each object that
one model reports is compared with the nearest of the other's candidates, before NMS.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from rkmix_agent.arrays import Array
from rkmix_agent.metrics.boxes import Detections, areas, box_ious, suppress
from rkmix_agent.metrics.detection import MeanAveragePrecision
from rkmix_agent.metrics.keypoints import KeypointAveragePrecision
from rkmix_agent.metrics.yolo import decode_yolo

_CANDIDATES, _OBJECTS, _NMS_IOU = 1000, 30, 0.5
_LEAST_SHARE = 0.05  # of a sample's best score


@dataclass(frozen=True)
class Objects:
    """An object counts by the square of its score. It loses the square of that score's change,
    and more as it moves, until all of it is lost at an overlap of a half."""

    detector: MeanAveragePrecision

    def truth_from(self, outputs: Sequence[Array], inputs: Sequence[Array]) -> dict[str, Array]:
        candidates = self._candidates(outputs)
        objects = suppress(candidates, _NMS_IOU, _OBJECTS)
        table = np.column_stack([candidates.boxes, candidates.scores, candidates.classes])
        return {**self.detector.as_truth(objects), "scores": objects.scores, "candidates": table}

    def losses(self, outputs: Sequence[Array], truth: Mapping[str, Array]) -> Array:
        table, candidates = truth["candidates"], self._candidates(outputs)
        own = Detections(truth["boxes"], truth["scores"], truth["classes"])
        found = suppress(candidates, _NMS_IOU, _OBJECTS)
        _, invented = _nearest(found, Detections(table[:, :4], table[:, 4], table[:, 5]))
        nearest, missed = _nearest(own, candidates)
        if self.detector.masks or self.detector.has_angle or self._has_keypoints:
            for index in np.flatnonzero(missed < own.scores**2):
                match = candidates.take(nearest[[index]])
                overlap = self.detector.overlaps(match, truth, np.array([index]))[0]
                # Keypoint similarity already falls with the square of a distance.
                moved = _moved(overlap) ** (0.5 if self._has_keypoints else 1)
                missed[index] = _cost(own.scores[[index]], match.scores, moved)[0]
        whole = np.square(own.scores).sum() + np.square(found.scores).sum()
        return np.array([[missed.sum() + invented.sum()], [whole]])

    @property
    def _has_keypoints(self) -> bool:
        return isinstance(self.detector, KeypointAveragePrecision)

    def _candidates(self, outputs: Sequence[Array]) -> Detections:
        """Best first. A box comes once for each class that it may be, where the head tells."""
        detector = self.detector
        if detector.decoder in ("end-to-end", "own"):
            found = detector.decode(outputs)
        else:
            layout = detector.decoder, detector.anchors, detector.keypoints, detector.has_angle
            cells = decode_yolo(outputs, detector.size, *layout)
            found = cells.every_class(_LEAST_SHARE * cells.class_scores.max(), _CANDIDATES)
        found = replace(found, boxes=found.boxes.astype(float), scores=found.scores.astype(float))
        found = found.take((found.scores > 0) & (areas(found.boxes) > 0))
        return found.take(np.argsort(-found.scores, kind="stable")[:_CANDIDATES])


def _nearest(objects: Detections, candidates: Detections) -> tuple[Array, Array]:
    """For each object: the candidate that stands in for it best, and what is still lost."""
    moved = _moved(box_ious(objects.boxes, candidates.boxes))
    moved[objects.classes[:, None] != candidates.classes] = 1
    costs = _cost(objects.scores[:, None], candidates.scores, moved)
    costs = np.column_stack([costs, objects.scores**2])  # no candidate at all
    return costs.argmin(axis=1), costs.min(axis=1)


def _moved(overlaps: Array) -> Array:
    moved: Array = np.square(np.clip(2 * (1 - overlaps), 0, 1))
    return moved


def _cost(scores: Array, others: Array, moved: Array) -> Array:
    cost: Array = np.minimum((scores - others) ** 2 + scores * others * moved, scores**2)
    return cost
