"""The files that make an export run: its README, a Python and a C program, and one sample."""

from __future__ import annotations

import ast
import io
import math
import re
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import jinja2
import numpy as np
import yaml
from pydantic_core import to_json

import rkmix
import rkmix_agent
from rkmix.inputs.usage import InputUsage, Usage
from rkmix.runner.check import Part
from rkmix.store.c_header import NpuOutputs, c_header, sample_shapes
from rkmix.store.samples import Example
from rkmix_agent.arrays import Array

if TYPE_CHECKING:
    from rkmix.store.export import Manifest

# Those that a user may well have too, so they are looked for before any long work.
PROGRAM_FILES = ("README.md", "requirements.txt", "run.py")

_TEMPLATES = Path(__file__).with_name("templates")
_SCRIPT = "rkmix.runner.run"
_OWN_IMPORT = re.compile(r"^( *from )(rkmix[\w.]*)( import )", re.MULTILINE)
# A board repeats its own outputs. The simulator rounds otherwise, and the layers magnify that.
_TOLERANCES = {"board": 0.02, "simulator": 0.5}


def program_files(manifest: Manifest, example: Example | None) -> dict[str, bytes]:
    """By their names in the export."""
    usage = manifest.usage
    if usage is None:
        return {}
    outputs = _npu_outputs(manifest, usage)
    tolerance = _TOLERANCES[manifest.accuracy_source]
    parts = list(_parts(usage, outputs, tolerance)) if example else []
    texts = {
        "README.md": _readme(manifest, usage, outputs),
        "requirements.txt": _requirements(manifest),
        "c/model.h": c_header(usage, outputs, manifest.deploy, manifest.target, parts),
        **{f"c/{path.name}": path.read_text() for path in sorted((_TEMPLATES / "c").iterdir())},
        **_python_files(),
    }
    if not outputs.need_tail:
        del texts["c/tail.c"]  # and so the Makefile asks for no onnxruntime
    if usage.own_decoder:
        texts["runner/decoder.py"] = _with_renamed_imports(usage.own_decoder.source)
    if usage.ultralytics and not manifest.split:
        metadata = {**usage.ultralytics, "names": ast.literal_eval(usage.ultralytics["names"])}
        texts["metadata.yaml"] = yaml.safe_dump(metadata, sort_keys=False)
    files = {name: text.encode() for name, text in texts.items()}
    if example:
        pairs = zip(example.inputs, usage.inputs, strict=True)
        fed = [array for array, each in pairs if each.value is None]
        files |= {f"sample/input{i}.npy": _npy(array) for i, array in enumerate(fed)}
        files |= {f"sample/output{i}.npy": _npy(array) for i, array in enumerate(example.outputs)}
        files["sample/check.json"] = to_json([asdict(part) for part in parts], indent=1)
    return files


def _npu_outputs(manifest: Manifest, usage: Usage) -> NpuOutputs:
    """A tail takes a fixed batch whole."""
    names, split = [each.name for each in manifest.outputs], manifest.split
    if not split:
        return NpuOutputs(names, sample_shapes(usage))
    heads = split.heads if usage.task == "detection" and not usage.own_decoder else ""
    return NpuOutputs(names, [each.shape for each in manifest.outputs], heads, not heads)


def _parts(usage: Usage, outputs: NpuOutputs, tolerance: float) -> Iterator[Part]:
    is_decoded = usage.task == "detection" and not (usage.own_decoder or outputs.need_tail)
    decoder = usage.decoding["decoder"] if is_decoded else None
    for index, shape in enumerate(outputs.shapes):
        size = math.prod(shape)
        if decoder is None:
            yield Part(index, size, 0, size, 1e-6, tolerance)
        elif len(shape) != 3 or outputs.heads:
            yield Part(index, size, 0, size, 1, tolerance)
        elif decoder == "end-to-end":  # rows of like scores change places, so only those compare
            yield Part(index, shape[2], 4, 5, 1, tolerance)
        else:
            period, step = (shape[2], 1) if decoder == "yolov5" else (size, shape[2])
            fields, points = period // step, math.prod(usage.decoding.get("keypoints", (0,)))
            for start, stop in ((0, 4), (4, fields - points), (fields - points, fields)):
                if start < stop:
                    yield Part(index, period, start * step, stop * step, 1, tolerance)


def _python_files() -> dict[str, str]:
    """The script and all that it imports of rkmix: the very code that scored the model."""
    roots = {each.__name__: Path(each.__path__[0]) for each in (rkmix, rkmix_agent)}
    files, waiting = {}, {_SCRIPT, "rkmix.runner"}
    seen = set(waiting)
    while waiting:
        module = waiting.pop()
        package, *inner = module.split(".")
        path, name = roots[package].joinpath(*inner), _renamed(module).replace(".", "/")
        suffix = "/__init__.py" if path.is_dir() else ".py"
        text = Path(f"{path}{suffix}").read_text("utf-8")
        files["run.py" if module == _SCRIPT else name + suffix] = _with_renamed_imports(text)
        needed = {module.rpartition(".")[0]} - {"", "rkmix"}
        for source, names in re.findall(r"^ *from (rkmix[\w.]*) import (.*)", text, re.MULTILINE):
            folder = roots[source.partition(".")[0]].joinpath(*source.split(".")[1:])
            inside = (each for each in names.split(", ") if (folder / f"{each}.py").is_file())
            needed |= {source, *(f"{source}.{each}" for each in inside)}
        waiting |= needed - seen
        seen |= needed
    return dict(sorted(files.items()))


def _renamed(module: str) -> str:
    """The copy has names of its own, so that it never hides an installed rkmix or agent."""
    return module.replace("rkmix.runner", "runner").replace("rkmix_agent", "runner.agent")


def _with_renamed_imports(text: str) -> str:
    return _OWN_IMPORT.sub(lambda line: line[1] + _renamed(line[2]) + line[3], text)


def _requirements(manifest: Manifest) -> str:
    lines = [f"rknn-toolkit-lite2=={manifest.versions['toolkit']}", "numpy<2", "pillow>=10.1"]
    return "".join(f"{line}\n" for line in [*lines, *(["onnxruntime"] if manifest.split else [])])


def _npy(array: Array) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array.copy(order="C"))
    return buffer.getvalue()


def _readme(manifest: Manifest, usage: Usage, outputs: NpuOutputs) -> str:
    environment = jinja2.Environment(trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters.update(text=_as_markdown, preparation=_preparation)
    fed = [each for each in usage.inputs if each.value is None]
    files = ["picture.jpg" if x.picture else f"sample/input{i}.npy" for i, x in enumerate(fed)]
    return environment.from_string((_TEMPLATES / "README.md.jinja").read_text()).render(
        manifest=manifest,
        usage=usage,
        toolkit=manifest.versions["toolkit"],
        files=" ".join(files),
        arguments=", ".join(f'"{name}"' for name in files),
        draws=usage.task != "other" and any(each.picture for each in fed),
        outputs=outputs,
        ultralytics=usage.ultralytics and not manifest.split,
    )


def _as_markdown(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|&#]|\b_|_\b)", r"\\\1", " ".join(text.split()))


def _preparation(each: InputUsage) -> str:
    if each.value is not None:
        return "A constant, which is its `value` in the manifest."
    sentences = []
    if picture := each.picture:
        fitting = {
            "stretch": "stretched to this size",
            "letterbox": f"shrunk to fit, centred, and padded with {picture.pad_value}",
            "center-crop": f"scaled to cover this size / {picture.crop_fraction:g}, and cropped "
            "at the centre",
        }[picture.resize]
        color = "Grey" if picture.color == "grey" else picture.color.upper()
        sentences.append(f"{color} pixels from 0 to 255, {fitting}.")
        sentences.append(f"Resizing is {picture.interpolation}.")
    if each.built_in_mean:
        mean, std = (
            ", ".join(f"{x:g}" for x in v) for v in (each.built_in_mean, each.built_in_std)
        )
        sentences.append(f"The mean ({mean}) and std ({std}) are built in: do not apply them.")
    return " ".join(sentences) or "As the source model takes it."
