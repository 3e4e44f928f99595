"""What a YOLO's exporter leaves in the ONNX file: its metadata, and perhaps NMS."""

import ast
from dataclasses import dataclass
from typing import Any, TypeVar

import onnx
from pydantic import PositiveInt, TypeAdapter

from rkmix.inputs.model_inputs import dimensions
from rkmix.inputs.opsets import attributes_of
from rkmix.inputs.yolo_heads import Keypoints

Value = TypeVar("Value")
YOLO_TASKS = {"map": "detect", "mask-map": "segment", "keypoint-map": "pose", "rotated-map": "obb"}
_CARRIED = ("description", "author", "version", "license", "task", "head")
_SELECTING = ("NonMaxSuppression", "NonZero")


@dataclass(frozen=True)
class Metadata:
    task: str | None = None
    names: tuple[str, ...] = ()
    keypoints: Keypoints | None = None


def read_metadata(model: onnx.ModelProto) -> Metadata:
    """Values are Python literals. One that cannot be read is as good as absent."""
    recorded = {each.key: each.value for each in model.metadata_props}
    names = _literal(recorded.get("names"), TypeAdapter(list[str] | dict[int, str])) or []
    if isinstance(names, dict):
        names = [names.get(index, str(index)) for index in range(len(names))]
    if names == [str(index) for index in range(len(names))]:  # a model that was given none
        names = []
    shape = _literal(recorded.get("kpt_shape"), TypeAdapter(tuple[PositiveInt, PositiveInt]))
    return Metadata(recorded.get("task"), tuple(names), shape)


def ultralytics_metadata(
    model: onnx.ModelProto, kind: str | None, decoder: str | None
) -> dict[str, Any] | None:
    """What `YOLO(folder)` needs to run a build of `model`, or None if it could not read it.

    The exporter's `args` stay out: with them it would rescale the boxes, or expect NMS inside.
    """
    recorded, known = {each.key: each.value for each in model.metadata_props}, read_metadata(model)
    stride = _literal(recorded.get("stride"), TypeAdapter(PositiveInt))
    names = _literal(recorded.get("names"), TypeAdapter(dict[int, str]))
    is_whole = model.graph.output[0].name == "output0"
    if not (stride and names and is_whole) or decoder not in (None, "yolov8", "end-to-end"):
        return None
    batch, channels, *size = dimensions(model.graph.input[0])
    is_end_to_end = decoder == "end-to-end" or recorded.get("end2end") == "True"
    metadata: dict[str, Any] = {key: recorded[key] for key in _CARRIED if key in recorded}
    if kind in YOLO_TASKS:
        metadata.setdefault("task", YOLO_TASKS[kind])  # early releases recorded none
    metadata |= {"kpt_shape": list(known.keypoints)} if known.keypoints else {}
    sizes = {"stride": stride, "batch": batch, "channels": channels, "imgsz": size}
    # Names as a literal, since JSON would turn their numbers into text.
    return metadata | sizes | {"end2end": is_end_to_end, "names": repr(names)}


def _literal(text: str | None, form: TypeAdapter[Value]) -> Value | None:
    try:
        return form.validate_python(ast.literal_eval(text or ""))
    except (SyntaxError, ValueError, TypeError):
        return None


def outputs_before_nms(graph: onnx.GraphProto) -> list[str]:
    """The outputs to use instead of those of an export with `nms=True`; empty for other models.

    Such an export joins boxes and scores as usual, turns them into rows, and selects among those.
    """
    if not any(node.op_type in _SELECTING for node in graph.node):
        return []
    joined = {node.output[0] for node in graph.node if node.op_type == "Concat"}
    turned = [
        node.input[0]
        for node in graph.node
        if node.op_type == "Transpose"
        and node.input[0] in joined
        and list(attributes_of(node).get("perm", ())) == [0, 2, 1]
    ]
    for head in turned:
        after = {head}
        for node in graph.node:
            if not after.isdisjoint(node.input):
                after.update(node.output)
        kinds = {node.op_type for node in graph.node if not after.isdisjoint(node.input)}
        if "Conv" not in kinds and not kinds.isdisjoint(_SELECTING):
            return [head, *(each.name for each in graph.output if each.name not in after)]
    return []
