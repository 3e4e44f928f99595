"""TorchScript, TensorFlow and TFLite models, turned into ONNX by their own converters."""

import importlib.util
import io
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import onnx

from rkmix.errors import InputError
from rkmix.inputs.config import ModelSettings

OPSET = 17
TORCH_SUFFIXES = {".pt", ".pth", ".torchscript"}
TENSORFLOW_SUFFIXES = {".tflite", ".pb"}


def last_line(text: object) -> str:
    return (str(text).strip().splitlines() or [""])[-1][:300].rstrip(".")


def from_torchscript(file: Path, settings: ModelSettings) -> onnx.ModelProto:
    import torch

    try:
        module = torch.jit.load(file, map_location="cpu").eval()  # type: ignore[no-untyped-call]
    except (RuntimeError, ValueError) as error:
        raise InputError(
            f"{file} is not TorchScript; a checkpoint holds weights but no graph. "
            "Export the model with torch.onnx.export or torch.jit.trace."
        ) from error
    if not settings.inputs or not all(each.shape for each in settings.inputs):
        raise InputError(
            f"{file} is TorchScript, which does not record its input shapes. Give each input a "
            "'shape' in [[model.inputs]], or run `rkmix init` with --shape 1,3,224,224."
        )
    names = [each.name or f"input{index or ''}" for index, each in enumerate(settings.inputs)]
    examples = tuple(
        torch.zeros(each.shape or (), dtype=getattr(torch, each.dtype or "float32"))
        for each in settings.inputs
    )
    exported = io.BytesIO()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.onnx.export(module, examples, exported, input_names=names, opset_version=OPSET)
    except (RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"PyTorch cannot convert {file}: {last_line(error)}. Check each input's 'shape' and "
            "'dtype', or export the model to ONNX yourself."
        ) from error
    return onnx.load_from_string(exported.getvalue())


def from_tensorflow(source: Path, settings: ModelSettings) -> onnx.ModelProto:
    """In another process, because TensorFlow is large, noisy and clashes with PyTorch."""
    if not all(importlib.util.find_spec(name) for name in ("tf2onnx", "tensorflow")):
        raise InputError(
            f"{source} is a TensorFlow or TFLite model, which needs an extra. "
            "In rkmix's checkout, run `pip install '.[tensorflow]'`."
        )
    with tempfile.TemporaryDirectory() as folder:
        converted = Path(folder, "model.onnx")
        command = [sys.executable, "-m", "tf2onnx.convert", *_source_arguments(source, settings)]
        done = subprocess.run(
            [*command, f"--opset={OPSET}", f"--output={converted}"],
            capture_output=True,
            cwd=folder,
            env=os.environ | {"PYTHONHASHSEED": "0"},  # or node names differ from run to run
            text=True,
            errors="replace",
        )
        if done.returncode:
            raise InputError(
                f"tf2onnx cannot convert {source}: {last_line(done.stderr)}. "
                "Check the file, or convert it to ONNX yourself."
            )
        return onnx.load(converted)


def _source_arguments(source: Path, settings: ModelSettings) -> list[str]:
    if source.is_dir() or source.name == "saved_model.pb":
        return [f"--saved-model={source if source.is_dir() else source.parent}"]
    if source.suffix.lower() == ".tflite":
        return [f"--tflite={source}"]
    inputs = [each.name for each in settings.inputs if each.name]
    if not inputs or not settings.outputs:
        raise InputError(
            f"{source} is a frozen graph, which does not mark its ends. Name its tensors, such as "
            "'input:0', in [[model.inputs]] and model.outputs, or run `rkmix init` with --input "
            "and --output."
        )
    ends = [f"--inputs={','.join(inputs)}", f"--outputs={','.join(settings.outputs)}"]
    return [f"--graphdef={source}", *ends]
