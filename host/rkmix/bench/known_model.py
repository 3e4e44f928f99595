"""A tiny model with a known answer, which tells a broken board from a broken build."""

import tempfile
from importlib.metadata import version
from pathlib import Path

import numpy as np
import platformdirs

from rkmix.bench.interface import Bench, outputs_for
from rkmix.core.files import Artifact, Blob, write_atomically
from rkmix.errors import BenchError, BuildError, ModelFailure
from rkmix.inputs.workload import InputSpec, Sample
from rkmix.toolkit.builders import LocalBuilders
from rkmix.toolkit.steps import RKNN_FILE, BuildPlain, Quantization
from rkmix_agent.arrays import Array, pack_arrays
from rkmix_agent.deploy_mode import DeployMode
from rkmix_agent.runtimes.diagnosis import RUNTIME_REMEDY
from rkmix_agent.runtimes.interface import RuntimeInfo
from rkmix_agent.runtimes.rknn_file import release

# The NPU pads rows of this width, so a wrong stride or layout gives a wrong answer.
INPUT = InputSpec("image", (1, 3, 12, 10), "float32", True, (0.0,) * 3, (1.0,) * 3)
GAIN = 0.5
TOLERANCE = 2.0  # four steps of the INT8 output


def known_input() -> Array:
    return (np.arange(360) * 37 % 256).astype(np.uint8).reshape(1, 12, 10, 3)


def known_output() -> Array:
    return INPUT.normalise(known_input()) * GAIN


def known_sample(folder: Path) -> Sample:
    return Sample("known", Blob.store(pack_arrays({INPUT.name: known_input()}), folder))


def known_onnx(as_integers: bool = False) -> bytes:
    """One 3x3 convolution that scales each pixel by `GAIN`, perhaps cast to int64."""
    from onnx import TensorProto, helper, numpy_helper

    weight = np.zeros((3, 3, 3, 3), np.float32)
    weight[:, :, 1, 1] = GAIN * np.eye(3)
    nodes = [helper.make_node("Conv", [INPUT.name, "weight"], ["scaled"], "scale", pads=[1] * 4)]
    kind = TensorProto.INT64 if as_integers else TensorProto.FLOAT
    if as_integers:
        nodes.append(helper.make_node("Cast", ["scaled"], ["whole"], "cast", to=kind))
    graph = helper.make_graph(
        nodes,
        "known",
        [helper.make_tensor_value_info(INPUT.name, TensorProto.FLOAT, INPUT.shape)],
        [helper.make_tensor_value_info(nodes[-1].output[0], kind, INPUT.shape)],
        [numpy_helper.from_array(weight, "weight")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    return bytes(model.SerializeToString())


def known_rknn(soc: str, as_integers: bool = False) -> Blob:
    """Built by the installed toolkit, once for each SoC."""
    kind = "int64" if as_integers else "v1"
    path = platformdirs.user_cache_path("rkmix") / f"known-{kind}-{soc}-{toolkit_version()}.rknn"
    if not path.exists():
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            model, samples = Blob.store(known_onnx(as_integers), folder), (known_sample(folder),)
            builders = LocalBuilders()
            try:
                job = BuildPlain(model, (INPUT,), samples, Quantization(target=soc))
                outcome = builders.submit(job, folder).result()
            except BuildError as error:
                raise BenchError(
                    f"the toolkit cannot build for the board's {soc}: {error.reason}"
                ) from None
            finally:
                builders.close()
            write_atomically(path, outcome.products[RKNN_FILE].path.read_bytes())
    return Blob.of(path)


def toolkit_version() -> str:
    return version("rknn-toolkit2")


def runtime_is_older(runtime: RuntimeInfo) -> bool:
    """Whether the board's librknnrt.so predates the toolkit, or does not tell its version."""
    return runtime.artifact_kind == "rknn" and (
        release(runtime.versions.get("runtime", "")) < release(toolkit_version())
    )


def answers_rightly(bench: Bench, mode: DeployMode, as_integers: bool = False) -> bool:
    """Raises `ModelFailure` if the board gives no answer."""
    artifact = Artifact(known_rknn(bench.info.runtime.soc, as_integers))
    with tempfile.TemporaryDirectory() as folder:
        return _is_known(outputs_for(bench, artifact, known_sample(Path(folder)), mode)[0])


def check_bench(bench: Bench) -> None:
    """Raises `BenchError` unless the board gets the known answer."""
    if bench.info.runtime.artifact_kind != "rknn":
        return
    try:
        right = answers_rightly(bench, DeployMode())
    except ModelFailure as failure:
        raise _refusal(bench, f"fails on a known model ({failure})") from failure
    if not right:
        raise _refusal(bench, "gives wrong outputs for a known model")


def _is_known(output: Array) -> bool:
    expected = known_output()
    return output.shape == expected.shape and np.allclose(output, expected, 0, TOLERANCE)


def _refusal(bench: Bench, symptom: str) -> BenchError:
    runtime = bench.info.runtime
    remedy = "Reboot it, and check its power supply and `dmesg`."
    if runtime_is_older(runtime):
        remedy = (
            f"Its librknnrt.so is version {runtime.versions.get('runtime', 'unknown')}, and the "
            f"toolkit is {toolkit_version()}. {RUNTIME_REMEDY}"
        )
    return BenchError(f"board {bench.info.name} {symptom}. {remedy}")
