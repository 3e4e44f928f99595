"""A model's decoded answer, as plain data and drawn on its picture."""

from __future__ import annotations

import colorsys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from PIL import Image, ImageDraw

from rkmix.runner.pictures import Placement
from rkmix_agent.arrays import Array
from rkmix_agent.metrics.boxes import Detections
from rkmix_agent.metrics.detection import MeanAveragePrecision
from rkmix_agent.metrics.masks import detection_mask

Row = dict[str, Any]
_TOP = 5


class Decoded(Protocol):
    def rows(self) -> list[Row]:
        """JSON values. Positions are in pixels of the upright picture."""

    def draw(self, picture: Image.Image) -> None: ...


@dataclass(frozen=True)
class TopClasses:
    scores: Array
    names: Sequence[str]

    def rows(self) -> list[Row]:
        best = np.argsort(-self.scores, kind="stable")[:_TOP]
        return [{**_label(i, self.names), "score": float(self.scores[i])} for i in best]

    def draw(self, picture: Image.Image) -> None:
        _caption(picture, (0, 0), self.rows()[0])


@dataclass(frozen=True)
class ClassMap:
    ids: Array  # at the output's size, over the whole input
    placement: Placement | None
    names: Sequence[str]

    def on_picture(self) -> Array:
        """The class of each of the picture's pixels, or -1 where a crop left it out."""
        at = self.placement
        if at is None:
            return self.ids
        bordered = np.pad(self.ids, 1, constant_values=-1)
        for axis, side in enumerate((1, 0)):
            centres = (np.arange(at.original[side]) + 0.5) * at.scaled[side] / at.original[side]
            cells = (centres + at.corner[side]) * self.ids.shape[axis] / at.canvas[side]
            bordered = bordered.take(np.floor(cells).astype(int) + 1, axis, mode="clip")
        return bordered

    def rows(self) -> list[Row]:
        counts = np.bincount(self.on_picture().ravel() + 1)[1:]
        return [{**_label(i, self.names), "pixels": int(counts[i])} for i in np.flatnonzero(counts)]

    def draw(self, picture: Image.Image) -> None:
        ids = self.on_picture()
        for row in self.rows():
            _tint(picture, (0, 0), ids == row["class"], row["class"])


@dataclass(frozen=True)
class Boxes:
    found: Detections  # in pixels of the input
    detector: MeanAveragePrecision
    placement: Placement
    names: Sequence[str]

    def rows(self) -> list[Row]:
        return [self._row(index) for index in range(len(self.found.scores))]

    def mask(self, index: int) -> tuple[tuple[int, int], Array]:
        """The corner of a detection's box in the picture, and its mask from there."""
        at = self.placement
        window, inside = detection_mask(self.found, index, at.canvas, at.frame, at.original[::-1])
        return (int(window[1].start), int(window[0].start)), inside

    def mask_numbers(self) -> Array:
        """For each of the picture's pixels, the first row whose mask covers it, from 1; or 0."""
        numbers = np.zeros(self.placement.original[::-1], np.uint16)
        for index in reversed(range(len(self.found.scores))):
            (left, top), inside = self.mask(index)
            numbers[top : top + inside.shape[0], left : left + inside.shape[1]][inside] = index + 1
        return numbers

    def draw(self, picture: Image.Image) -> None:
        pen, width = ImageDraw.Draw(picture), max(2, max(picture.size) // 320)
        for index, row in reversed(list(enumerate(self.rows()))):  # the best ends up on top
            colour, (left, top, right, bottom) = _colour(row["class"]), row["box"]
            if self.detector.masks:
                _tint(picture, *self.mask(index), row["class"])
            outline = row.get(
                "corners", [(left, top), (right, top), (right, bottom), (left, bottom)]
            )
            pen.line([*map(tuple, outline), tuple(outline[0])], colour, width)
            for x, y, *sureness in row.get("keypoints", ()):
                if all(value >= 0.5 for value in sureness):
                    pen.ellipse((x - width, y - width, x + width, y + width), colour, "white")
            _caption(picture, outline[0], row)

    def _row(self, index: int) -> Row:
        found, to_picture = self.found, self.placement.to_picture
        box = found.boxes[index].reshape(2, 2)
        row = {**_label(found.classes[index], self.names), "score": float(found.scores[index])}
        row["box"] = to_picture(box).ravel().tolist()
        if found.extras is not None and self.detector.has_angle:
            cos, sin = np.cos(found.extras[index, 0]), np.sin(found.extras[index, 0])
            offsets = (box[1] - box[0]) / 2 * [(-1, -1), (1, -1), (1, 1), (-1, 1)]
            corners = box.mean(axis=0) + offsets @ np.array([[cos, sin], [-sin, cos]])
            row["corners"] = to_picture(corners).tolist()
        elif found.extras is not None and self.detector.keypoints[0]:
            points = found.extras[index].reshape(self.detector.keypoints)
            row["keypoints"] = np.hstack([to_picture(points[:, :2]), points[:, 2:]]).tolist()
        elif self.detector.masks:
            row["pixels"] = int(self.mask(index)[1].sum())
        return row


@dataclass(frozen=True)
class PlainOutputs:
    """Of a model whose task is not known."""

    arrays: Mapping[str, Array]

    def rows(self) -> list[Row]:
        return [
            {"output": name, "shape": list(array.shape), "first": array.ravel()[:8].tolist()}
            for name, array in self.arrays.items()
        ]

    def draw(self, picture: Image.Image) -> None:
        raise ValueError("this model's outputs have no decoder to draw them. Use --save")


def _label(index: Any, names: Sequence[str]) -> Row:
    return {"class": int(index), "name": names[index] if index < len(names) else str(index)}


def _colour(label: int) -> tuple[int, ...]:
    """Steps of the golden ratio keep neighbouring classes apart."""
    return tuple(int(255 * part) for part in colorsys.hsv_to_rgb(label * 0.618 % 1, 0.9, 0.85))


def _caption(picture: Image.Image, corner: Sequence[float], row: Row) -> None:
    pen, text = ImageDraw.Draw(picture), " ".join([*row["name"].split(), f"{row['score']:.2f}"])
    place, size = (max(corner[0], 0), max(corner[1], 0)), max(12, max(picture.size) // 48)
    pen.rectangle(pen.textbbox(place, text, anchor="lt", font_size=size), _colour(row["class"]))
    pen.text(place, text, "white", anchor="lt", font_size=size)


def _tint(picture: Image.Image, corner: tuple[int, int], inside: Array, label: int) -> None:
    if inside.size:
        picture.paste(_colour(label), corner, Image.fromarray(inside.astype(np.uint8) * 128))
