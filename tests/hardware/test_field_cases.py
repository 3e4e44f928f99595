"""Failures that board owners report, through the real agent and mutual TLS."""

import shutil
from contextlib import contextmanager

import numpy as np
import pytest

from rkmix.bench import known_model
from rkmix.bench.connect import open_bench
from rkmix.core.files import Artifact, Blob
from rkmix.errors import BenchError, ModelFailure
from rkmix.inputs.workload import HostTally
from rkmix_agent.deploy_mode import DeployMode
from rkmix_agent.timing import Conditions, TimingPlan
from tests.support.standin.board import StandInBoard, fake_rknn

PLAN = TimingPlan(warmup=1, samples_per_round=2, min_rounds=2, max_rounds=2)
FIRST_OUTPUT = HostTally(lambda _, outputs: outputs[0])
SUBMIT = "failed to submit!, op id: 1, op name: Conv:scale"


@contextmanager
def bench_on(board, *options):
    with board.agent(*options) as file, open_bench(["standin"], bench_file=file) as bench:
        yield bench


@pytest.fixture
def model(tmp_path):
    return Artifact(Blob.of(fake_rknn(tmp_path / "model.rknn")))


@pytest.fixture
def run(model, tmp_path):
    samples = [known_model.known_sample(tmp_path)]
    return lambda bench: bench.evaluate(model, samples, FIRST_OUTPUT, DeployMode())[0]


def test_a_call_that_succeeds_but_logs_an_error_fails_with_that_line(board, model, run):
    with bench_on(board) as bench:
        for call in (run, lambda bench: bench.time([model], None, DeployMode(), PLAN)):
            board.fault("rknn_run", 0, "Op type:Foo, fallback cpu failed")
            with pytest.raises(ModelFailure, match=r"E RKNN.*fallback cpu failed"):
                call(bench)
        np.testing.assert_array_equal(run(bench), known_model.known_output())


@pytest.mark.parametrize("action", ["hang", "crash"])
def test_after_a_lost_worker_the_known_model_is_checked_and_work_resumes(board, run, action):
    known_model.known_rknn("rk3588")
    with bench_on(board, "--deadline", "2" if action == "hang" else "60") as bench:
        board.calls()
        board.fault("rknn_run", action, SUBMIT)
        np.testing.assert_array_equal(run(bench), known_model.known_output())
    assert board.calls().count("rknn_run") == 3  # the lost one, the known model, and the retry


def test_a_board_that_gets_the_known_model_wrong_is_refused(board):
    with bench_on(board) as bench:
        known_model.check_bench(bench)
        board.fault("rknn_run", "garbage")
        with pytest.raises(BenchError, match=r"wrong outputs for a known model\. Reboot"):
            known_model.check_bench(bench)


def test_an_old_runtime_is_refused_at_connect_only_if_the_known_model_fails(tmp_path, model):
    board = StandInBoard(tmp_path / "old", version="1.4.0")
    with board.agent() as file:
        with open_bench(["standin"], bench_file=file) as bench:
            [timing] = bench.time([model], None, DeployMode(), PLAN)
        assert timing.versions["runtime"] == "1.4.0"

        board.fault("rknn_init", -6, "Invalid RKNN model version 6", times=99)
        message = r"\(1\.4\.0\) is older.*Invalid RKNN model version 6.*to /usr/lib on the board"
        with pytest.raises(BenchError, match=message), open_bench(["standin"], bench_file=file):
            pass


def test_a_board_with_no_sysfs_is_still_measured(board, model):
    shutil.rmtree(board.root / "sys")
    with bench_on(board, "--power-sensor", "ina226") as bench:
        [timing] = bench.time([model], None, DeployMode(), PLAN)
    assert timing.total.p50 > 0 and timing.versions["driver"] == "0.9.8"
    assert (timing.after, timing.energy_mj, timing.pinned_cpu) == (Conditions(), None, None)
    assert any("No INA2xx sensor" in warning for warning in timing.warnings)


@pytest.mark.parametrize("sensor", ["ina226", "ina219"])
def test_a_bench_says_whether_its_power_sensor_answers(board, sensor):
    folder = board.root / "sys/class/hwmon/hwmon9"
    folder.mkdir(parents=True)
    (folder / "name").write_text("ina226")
    (folder / "power1_input").write_text("6000000")
    with bench_on(board, "--power-sensor", sensor) as bench:
        assert bench.info.measures_energy == (sensor == "ina226")
