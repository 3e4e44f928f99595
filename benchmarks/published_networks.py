"""Layer tables of networks for which only a whole run's time is published.

Each is rebuilt with the toolkit; random weights leave its layers as they are. The times are
Rockchip's, from the README of github.com/airockchip/rknn_model_zoo: one core at the top clock.
"""

import io
import tempfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from benchmarks.architectures import retinaface, ultralytics, yolov5, yolov6, yolov7_tiny, yolox
from rkmix.core.files import Blob
from rkmix.inputs.workload import InputSpec, Sample
from rkmix.toolkit.builders import Builders, LocalBuilders
from rkmix.toolkit.steps import BuildPlain, Quantization
from rkmix_agent.layer_table import LayerTable, parse_layer_table

TARGETS = ("rk3588", "rk3576", "rk3566")


@dataclass(frozen=True)
class Published:
    family: str
    frames_per_second: tuple[float, ...]  # on each of `TARGETS`
    graph: Callable[[], onnx.ModelProto] | None = None  # else it comes from the user's file
    size: tuple[int, int] = (640, 640)
    quantized: bool = True

    def run_ms(self, target: str) -> float:
        return 1000 / self.frames_per_second[TARGETS.index(target)]


def from_timm(name: str) -> onnx.ModelProto:
    import timm
    import torch

    network = timm.create_model(name).eval()
    for parameter in network.parameters():  # zeros and ones would let the toolkit drop layers
        parameter.data.normal_(0, 0.05)
    content = io.BytesIO()
    torch.onnx.export(network, torch.zeros(1, 3, 224, 224), content, opset_version=12)
    return onnx.load_from_string(content.getvalue())


_V8, _V11, _TIMM = partial(ultralytics, 8), "yolov10 and 11", (224, 224)
PUBLISHED = {
    "yolov5n": Published("yolov5", (82.5, 112.7, 39.7), partial(yolov5, 16, 1)),
    "yolov5s": Published("yolov5", (48.4, 57.5, 19.3), partial(yolov5, 32, 1)),
    "yolov5s_relu": Published("yolov5", (66.1, 65.0, 25.5), partial(yolov5, 32, 1, "Relu")),
    "yolov6n": Published("yolov6", (106.4, 109.1, 48.8), partial(yolov6, 16)),
    "yolov6s": Published("yolov6", (36.4, 35.0, 15.2), partial(yolov6, 32)),
    "yolov7-tiny": Published("yolov7", (72.7, 74.8, 27.9), yolov7_tiny),
    "yolov8n": Published("yolov8", (73.5, 90.2, 34.0), partial(_V8, 16)),
    "yolov8s": Published("yolov8", (38.0, 40.8, 15.1), partial(_V8, 32)),
    "yolov8n-seg": Published("yolov8", (60.8, 71.1, 27.8), partial(_V8, 16, masks=True)),
    "yolov10n": Published(_V11, (61.2, 80.2, 20.7), partial(ultralytics, 10, 16)),
    "yolo11n": Published(_V11, (60.0, 77.9, 20.6), partial(ultralytics, 11, 16)),
    "yolox_s": Published("yolox", (37.1, 41.5, 15.2), partial(yolox, 32)),
    "mobilenetv2": Published(
        "mobilenet", (450.7, 467.0, 180.7), partial(from_timm, "mobilenetv2_100"), _TIMM
    ),
    "resnet50-v2": Published(
        "resnet", (110.1, 99.0, 37.9), partial(from_timm, "resnetv2_50"), _TIMM
    ),
    "retinaface_mobile": Published(
        "retinaface", (227.2, 470.5, 156.4), partial(retinaface, True), (320, 320)
    ),
    "retinaface_resnet50": Published(
        "retinaface", (49.2, 56.6, 18.7), partial(retinaface, False), (320, 320)
    ),
    "ppocrv4_det": Published("ppocr", (50.7, 64.3, 22.1), size=(480, 480)),
    "ppocrv4_rec": Published("ppocr", (73.9, 96.8, 19.5), size=(48, 320), quantized=False),
}
# These took no part in any fit, nor in choosing the formula.
UNFITTED = {
    "yolov5m": Published("yolov5", (20.9, 23.7, 8.6), partial(yolov5, 48, 2)),
    "yolov8m": Published("yolov8", (16.2, 16.7, 6.5), partial(_V8, 48, 2, widest=576)),
    "yolov10s": Published(_V11, (33.8, 39.9, 10.3), partial(ultralytics, 10, 32)),
}


def build(network: Published, model: onnx.ModelProto, target: str, builders: Builders) -> str:
    """The compiler's log."""
    source, shape = model.graph.input[0], (1, 3, *network.size)
    for dimension, size in zip(source.type.tensor_type.shape.dim, shape, strict=True):
        dimension.dim_value = size
    image = io.BytesIO()
    np.savez(image, np.random.default_rng(0).integers(0, 256, (1, *shape[2:], 3), dtype=np.uint8))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        job = BuildPlain(
            Blob.store(model.SerializeToString(), folder),
            (InputSpec(source.name, shape, "float32", True, (128,) * 3, (64,) * 3),),
            (Sample("noise", Blob.store(image.getvalue(), folder)),) if network.quantized else (),
            Quantization(target),
        )
        return builders.submit(job, folder).result().log.path.read_text(encoding="utf-8")


def rebuild(
    names: Iterable[str], target: str, files: Mapping[str, str], root: Path
) -> dict[str, LayerTable]:
    """`files` has the ONNX files of networks without a graph here. Logs under `root` are reused."""
    tables = {}
    root.mkdir(parents=True, exist_ok=True)
    with closing(LocalBuilders()) as builders:
        for name in names:
            network, log = (PUBLISHED | UNFITTED)[name], root / f"{target}-{name}.txt"
            if not log.exists():
                model = network.graph() if network.graph else onnx.load(files[name])
                log.write_text(build(network, model, target, builders), encoding="utf-8")
            tables[name] = parse_layer_table(log.read_text(encoding="utf-8"))
    return tables
