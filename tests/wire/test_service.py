import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from rkmix.bench.client import BoardClient, board_status
from rkmix.bench.connect import open_bench
from rkmix.core.files import Artifact, Blob
from rkmix.errors import BenchError, ModelFailure
from rkmix.inputs.workload import HostTally
from rkmix_agent.agent import Agent
from rkmix_agent.cancellation import Cancellation
from rkmix_agent.metrics.interface import MetricSpec
from rkmix_agent.service import Service
from rkmix_agent.wire import agent_pb2 as pb
from tests.support import timed
from tests.support.agents import REPOSITORY, TIMED
from tests.support.benches import MODE, PLAN, until, values


def test_the_generated_code_is_current(tmp_path):
    subprocess.run([sys.executable, REPOSITORY / "protos/generate.py", tmp_path], check=True)
    generated = list(tmp_path.glob("rkmix_agent/wire/*"))
    assert len(generated) == 3
    for path in generated:
        committed = REPOSITORY / "agent" / path.relative_to(tmp_path)
        assert committed.read_text() == path.read_text(), "run protos/generate.py"


def test_a_session_over_mutual_tls(lab):
    [agent] = lab.start("a", tls=True)
    model, samples, seen = lab.model(gain=2, ms=1, padding=3 << 20), lab.samples(300), []
    with open_bench(["a"], bench_file=lab.bench_file) as bench:
        assert (bench.info.name, bench.info.slots) == ("a", 1)
        assert "pid" in board_status(agent.board, lab.bench_file).holder
        assert values(bench, model, samples, lambda: seen.append(1)) == list(range(0, 600, 2))
        assert len(seen) == 300
        tallies = bench.evaluate(model, samples[:2], MetricSpec("top1"), MODE)
        assert np.array_equal(tallies, [[0, 1], [0, 1]])
        assert values(bench, model, []) == []
        assert len(agent.journal("load")) == 1
        first, second = bench.time([model, lab.model(ms=3)], samples[0], MODE, PLAN)
    assert (first.source, first.board, first.run.p50, second.run.p50) == ("measured", "a", 1, 3)
    assert first.versions["runtime"] == "99.0.0"
    assert not board_status(agent.board, lab.bench_file).holder
    assert not psutil.Process(agent.process.pid).children()


def test_files_cross_the_wire_once_even_across_a_restart(lab):
    [agent] = lab.start("a")
    model, samples = lab.model(), lab.samples(5)
    with lab.open(agent) as bench:
        values(bench, model, samples)
    blobs = sorted((agent.folder / "state/blobs").iterdir())
    written = [path.stat().st_mtime_ns for path in blobs]
    agent.restart()
    with lab.open(agent) as bench:
        assert values(bench, model, samples) == [0, 1, 2, 3, 4]
    assert [path.stat().st_mtime_ns for path in blobs] == written


def test_data_larger_than_the_store_and_than_one_message(lab):
    [agent] = lab.start("a", flags=[*TIMED, "--quota-mb", "20"])
    model, samples = lab.model(), lab.samples(6, size=2 << 20)
    with lab.open(agent) as bench:
        for _ in range(2):  # the second pass finds its first samples evicted
            assert values(bench, model, samples) == list(range(6))
        assert board_status(agent.board).store_bytes <= 20 << 20
        with pytest.raises(BenchError, match="--quota-mb"):
            values(bench, lab.model(padding=21 << 20), samples)
        with pytest.raises(BenchError, match="--quota-mb"):
            values(bench, lab.model(padding=15 << 20), samples)


def test_a_fault_is_put_down_to_its_cause_and_the_board_goes_on(lab):
    [agent] = lab.start("a")
    model, samples = lab.model(), lab.samples(2)
    with lab.open(agent) as bench:
        with pytest.raises(ModelFailure, match="not a model"):
            values(bench, Artifact(Blob.store(b"junk", lab.folder)), samples)
        with pytest.raises(ModelFailure, match=r"E RKNN: .*failed to submit"):
            bench.time([lab.model(fault="log")], None, MODE, PLAN)
        with pytest.raises(BenchError, match="unknown metric"):
            bench.evaluate(model, samples, MetricSpec("nonsense"), MODE)
        with pytest.raises(BenchError, match="core_mask"):
            bench.time([model], None, replace(MODE, core_mask="9"), PLAN)
        with pytest.raises(BenchError, match="does not match its hash"):
            values(bench, Artifact(Blob(model.rknn.path, "0" * 64)), samples)
        with pytest.raises(BenchError, match="not a SHA-256"):
            values(bench, Artifact(Blob(model.rknn.path, "../model.rknn")), samples)
        with pytest.raises(BenchError, match="not an npz"):
            bench.time([model], replace(samples[0], inputs=model.rknn), MODE, PLAN)
        with pytest.raises(ZeroDivisionError):
            bench.evaluate(model, samples, HostTally(lambda *_: 1 / 0), MODE)
        assert values(bench, model, samples) == [0, 1]
    with pytest.raises(BenchError, match="cancelled"):
        values(bench, model, samples)


def test_cancel_ends_running_and_waiting_calls(lab):
    [agent] = lab.start("a")
    samples = lab.samples(2)
    with lab.open(agent) as bench, ThreadPoolExecutor() as threads:
        calls = [threads.submit(values, bench, lab.model(fault="hang"), samples) for _ in range(2)]
        until(lambda: agent.journal("hang"))
        bench.cancel()
        for call in calls:
            with pytest.raises(BenchError, match="cancelled"):
                call.result(30)
        assert values(bench, lab.model(), samples) == [0, 1]


def test_a_lease_that_never_reaches_its_client_is_given_back(tmp_path):
    agent = Agent(timed.backend(), "board", tmp_path, 1 << 20)
    call = SimpleNamespace(is_active=lambda: True, auth_context=dict)
    events = Service(agent).Acquire(pb.LeaseRequest(holder="ada", seconds=600), call)
    assert next(events).lease.token == agent.leases.current.token
    events.close()  # as gRPC drops the stream of a client that has gone
    assert agent.leases.current is None


def test_an_agent_with_no_usable_runtime_says_why_and_notices_the_repair(lab):
    (lab.folder / "a").mkdir()
    problem = lab.folder / "a/problem"
    problem.write_text("librknnrt.so is missing. Install it.")
    [agent] = lab.start("a")
    assert board_status(agent.board).runtime.problems == (problem.read_text(),)
    with pytest.raises(BenchError, match=r"librknnrt\.so is missing"), lab.open(agent):
        pass
    problem.unlink()
    until(lambda: not board_status(agent.board).runtime.problems)
    with lab.open(agent) as bench:
        assert values(bench, lab.model(), lab.samples(2)) == [0, 1]


def test_workers_are_replaced_so_that_a_leak_stays_bounded(lab):
    [agent] = lab.start("a")
    samples, workers = lab.samples(1), set()
    with lab.open(agent) as bench:
        for gain in range(110):
            values(bench, lab.model(gain=gain), samples)
            workers.update(child.pid for child in psutil.Process(agent.process.pid).children())
    assert len(workers) == 3


def test_the_agent_itself_runs_one_measurement_at_a_time(lab):
    [agent] = lab.start("a")
    models = [lab.model(ms=ms) for ms in (10, 11, 12)]
    with closing(BoardClient(agent.board, board_status(agent.board), None)) as client:
        client.acquire(600, print, Cancellation())
        with ThreadPoolExecutor() as threads:
            timings = list(threads.map(lambda each: client.time([each], None, MODE, PLAN), models))
    assert [timing.run.p50 for [timing] in timings] == [10, 11, 12]
    events = [line.split()[0] for line in (agent.folder / "journal").read_text().splitlines()]
    assert events == events[: len(events) // 3] * 3
    assert events.count("load") == 3
