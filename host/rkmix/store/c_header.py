"""`model.h`, which tells an export's C program about its model."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass

import numpy as np

from rkmix.inputs.usage import InputUsage, Usage
from rkmix.runner.check import Part
from rkmix.runner.model import core_mask, for_heads
from rkmix_agent.deploy_mode import DeployMode
from rkmix_agent.metrics import create_metric
from rkmix_agent.metrics.detection import MeanAveragePrecision
from rkmix_agent.metrics.interface import MetricSpec
from rkmix_agent.metrics.segmentation import MeanIoU
from rkmix_agent.metrics.yolo import BOX_CHANNELS, are_joined_heads
from rkmix_agent.runtimes.native import DTYPES

Shape = tuple[int, ...]
Constants = dict[str, int | float | str]

# Every name is defined for every model, so that the compiler checks all of the program.
_UNUSED: Constants = dict.fromkeys(
    (
        *("SCORED_OUTPUT", "CLASSES_LAST", "HOLDS_IDS", "MAP_THRESHOLD", "MAP_WIDTH", "MAP_HEIGHT"),
        *("FIELDS_LAST", "HOLDS_CORNERS", "FIRST_EXTRA", "HAS_ANGLE", "KEYPOINTS"),
        *("KEYPOINT_VALUES", "MIN_SCORE", "NMS_IOU", "CLIP_BOXES", "IS_END_TO_END", "HAS_MASKS"),
        "PROTOTYPES",
    ),
    0,
) | dict.fromkeys(("CLASS_COUNT", "MAX_DETECTIONS", "MAX_PER_CLASS"), 1)


@dataclass(frozen=True)
class NpuOutputs:
    """What `model.rknn` gives. The programs read it as a split's `heads`, pass it to the tail, or
    else take it for the source model's outputs."""

    names: Sequence[str]
    shapes: Sequence[Shape]
    heads: str = ""
    need_tail: bool = False


def sample_shapes(usage: Usage) -> list[Shape]:
    """Of the source model's outputs, for one sample of a fixed batch."""
    return [
        tuple(size // usage.batch.size if i == axis else size for i, size in enumerate(each.shape))
        for each, axis in zip(usage.outputs, _batch_axes(usage), strict=True)
    ]


def _batch_axes(usage: Usage) -> Sequence[int]:
    return usage.batch.output_axes or (0,) * len(usage.outputs)


def c_header(
    usage: Usage, outputs: NpuOutputs, mode: DeployMode, target: str, parts: Sequence[Part]
) -> str:
    canvases = [each.shape for each in usage.inputs if each.picture]
    _, height, width, _ = next(iter(canvases), (1, 1, 1, 1))
    decoding, heads = _decoding(usage, outputs)
    is_split = bool(outputs.heads or outputs.need_tail)
    axes = (0,) * len(outputs.names) if is_split else _batch_axes(usage)
    sources = zip(usage.outputs, _batch_axes(usage), strict=True)
    tail_outputs = [(_json(each.name), axis) for each, axis in sources if outputs.need_tail]
    constants: Constants = {
        "ZERO_COPY": int(mode.input == "zero-copy"),
        "RAW_OUTPUTS": int(mode.outputs == "raw"),
        "CORE_MASK": core_mask(mode, target),
        "BATCH": usage.batch.size,
        "NPU_OUTPUT_BATCH": 1 if is_split else usage.batch.size,
        "TAIL_OUTPUT_COUNT": len(tail_outputs),
        "WIDTH": width,
        "HEIGHT": height,
        "CLASS_NAME_COUNT": len(usage.class_names),
        "HEAD_COUNT": len(heads),
        "PART_COUNT": len(parts),
        **_UNUSED,
        **decoding,
    }
    described = zip(outputs.names, outputs.shapes, axes, strict=True)
    arrays: Mapping[str, Sequence[object]] = {
        "Input INPUTS": [_input(each) for each in usage.inputs],
        "Output MODEL_OUTPUTS": [
            (_json(name), len(shape), shape or (1,), math.prod(shape), math.prod(shape[axis:]))
            for name, shape, axis in described
        ],
        "TailOutput TAIL_OUTPUTS": tail_outputs or [(0,)],
        "Head HEADS": heads or [(0,)],
        "Part PARTS": [astuple(part) for part in parts] or [(0,)],
        "char *const CLASS_NAMES": [_json(name) for name in usage.class_names] or ['""'],
    }
    lines = ["/* This model's figures, from ../manifest.json. Names are quoted as JSON. */", ""]
    lines += [f"#define {name} {value}" for name, value in constants.items()]
    for declaration, rows in arrays.items():
        lines += ["", f"static const {declaration}[] = {{", *(f"    {_c(r)}," for r in rows), "};"]
    return "\n".join(lines) + "\n"


def _c(value: object) -> str:
    return f"{{{', '.join(map(_c, value))}}}" if isinstance(value, tuple | list) else str(value)


def _json(text: str) -> str:
    """A C string that holds the text as JSON, which is ASCII. `??` would start a trigraph."""
    return json.dumps(json.dumps(text)).replace("?", r"\?")


def _input(each: InputUsage) -> tuple[object, ...]:
    dtype, picture = np.dtype(each.dtype), each.picture
    tensor = _json(each.name), f'"{dtype.str}"', DTYPES.index(each.dtype), dtype.itemsize
    shape = len(each.shape), each.shape or (1,), math.prod(each.shape)
    if each.value is not None:
        value = f"(const double[]){_c(each.value)}"
        return *tensor, *shape, f".value = {value}", len(each.value)
    if picture is None:
        return *tensor, *shape
    resize, is_bgr = picture.resize.upper().replace("-", "_"), int(picture.color == "bgr")
    return *tensor, *shape, resize, is_bgr, picture.pad_value, picture.crop_fraction


def _decoding(usage: Usage, outputs: NpuOutputs) -> tuple[Constants, list[object]]:
    if usage.own_decoder or usage.metric is None:
        return {"DECODER": "OUTPUTS"}, []
    metric = create_metric(MetricSpec(usage.metric, usage.decoding))
    shapes = outputs.shapes if outputs.heads else sample_shapes(usage)
    if isinstance(metric, MeanIoU):
        return _class_map(metric, shapes[metric.output]), []
    if not isinstance(metric, MeanAveragePrecision):
        return {"DECODER": "CLASSES", "SCORED_OUTPUT": usage.decoding["output"]}, []
    if outputs.heads:
        metric = for_heads(metric, outputs.heads, usage.outputs)
    constants: Constants = {
        "WIDTH": metric.size[0],
        "HEIGHT": metric.size[1],
        "MIN_SCORE": metric.truth_score,
        "IS_END_TO_END": int(metric.decoder == "end-to-end"),
        "NMS_IOU": metric.nms_iou,
        "MAX_DETECTIONS": metric.max_detections,
        "MAX_PER_CLASS": metric.max_per_class or metric.max_detections,
        "CLIP_BOXES": int(metric.clip_boxes),
        "HAS_ANGLE": int(metric.has_angle),
        "KEYPOINTS": metric.keypoints[0],
        "KEYPOINT_VALUES": metric.keypoints[1],
    }
    if metric.masks:  # no head is as fine as the prototypes
        grids = [shape[2:] if len(shape) == 4 else () for shape in shapes]
        constants |= {"HAS_MASKS": 1, "PROTOTYPES": grids.index(max(grids))}
    extra_count = int(metric.has_angle) or math.prod(metric.keypoints)
    if are_joined_heads(shapes, extra_count):
        last = len(shapes) - 1
        constants |= {"DECODER": "JOINED_HEADS", "CLASS_COUNT": shapes[0][1] - BOX_CHANNELS}
        return constants, [(index, index, -1, last) for index in range(last)]
    if any(len(shape) == 3 for shape in shapes):
        return constants | _table(metric, shapes, extra_count), []
    layout, heads = _heads(metric, shapes)
    return constants | layout, heads


def _class_map(metric: MeanIoU, shape: Shape) -> Constants:
    is_last = len(shape) == 4 and metric.class_axis == 3
    height, width = shape[1:3] if is_last else shape[-2:]
    return {
        "DECODER": "CLASS_MAP",
        "SCORED_OUTPUT": metric.output,
        "CLASS_COUNT": metric.classes or shape[metric.class_axis],
        "CLASSES_LAST": int(is_last),
        "HOLDS_IDS": int(bool(metric.classes)),
        "MAP_THRESHOLD": metric.threshold,
        "MAP_WIDTH": width,
        "MAP_HEIGHT": height,
    }


def _table(metric: MeanAveragePrecision, shapes: Sequence[Shape], extra_count: int) -> Constants:
    index = next(i for i, shape in enumerate(shapes) if len(shape) == 3)
    is_end_to_end = metric.decoder == "end-to-end"
    fields_last = is_end_to_end or metric.decoder == "yolov5"
    extra_count = extra_count or sum(shape[1] for shape in shapes if len(shape) == 4)
    first_extra = 6 if is_end_to_end else shapes[index][1 + fields_last] - extra_count
    has_corners = metric.decoder == "yolov8-corners" or (is_end_to_end and not metric.has_angle)
    return {
        "DECODER": "TABLE",
        "SCORED_OUTPUT": index,
        "CLASS_COUNT": first_extra - 4 - fields_last,
        "FIELDS_LAST": int(fields_last),
        "HOLDS_CORNERS": int(has_corners),
        "FIRST_EXTRA": first_extra,
    }


def _heads(metric: MeanAveragePrecision, shapes: Sequence[Shape]) -> tuple[Constants, list[object]]:
    grids = sorted({shape[2:] for shape in shapes}, reverse=True)
    groups = [[i for i, shape in enumerate(shapes) if shape[2:] == grid] for grid in grids]
    if has_masks := len(groups[0]) == 1 < len(groups[-1]):
        groups.pop(0)  # their prototypes
    if metric.decoder != "yolov5":
        heads: list[object] = [(*g[:2], _sums(g, shapes, has_masks), g[-1]) for g in groups]
        return {"DECODER": "FREE_HEADS", "CLASS_COUNT": shapes[groups[0][1]][1]}, heads
    anchors = [np.reshape(each, (-1, 2)).tolist() for each in metric.anchors]
    heads = [(g[0], g[0], -1, g[-1], len(x), x) for g, x in zip(groups, anchors, strict=True)]
    class_count = shapes[groups[0][0]][1] // len(anchors[0]) - 5
    return {"DECODER": "ANCHORED_HEADS", "CLASS_COUNT": class_count}, heads


def _sums(head: Sequence[int], shapes: Sequence[Shape], has_masks: bool) -> int:
    """The output that holds the sum of each cell's scores, or -1."""
    return head[2] if len(head) == 3 + has_masks and shapes[head[2]][1] == 1 else -1
