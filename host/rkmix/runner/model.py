"""An export, loaded on the NPU as it was when it was measured."""

from __future__ import annotations

import json
import runpy
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from PIL import Image

from rkmix.runner.pictures import Placement, fit_picture
from rkmix.runner.results import Boxes, ClassMap, Decoded, PlainOutputs, TopClasses
from rkmix_agent.arrays import Array
from rkmix_agent.batch import FixedBatch
from rkmix_agent.deploy_mode import DeployMode
from rkmix_agent.machine import Machine
from rkmix_agent.metrics import create_metric
from rkmix_agent.metrics.boxes import Detections
from rkmix_agent.metrics.detection import MeanAveragePrecision
from rkmix_agent.metrics.interface import MetricSpec
from rkmix_agent.metrics.segmentation import MeanIoU
from rkmix_agent.metrics.yolo import HEAD_LAYOUTS, YOLOV5_ANCHORS
from rkmix_agent.runtimes.diagnosis import diagnose
from rkmix_agent.runtimes.interface import ModelError
from rkmix_agent.runtimes.lite2 import Lite2Model
from rkmix_agent.runtimes.rknn_file import read_rknn_file


class Model:
    def __init__(self, folder: Path | str) -> None:
        self.folder = Path(folder)
        # Attributes in place of keys, so that the manifest reads as it does in the README.
        text = (self.folder / "manifest.json").read_text("utf-8")
        self.manifest = json.loads(text, object_hook=lambda fields: SimpleNamespace(**fields))
        self.usage = usage = self.manifest.usage
        self.fed = [each for each in usage.inputs if each.value is None]
        self.batch = FixedBatch(**vars(usage.batch))
        self._split = self.manifest.split
        mode = DeployMode(**vars(self.manifest.deploy))
        self._npu = _load(self.folder / "model.rknn", mode, self.manifest.target)

    def __call__(self, *sources: Any, min_score: float | None = None) -> Decoded:
        """Takes a picture, an array or a file of either for each input."""
        inputs, placement = self.prepare(sources)
        return self.decode(self.infer(inputs), placement, min_score)

    def close(self) -> None:
        self._npu.close()

    def prepare(self, sources: Sequence[Any]) -> tuple[list[Array], Placement | None]:
        """One sample's inputs, and where its first picture was placed."""
        if len(sources) != len(self.fed):
            names = ", ".join(each.name for each in self.fed)
            raise ValueError(f"give one picture or array for each input: {names}")
        given, arrays, placement = iter(sources), [], None
        for spec in self.usage.inputs:
            if spec.value is None:
                array, placed = _read(next(given), spec)
                placement = placement or placed
            else:
                array = np.resize(np.array(spec.value, spec.dtype), spec.shape)
            arrays.append(array)
        return arrays, placement

    def infer(self, inputs: Sequence[Array]) -> list[Array]:
        """The float32 outputs of model.rknn. The sample fills every row of a fixed batch."""
        return self._npu.infer_as_timed(self.batch.join([inputs]))

    def finish(self, outputs: Sequence[Array]) -> dict[str, Array]:
        """The source model's outputs for one sample, by name."""
        if self._split:
            fed = (each.name for each in self._tail.get_inputs())
            outputs = self._tail.run(None, dict(zip(fed, outputs)))
        return dict(zip((each.name for each in self.usage.outputs), self.batch.answer(outputs)))

    def decode(
        self,
        outputs: Sequence[Array],
        placement: Placement | None = None,
        min_score: float | None = None,
    ) -> Decoded:
        task, names = self.usage.task, self.usage.class_names
        if self._split and self._split.heads and task == "detection" and not self.usage.own_decoder:
            # The tail would work out every box, and the heads' decoder only those that pass.
            detector = for_heads(self._detector, self._split.heads, self.usage.outputs)
            return self._detect(detector, [each[:1] for each in outputs], placement, min_score)
        named = self.finish(outputs)
        outputs = list(named.values())
        options = vars(self.usage.decoding)
        if task == "detection":
            return self._detect(self._detector, outputs, placement, min_score)
        if task == "classification":
            return TopClasses(outputs[options["output"]].ravel(), names)
        if task == "segmentation":
            ids = MeanIoU(**options).truth_from(outputs)["mask"].astype(np.int32)
            return ClassMap(ids, placement, names)
        return PlainOutputs(named)

    def _detect(
        self,
        detector: MeanAveragePrecision,
        outputs: Sequence[Array],
        placement: Placement | None,
        min_score: float | None,
    ) -> Boxes:
        threshold = detector.truth_score if min_score is None else min_score
        size = detector.size[0], detector.size[1]
        placement = placement or Placement(size, size, (0, 0), size)
        found = replace(detector, min_score=threshold).detect(outputs, placement.frame)
        return Boxes(found, detector, placement, self.usage.class_names)

    @cached_property
    def _detector(self) -> MeanAveragePrecision:
        options, own = vars(self.usage.decoding), self.usage.own_decoder
        if own is None:
            metric = create_metric(MetricSpec(self.usage.metric, options))
            assert isinstance(metric, MeanAveragePrecision)
            return metric
        function = runpy.run_path(str(self.folder / "runner/decoder.py"))[own.function]

        class Own(MeanAveragePrecision):
            def decode(self, outputs: Sequence[Array]) -> Detections:
                return Detections.of(*function(outputs, *self.size))

        return Own(**options)

    @cached_property
    def _tail(self) -> Any:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # as it was timed
        return onnxruntime.InferenceSession((self.folder / "tail.onnx").read_bytes(), options)


def for_heads(
    detector: MeanAveragePrecision, layout: str, source_outputs: Sequence[Any]
) -> MeanAveragePrecision:
    """Finds in a split's heads what `detector` finds in the source model's outputs."""
    if detector.decoder != "end-to-end":
        return replace(detector, decoder=HEAD_LAYOUTS[layout][0], anchors=YOLOV5_ANCHORS)
    rows = next(each.shape[1] for each in source_outputs if len(each.shape) == 3)
    return replace(detector, max_detections=min(rows, detector.max_detections))


def core_mask(mode: DeployMode, target: str) -> int:
    """A chip with one core refuses any mask, even that core's own."""
    if mode.core_mask == "auto" or target.startswith("rk356"):
        return 0
    return sum(1 << int(core) for core in mode.core_mask.split("_"))


def _load(path: Path, mode: DeployMode, target: str) -> Lite2Model:
    file, machine = read_rknn_file(path), Machine()
    file.check_soc(machine.soc() or target)
    try:
        return Lite2Model(path, file, mode, core_mask(mode, target))
    except ModelError as error:
        raise ModelError(" ".join([f"{error}.", *diagnose(machine)[1]])) from error


def _read(source: Any, spec: Any) -> tuple[Array, Placement | None]:
    if isinstance(source, (str, Path)):
        if Path(source).suffix.lower() == ".npy":
            return _fit_array(np.load(source), spec), None
        with Image.open(source) as image:
            return _read(image, spec)
    if not isinstance(source, Image.Image):
        return _fit_array(np.asarray(source), spec), None
    if spec.picture is None or source.mode == "F":
        raise ValueError(f"input '{spec.name}' takes a .npy array of {spec.dtype} {spec.shape}")
    _, height, width, channels = spec.shape
    return fit_picture(source, (width, height), channels, spec.picture)


def _fit_array(array: Array, spec: Any) -> Array:
    given, wanted = list(array.shape), tuple(spec.shape)
    if array.ndim == len(wanted) - 1:
        array = array[np.newaxis]
    if array.ndim == 4 and array.shape != wanted:
        array = array.transpose(0, 2, 3, 1)
    if array.shape != wanted:
        raise ValueError(f"input '{spec.name}' takes the shape {spec.shape}, not {given}")
    fitted = np.ascontiguousarray(array, spec.dtype)
    if fitted.dtype.kind != "f" and (fitted != array).any():
        raise ValueError(f"input '{spec.name}' takes {spec.dtype}, which cannot hold these values")
    return fitted
