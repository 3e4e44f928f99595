"""What a program passes to a built model, and how it reads what comes back."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import decode_source
from pathlib import PurePosixPath
from typing import Any, Literal

import numpy as np
import onnx

from rkmix.inputs.config import DETECTION_KINDS, InputSettings, Resize
from rkmix.inputs.labels import read_class_names
from rkmix.inputs.metric_setup import is_class_scores
from rkmix.inputs.model_inputs import dimensions
from rkmix.inputs.workload import HostMetric, InputSpec, Workload
from rkmix.inputs.yolo_export import YOLO_TASKS, read_metadata, ultralytics_metadata
from rkmix_agent.arrays import Array
from rkmix_agent.batch import FixedBatch
from rkmix_agent.metrics.interface import MetricSpec

Task = Literal["classification", "segmentation", "detection", "other"]
_TASKS: dict[str, Task] = {
    "top1": "classification",
    "topk": "classification",
    "miou": "segmentation",
    **dict.fromkeys(DETECTION_KINDS, "detection"),
}


@dataclass(frozen=True)
class PictureUsage:
    color: str  # rgb, bgr or grey
    resize: Resize
    crop_fraction: float
    pad_value: int
    interpolation: str = "bilinear, antialiased (Pillow's BILINEAR)"


@dataclass(frozen=True)
class InputUsage:
    name: str
    dtype: str
    shape: tuple[int, ...]  # of one sample, in `layout`
    layout: str | None  # NHWC when 4-D
    picture: PictureUsage | None
    built_in_mean: tuple[float, ...]
    built_in_std: tuple[float, ...]
    value: tuple[int | float, ...] | None  # a constant, repeated to fill the shape


@dataclass(frozen=True)
class OutputUsage:
    name: str
    shape: tuple[int, ...]  # -1 where it depends on the data
    dtype: str = "float32"


@dataclass(frozen=True)
class OwnDecoder:
    function: str
    source: str  # its file, as it was when it was scored


@dataclass(frozen=True)
class Usage:
    task: Task
    inputs: tuple[InputUsage, ...]
    outputs: tuple[OutputUsage, ...]  # the source model's
    batch: FixedBatch
    class_names: tuple[str, ...]
    metric: str | None  # the built-in one that decodes the outputs
    decoding: Mapping[str, Any]  # its options
    own_decoder: OwnDecoder | None = None
    ultralytics: Mapping[str, Any] | None = None  # the metadata that `YOLO(folder)` reads


def describe_usage(workload: Workload) -> Usage:
    workload = workload.ending.whole if workload.ending else workload
    model, settings = onnx.load(workload.model.path, format="protobuf"), workload.config.metric
    spec = workload.metric.decoding if isinstance(workload.metric, HostMetric) else workload.metric
    if settings is None:
        spec = _evident_metric(workload, model)
    options = dict(spec.options) if spec else {}
    kind = settings.kind if settings else spec.kind if spec else None
    kind = "mask-map" if options.get("masks") else kind
    task = _TASKS.get(kind or "", "other")
    names = options.pop("class_names", ()) or _given_names(workload) or read_metadata(model).names
    outputs = tuple(
        OutputUsage(each.name, tuple(x if isinstance(x, int) else -1 for x in dimensions(each)))
        for each in model.graph.output
    )
    if task == "classification" and settings and not settings.labels and not names:
        folders = sorted({PurePosixPath(each.name).parent.name for each in workload.validation})
        names = folders if len(folders) == max(outputs[options["output"]].shape) else ()
    pairs = zip(workload.inputs, workload.validation[0].arrays(), strict=True)
    inputs = tuple(_input(workload, each, array) for each, array in pairs)
    code = settings.code if settings and task == "detection" else None
    takes_rgb = len(inputs) == 1 and inputs[0].picture and inputs[0].picture.color != "bgr"
    return Usage(
        task=task,
        inputs=inputs,
        outputs=outputs,
        batch=workload.batch,
        class_names=tuple(names),
        metric=spec.kind if spec else None,
        decoding=options,
        own_decoder=OwnDecoder(code.name, decode_source(code.file.read_bytes())) if code else None,
        ultralytics=ultralytics_metadata(model, kind, options.get("decoder"))
        if takes_rgb
        else None,
    )


def _evident_metric(workload: Workload, model: onnx.ModelProto) -> MetricSpec | None:
    """For a config with none: a classifier's, if agreement found that the only output holds class
    scores; or a YOLO's, if Ultralytics recorded the very task that agreement found."""
    parts = workload.agreement.options["parts"] if workload.agreement else []
    if len(parts) != 1:
        return None
    options = dict(parts[0])
    kind, [first, *others] = options.pop("kind"), model.graph.output
    if kind == "classes" and options["holds"] != "ids" and not others:
        sizes = [size for size in dimensions(first) if isinstance(size, int)]
        shape = workload.batch.answer([np.empty(sizes, bool)])[0].shape
        return MetricSpec("top1", {"k": 1, "output": 0}) if is_class_scores(shape) else None
    is_as_exported = first.name == "output0"  # before an NMS, the boxes may be corners
    task = YOLO_TASKS.get("mask-map" if options.get("masks") else kind)
    if task and task == read_metadata(model).task and is_as_exported:
        return MetricSpec(kind, options)
    return None


def _given_names(workload: Workload) -> list[str]:
    settings = workload.config.metric
    return read_class_names(settings.classes) if settings and settings.classes else []


def _input(workload: Workload, spec: InputSpec, array: Array) -> InputUsage:
    given = (each for each in workload.config.model.inputs if each.name in (None, spec.name))
    settings, picture, value = next(given, InputSettings()), None, None
    if spec.is_image:
        color = settings.color if array.shape[3] > 1 else "grey"
        picture = PictureUsage(color, settings.resize, settings.crop_fraction, settings.pad_value)
    if settings.value is not None:
        flat = array.ravel().astype(float if array.dtype.kind == "f" else int)
        value = tuple((flat[:1] if (flat == flat[0]).all() else flat).tolist())
    layout = "NHWC" if array.ndim == 4 else None
    return InputUsage(
        spec.name, array.dtype.name, array.shape, layout, picture, spec.mean, spec.std, value
    )
