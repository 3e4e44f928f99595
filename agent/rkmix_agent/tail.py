"""The CPU's part of a split build: an ONNX graph that follows the NPU's.

A tail is data. It may hold only the fields of the `Tail` message, which has no place for a custom
operator's domain, a function or a path to weights.
"""

from __future__ import annotations

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np

from rkmix_agent.arrays import Array
from rkmix_agent.deploy_mode import DeployMode
from rkmix_agent.metrics.yolo import HEAD_LAYOUTS, decode_yolo
from rkmix_agent.runtimes.feeding import make_inputs
from rkmix_agent.runtimes.interface import (
    LoadedModel,
    Memory,
    ModelError,
    Round,
    Runtime,
    RuntimeInfo,
    Tensor,
)

TAIL_ROLE = "tail"
# Keys of a tail's metadata, each with a value in JSON.
HEADS_KEY = "rkmix.heads"  # `size`, and their layout as `decoder`, if it takes a YOLO's heads
SCORED_KEY = "rkmix.scored"  # the tensors that the host scores, if they are not its outputs
TIMED_MIN_SCORE = 0.25  # the usual threshold of an application
MAX_TENSOR_BYTES = 1 << 30  # of all the tails in a worker


def before_tail(mode: DeployMode) -> DeployMode:
    """A tail takes floats."""
    return replace(mode, outputs="float")


class TailRuntime:
    """A runtime whose builds may have a tail."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def describe(self) -> RuntimeInfo:
        return self._runtime.describe()

    def load(self, files: Mapping[str, Path], mode: DeployMode) -> LoadedModel:
        if TAIL_ROLE not in files:
            return self._runtime.load(files, mode)
        _limit_memory()
        tail = Tail(files[TAIL_ROLE].read_bytes())
        return _SplitModel(self._runtime.load(files, mode), tail)


class Tail:
    def __init__(self, content: bytes) -> None:
        from rkmix_agent.wire import agent_pb2  # a worker needs protobuf only for a tail

        with _failures():
            model = agent_pb2.Tail.FromString(content)
            self._notes = {
                entry.key: json.loads(entry.value)
                for entry in model.metadata_props
                if entry.key in (HEADS_KEY, SCORED_KEY)
            }
        size = model.ByteSize()
        model.DiscardUnknownFields()
        if model.ByteSize() != size:
            raise ModelError("a tail may hold only standard ONNX operators and their weights")
        self._model = model

    def scored(self, maps: Sequence[Array]) -> list[Array]:
        with _failures():
            outputs = _run(self._scored_session, maps)
        return [np.asarray(output, np.float32) for output in outputs]

    def time(self, maps: Sequence[Array], count: int) -> tuple[float, ...]:
        """Of what an application does: a detector's decodes only the boxes with a good score."""
        heads = self._notes.get(HEADS_KEY)
        with _failures():
            session = None if heads else self._whole_session
            marks = [time.perf_counter_ns()]
            for _ in range(count):
                if heads:
                    decoder, has_angle = HEAD_LAYOUTS[heads["decoder"]]
                    found = decode_yolo(
                        maps, heads["size"], decoder, has_angle=has_angle, min_score=TIMED_MIN_SCORE
                    )
                    found.best_classes(TIMED_MIN_SCORE)
                else:
                    _run(session, maps)
                marks.append(time.perf_counter_ns())
        return tuple((np.diff(marks) / 1e6).tolist())

    @cached_property
    def _whole_session(self) -> Any:
        return _open(self._model.SerializeToString())

    @cached_property
    def _scored_session(self) -> Any:
        if SCORED_KEY not in self._notes:
            return self._whole_session
        model = type(self._model).FromString(self._model.SerializeToString())
        del model.graph.output[:]
        for name in self._notes[SCORED_KEY]:
            model.graph.output.add(name=name)
        return _open(model.SerializeToString())


class _SplitModel:
    def __init__(self, npu: LoadedModel, tail: Tail) -> None:
        self._npu, self._tail = npu, tail
        self._timed_maps: list[Array] = []

    def infer(self, inputs: Sequence[Array]) -> list[Array]:
        return self._tail.scored(self._npu.infer(inputs))

    def time_round(self, inputs: Sequence[Array], count: int) -> Round:
        if not self._timed_maps:
            own = [tensor for tensor in self._npu.tensors() if tensor.is_input]
            self._timed_maps = self._npu.infer(inputs or make_inputs(own))
        taken = self._npu.time_round(inputs, count)
        cpu_start = time.thread_time()
        tail_ms = self._tail.time(self._timed_maps, count)
        cpu_ms = (time.thread_time() - cpu_start) * 1e3 / count
        host_ms = None if taken.host_cpu_ms is None else taken.host_cpu_ms + cpu_ms
        return replace(taken, tail_ms=tail_ms, host_cpu_ms=host_ms)

    def layer_table(self, inputs: Sequence[Array]) -> str:
        return self._npu.layer_table(inputs)

    def memory(self) -> Memory:
        return self._npu.memory()

    def tensors(self) -> tuple[Tensor, ...]:
        return self._npu.tensors()

    def close(self) -> None:
        self._npu.close()


@cache
def _limit_memory() -> None:
    """A graph of a few bytes can ask for a tensor of any size."""
    import onnxruntime as ort

    kind, memory = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, ort.OrtMemType.DEFAULT
    arena = ort.OrtArenaCfg({"max_mem": MAX_TENSOR_BYTES})
    ort.create_and_register_allocator(ort.OrtMemoryInfo("Cpu", kind, 0, memory), arena)


def _open(content: bytes) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # the worker is pinned to one core
    options.log_severity_level = 4
    options.add_session_config_entry("session.use_env_allocators", "1")
    # Or it would guess the format from the bytes, and its own has none of a `Tail`'s limits.
    options.add_session_config_entry("session.load_model_format", "ONNX")
    unlimited = {"ConstantFolding"}  # it allocates outside the arena
    return onnxruntime.InferenceSession(
        content, options, providers=["CPUExecutionProvider"], disabled_optimizers=unlimited
    )


def _run(session: Any, maps: Sequence[Array]) -> list[Array]:
    inputs = session.get_inputs()
    if len(inputs) != len(maps):
        raise ValueError(f"it takes {len(inputs)} tensors, and the model gives {len(maps)}")
    return list(session.run(None, {each.name: array for each, array in zip(inputs, maps)}))


@contextmanager
def _failures() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # onnxruntime's errors share no base class
        raise ModelError(f"the tail failed: {' '.join(str(error).split())}") from error
