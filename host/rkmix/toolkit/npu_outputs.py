"""What a variant's `.rknn` gives. To the tensors of a cut, the model zoo's layouts add layers."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from rkmix.core.variant import Variant
from rkmix.graph.editor import Shape
from rkmix.graph.fused_model import FusedModel, Range
from rkmix.graph.fusion import CONVOLUTIONS


@dataclass(frozen=True)
class EndTensor:
    """A tensor of the fused graph or, with an `op`, one that an added layer makes of `inputs`."""

    name: str
    shape: Shape
    op: str = ""  # Sigmoid, Reshape, Concat, or a Conv that sums the channels
    inputs: tuple["EndTensor", ...] = ()
    axis: int = 1  # of a Concat

    def added(self) -> Iterator["EndTensor"]:
        """In running order. A sum's input is an output too, so its layers are not repeated."""
        for each in self.inputs if self.op != "Conv" else ():
            yield from each.added()
        if self.op:
            yield self

    def span(self, range_of: Callable[[str], Range | None]) -> Range | None:
        if self.op in ("Sigmoid", "Conv"):  # that clips a sum at 1, as the model zoo does
            return 0.0, 1.0
        if not self.op:
            return range_of(self.name)
        ends = [end for each in self.inputs for end in each.span(range_of) or ()]
        return min(ends), max(ends)


def npu_outputs(fused: FusedModel, variant: Variant) -> dict[str, EndTensor]:
    """By the names that they have in the `.rknn`."""
    graph = fused.graph
    ends = [EndTensor(name, graph.shapes[name]) for name in variant.split or graph.outputs]
    if not variant.split:
        return dict(zip(fused.output_names, ends, strict=True))
    stem = "split"
    while any(name.startswith(stem) for name in (*graph.shapes, *graph.constants)):
        stem += "_"
    if variant.heads == "yolov8-obb":
        ends = _oriented_heads(fused, ends, stem)
    elif variant.heads:
        ends = _heads(fused, ends, stem, has_anchors=variant.heads == "yolov5")
    return {f"{stem}{index}": end for index, end in enumerate(ends)}


def _heads(
    fused: FusedModel, maps: Sequence[EndTensor], stem: str, has_anchors: bool
) -> list[EndTensor]:
    """With anchors, a scale's first map holds its scores. Without, the second does, and their sum
    follows, by which a decoder skips most places."""
    ends: list[EndTensor] = []
    for end in maps:
        are_scores = sum(each.shape[2:] == end.shape[2:] for each in ends) == 1 - has_anchors
        ends.append(_activated(fused, end, f"{stem}{len(ends)}_int8") if are_scores else end)
        if are_scores and not has_anchors:
            shape = (1, 1, *end.shape[2:])
            ends.append(EndTensor(f"{stem}{len(ends)}_int8", shape, "Conv", (ends[-1],)))
    return ends


def _oriented_heads(fused: FusedModel, maps: Sequence[EndTensor], stem: str) -> list[EndTensor]:
    """Each scale's boxes and scores as one map, and then the angles of all scales in a row."""
    ends, rows = [], []
    for index, start in enumerate(range(0, len(maps), 3)):
        boxes, scores, angles = maps[start : start + 3]
        name, shape = f"{stem}{index}", (1, boxes.shape[1] + scores.shape[1], *boxes.shape[2:])
        ends.append(EndTensor(f"{name}_int8", shape, "Concat", (boxes, scores)))
        angles = _activated(fused, angles, f"{name}_angles")
        rows.append(EndTensor(f"{name}_row", (1, 1, math.prod(angles.shape)), "Reshape", (angles,)))
    shape = (1, 1, sum(row.shape[2] for row in rows))
    return [*ends, EndTensor(f"{stem}{len(ends)}_int8", shape, "Concat", tuple(rows), axis=2)]


def _activated(fused: FusedModel, end: EndTensor, name: str) -> EndTensor:
    """Unless the `head` rewrite has moved it, a YOLO's sigmoid comes after its last maps."""
    producer = fused.graph.producer(end.name)
    holds_logits = producer is not None and producer.op_type in CONVOLUTIONS
    return EndTensor(name, end.shape, "Sigmoid", (end,)) if holds_logits else end
