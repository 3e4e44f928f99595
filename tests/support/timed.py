"""A pure-Python stand-in for a board, which takes as long as its "model" says.

A model is a JSON file. Its output is its first input times `gain`.
"""

import json
import os
import signal
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rkmix_agent.arrays import Array
from rkmix_agent.backend import Backend
from rkmix_agent.deploy_mode import DeployMode
from rkmix_agent.runtimes.interface import Memory, ModelError, Round, RuntimeInfo, Tensor


class TimedRuntime:
    """Files in `controls` steer the board: `sick`, `problem`, `version` and `fault-once`.

    It appends what it does to `journal` there: a line of event, start and end for each.
    """

    def __init__(self, controls: Path) -> None:
        self.controls = controls

    def describe(self) -> RuntimeInfo:
        problems = (self.control("problem"),) if self.control("problem") else ()
        versions = {"runtime": self.control("version") or "99.0.0"}
        return RuntimeInfo("rknn", "board", "measured", "rk3588", versions, problems)

    def load(self, files: Mapping[str, Path], mode: DeployMode) -> "TimedModel":
        try:
            with files["rknn"].open("rb") as file:
                model = TimedModel(self, json.loads(file.readline()))
        except ValueError:
            raise ModelError("this is not a model") from None
        self.spend("load", model.spec.get("load_ms", 0))
        return model

    def control(self, name: str) -> str:
        path = self.controls / name
        return path.read_text() if path.exists() else ""

    def spend(self, event: str, milliseconds: float) -> None:
        start = time.monotonic()
        time.sleep(milliseconds / 1000)
        with (self.controls / "journal").open("a") as journal:
            journal.write(f"{event} {start} {time.monotonic()}\n")


class TimedModel:
    def __init__(self, runtime: TimedRuntime, spec: Mapping[str, Any]) -> None:
        self.spec, self._runtime = spec, runtime
        self._runs = 0

    def infer(self, inputs: Sequence[Array]) -> list[Array]:
        self._run("infer", 1)
        array = inputs[0].transpose(0, 3, 1, 2) if inputs[0].ndim == 4 else inputs[0]
        gain = 0 if self._runtime.control("sick") else self.spec.get("gain", 1)
        return [array.astype(np.float32) * gain]

    def time_round(self, inputs: Sequence[Array], count: int) -> Round:
        self._run("time", count)
        return Round((0.1,) * count, (self.spec.get("ms", 0),) * count, (0.1,) * count)

    def layer_table(self, inputs: Sequence[Array]) -> str:
        return ""

    def memory(self) -> Memory:
        return Memory(1, 1)

    def tensors(self) -> tuple[Tensor, ...]:
        return ()

    def close(self) -> None:
        pass

    def _run(self, event: str, count: int) -> None:
        self._runs += 1
        fault = self.spec.get("fault")
        if self._runs == self.spec.get("fragile_at") and self._runtime.control("fault-once"):
            fault = self._runtime.control("fault-once")
            (self._runtime.controls / "fault-once").unlink()
        if fault == "hang":
            self._runtime.spend("hang", 0)
            time.sleep(3600)
        elif fault == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        elif fault == "error":
            raise ModelError("the run failed")
        elif fault == "log":
            os.write(2, b"E RKNN: [00:00:01.000] failed to submit!, op id: 3\n")
        self._runtime.spend(event, self.spec.get("ms", 0) * count)


def backend() -> Backend:
    """For `--backend`. The controls are in the agent's working directory."""
    return Backend(partial(TimedRuntime, Path.cwd()))


def two_slots() -> Backend:
    return Backend(partial(TimedRuntime, Path.cwd()), slots=2)
