"""What every runtime must do, checked through a real agent with real builds.

With RKMIX_CONTRACT_BOARD set to a board's name, the suite runs on that board alone.
"""

import itertools
import os
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
import pytest

from rkmix.bench import known_model
from rkmix.bench.connect import open_bench
from rkmix.core.files import Artifact, Blob, bench_path
from rkmix.errors import ModelFailure
from rkmix.inputs.workload import HostTally, InputSpec, Sample
from rkmix.toolkit.builders import LocalBuilders
from rkmix.toolkit.steps import (
    RECIPE_FILES,
    RKNN_FILE,
    BuildPlain,
    BuildRecipe,
    Calibrate,
    Quantization,
)
from rkmix_agent.arrays import pack_arrays
from rkmix_agent.deploy_mode import ALL_CORES, SINGLE_CORES, DeployMode
from rkmix_agent.layer_table import parse_layer_table
from rkmix_agent.statistics import totals
from rkmix_agent.timing import TimingPlan
from tests.support.standin.board import StandInBoard
from tests.support.tiny import Graph

REAL_BOARD = os.environ.get("RKMIX_CONTRACT_BOARD")
BENCH_FILE = bench_path()  # now, before any fixture hides the user's files
BOARDS = ["real"] if REAL_BOARD else ["x86", "arm64"]
RUNTIMES = BOARDS if REAL_BOARD else [*BOARDS, "emulated"]
MODES = [DeployMode(*mode) for mode in itertools.product(("copy", "zero-copy"), ("float", "raw"))]
PLAN = TimingPlan(warmup=2, samples_per_round=3, min_rounds=3, max_rounds=3)
SEQUENCE = np.linspace(0, 255, 48, dtype=np.float32).reshape(1, 6, 8)

each_mode = pytest.mark.parametrize("mode", MODES, ids=lambda mode: f"{mode.input}-{mode.outputs}")


@pytest.fixture(scope="module")
def benches(tmp_path_factory):
    """Opens each bench at its first use."""
    opened = {}

    def bench_of(kind):
        if kind not in opened:
            folder = tmp_path_factory.mktemp(kind)
            if kind == "real":
                opening = open_bench([REAL_BOARD], bench_file=BENCH_FILE)
            elif kind == "emulated":
                opening = open_bench(scratch=folder, slots=1)
            else:
                bench_file = stack.enter_context(StandInBoard(folder, arch=kind).agent())
                opening = open_bench(["standin"], bench_file=bench_file)
            opened[kind] = stack.enter_context(opening)
        return opened[kind]

    with ExitStack() as stack:
        yield bench_of


@pytest.fixture(params=RUNTIMES)
def bench(request, benches):
    return benches(request.param)


@pytest.fixture(params=BOARDS)
def hardware(request, benches):
    return benches(request.param)


@pytest.fixture(scope="module")
def builds(tmp_path_factory, benches):
    """The known model in three forms, and one with a 3-D input and two outputs."""
    folder = tmp_path_factory.mktemp("builds")
    options = Quantization(benches("real").info.runtime.soc if REAL_BOARD else "rk3588")
    graph = Graph()
    half = graph.op("MatMul", graph.input("x", SEQUENCE.shape), np.eye(8) / 2)
    sequence = graph.model(graph.op("Reshape", half, [1, 48]), half).SerializeToString()

    def run(job, name):
        return builders.submit(job, folder / name).result()

    def hybrid(name, onnx, spec, array):
        job = Calibrate(Blob.store(onnx, folder), (spec,), (sample(folder, array),), options)
        products = run(job, name).products
        recipe = {role: products[file] for role, file in RECIPE_FILES.items()}
        built = run(BuildRecipe(recipe), name)
        return Artifact(built.products[RKNN_FILE], {**recipe, "layers": built.log})

    known, integers = known_model.known_onnx(), known_model.known_onnx(as_integers=True)
    with closing(LocalBuilders()) as builders:
        fp16 = BuildPlain(Blob.store(known, folder), (known_model.INPUT,), (), options)
        return {
            "image": hybrid("image", known, known_model.INPUT, known_model.known_input()),
            "integers": hybrid("integers", integers, known_model.INPUT, known_model.known_input()),
            "sequence": hybrid("3d", sequence, InputSpec("x", SEQUENCE.shape, "float32"), SEQUENCE),
            "fp16": Artifact(run(fp16, "fp16").products[RKNN_FILE]),
        }


def sample(folder, *arrays):
    named = {f"input{index}": array for index, array in enumerate(arrays)}
    return Sample("sample", Blob.store(pack_arrays(named), folder))


def infer(bench, artifact, samples, mode=MODES[0]):
    outputs = []
    metric = HostTally(lambda _, arrays: outputs.append(arrays) or np.zeros(1))
    bench.evaluate(artifact, samples, metric, mode)
    return outputs


def assert_near(output, expected):
    assert (output.dtype, output.shape) == (np.float32, expected.shape)
    np.testing.assert_allclose(output, expected, atol=known_model.TOLERANCE)


def test_it_says_what_it_is(bench):
    runtime = bench.info.runtime
    assert (runtime.artifact_kind, runtime.accuracy_source, runtime.latency_source) in {
        ("rknn", "board", "measured"),
        ("recipe", "simulator", "modelled"),
    }
    assert runtime.soc and runtime.versions and not runtime.problems


@each_mode
def test_each_nhwc_image_gives_its_own_nchw_output(bench, builds, mode, tmp_path):
    image, expected = known_model.known_input(), known_model.known_output()
    samples = [sample(tmp_path, array) for array in (image, image[:, ::-1], image)]
    [first], [flipped], [again] = infer(bench, builds["image"], samples, mode)
    assert_near(first, expected)
    assert_near(flipped, expected[:, :, ::-1])
    np.testing.assert_array_equal(again, first)


@pytest.mark.parametrize("mode", MODES[::2], ids=lambda mode: mode.input)
def test_outputs_keep_the_sources_order_and_shapes(bench, builds, mode, tmp_path):
    [(flat, half)] = infer(bench, builds["sequence"], [sample(tmp_path, SEQUENCE)], mode)
    assert_near(flat, SEQUENCE.reshape(1, 48) / 2)
    assert_near(half, SEQUENCE / 2)


@pytest.mark.parametrize("mode", MODES[::2], ids=lambda mode: mode.input)
def test_a_uint8_image_feeds_an_fp16_input(hardware, builds, mode, tmp_path):
    [[output]] = infer(hardware, builds["fp16"], [known_model.known_sample(tmp_path)], mode)
    assert_near(output, known_model.known_output())


@each_mode
def test_timings_carry_their_source_mode_and_samples(bench, builds, mode, tmp_path):
    [timing] = bench.time([builds["image"]], known_model.known_sample(tmp_path), mode, PLAN)
    assert (timing.source, timing.mode) == (bench.info.runtime.latency_source, mode)
    assert timing.total.p50 == pytest.approx(np.median(totals(timing.rounds)))
    assert 0 <= timing.total.low <= timing.total.p50 <= timing.total.high <= timing.total.p90_high
    assert 0 < timing.run.p50 <= timing.total.p50 <= timing.total.p90 <= timing.total.p99
    assert timing.memory.weight_bytes > 0


def test_builds_timed_together_get_equal_rounds(bench, builds):
    timings = bench.time([builds["image"], builds["sequence"]], None, MODES[0], PLAN)
    rounds = 3 if timings[0].source == "measured" else 1
    assert [len(timing.rounds) for timing in timings] == [rounds, rounds]


def test_a_board_reports_layers_tensors_and_versions(hardware, builds):
    [timing] = hardware.time([builds["image"]], None, MODES[0], PLAN)
    layers = parse_layer_table(timing.layer_table).rows
    assert any(row.op.startswith("Conv") and row.time_us > 0 for row in layers)
    assert [(tensor.name, tensor.shape, tensor.dtype) for tensor in timing.tensors] == [
        ("image", (1, 12, 10, 3), "int8"),
        ("scaled", (1, 3, 12, 10), "int8"),
    ]
    assert all(timing.versions[name][0].isdigit() for name in ("runtime", "driver", "lite2"))
    assert timing.versions["runtime"] == hardware.info.runtime.versions["runtime"]
    for each in timing.rounds:
        assert all(
            0 <= own <= ours for own, ours in zip(each.runtime_run_ms, each.run_ms, strict=True)
        )
    assert timing.host_cpu_ms >= 0 and timing.before.temperature_c and timing.after.clocks_mhz
    assert not timing.disturbed


@pytest.mark.parametrize("mode", MODES[::2], ids=lambda mode: mode.input)
def test_integer_outputs_arrive_as_whole_floats(bench, builds, mode, tmp_path):
    [[output]] = infer(bench, builds["integers"], [known_model.known_sample(tmp_path)], mode)
    assert_near(output, known_model.known_output())
    np.testing.assert_array_equal(output, output.round())


@each_mode
def test_integer_outputs_are_timed(hardware, builds, mode):
    [timing] = hardware.time([builds["integers"]], None, mode, replace(PLAN, layers=False))
    assert timing.tensors[-1].dtype in ("int32", "int64") and timing.run.p50 > 0


@pytest.mark.parametrize("mode", MODES[::2], ids=lambda mode: mode.input)
def test_each_core_mask_gives_the_same_answer(hardware, builds, mode, tmp_path):
    cores = hardware.info.runtime.npu_cores
    for mask in ("auto", *SINGLE_CORES[:cores], *list(ALL_CORES.values())[1:cores]):
        mode = replace(mode, core_mask=mask)
        [[output]] = infer(hardware, builds["image"], [known_model.known_sample(tmp_path)], mode)
        assert_near(output, known_model.known_output())


def test_a_sustained_run_uses_every_core(hardware, builds):
    run = hardware.sustain(builds["image"], MODES[0], 0.4)
    assert run.contexts == hardware.info.runtime.npu_cores
    assert run.inferences >= run.contexts and run.total.p99 > 0


def test_a_wrong_shape_fails_and_the_next_call_works(bench, builds, tmp_path):
    with pytest.raises(ModelFailure, match="shape"):
        infer(bench, builds["image"], [sample(tmp_path, known_model.known_input()[:, :5])])
    [[output]] = infer(bench, builds["image"], [known_model.known_sample(tmp_path)])
    assert_near(output, known_model.known_output())


def test_a_damaged_build_is_the_builds_failure(bench, builds, tmp_path):
    junk = Blob.store(b"not a model", tmp_path)
    damaged = Artifact(junk, {**builds["image"].recipe, "model": junk})
    with pytest.raises(ModelFailure):
        infer(bench, damaged, [known_model.known_sample(tmp_path)])
