import resource
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from rkmix.bench.channel import open_stub
from rkmix.bench.client import board_status
from rkmix.bench.uploads import Uploads
from rkmix.errors import BenchError, ModelFailure
from rkmix_agent.wire import agent_pb2 as pb
from tests.support.agents import QUICK, TIMED
from tests.support.benches import MODE, PLAN, Notes, until, values


@pytest.mark.parametrize("fault", ["hang", "crash", "log"])
def test_a_lost_worker_is_replaced_and_the_run_resumes(lab, fault):
    [agent] = lab.start("a", flags=[*TIMED, "--deadline", "2"])
    (agent.folder / "fault-once").write_text(fault)
    seen = []
    with lab.open(agent) as bench:
        found = values(
            bench, lab.model(ms=20, fragile_at=28), lab.samples(30), lambda: seen.append(1)
        )
    assert found == list(range(30))
    assert len(seen) == 30
    assert len(agent.journal("load")) == 3  # the build, the known model, the build
    assert len(agent.journal("infer")) < 30 + 1 + 30


def test_a_build_that_always_crashes_is_quarantined(lab):
    [agent] = lab.start("a")
    good, bad, samples = lab.model(), lab.model(fault="crash"), lab.samples(2)
    with lab.open(agent) as bench:
        with pytest.raises(ModelFailure, match=r"quarantined.*SIGKILL"):
            bench.time([good, bad], None, MODE, PLAN)
        loads = len(agent.journal("load"))
        with pytest.raises(ModelFailure, match="quarantined"):
            values(bench, bad, samples)
        assert len(agent.journal("load")) == loads
        assert values(bench, good, samples) == [0, 1]


@pytest.mark.parametrize("fault", ["crash", "error"])
def test_a_board_that_fails_the_known_model_is_blamed_instead_of_the_build(lab, fault):
    [agent] = lab.start("a")
    with lab.open(agent) as bench, pytest.raises(BenchError, match="known model"):
        (agent.folder / "sick").write_text("yes")
        values(bench, lab.model(fault=fault), lab.samples(2))


def test_an_old_runtime_is_refused_only_if_the_known_model_fails(lab):
    (lab.folder / "a").mkdir()
    (lab.folder / "a/version").write_text("1.4.0")
    [agent] = lab.start("a")
    with lab.open(agent) as bench:
        assert bench.info.runtime.versions["runtime"] == "1.4.0"
    (agent.folder / "sick").write_text("yes")
    with pytest.raises(BenchError, match=r"librknnrt\.so is version 1\.4\.0"), lab.open(agent):
        pass


def test_an_agent_killed_mid_run_comes_back(lab):
    [agent] = lab.start("a", tls=True)
    seen = []

    def restart_once():
        seen.append(1)
        if len(seen) == 1:
            agent.restart()

    with lab.open(agent) as bench:
        assert values(bench, lab.model(ms=20), lab.samples(40), restart_once) == list(range(40))
    assert len(seen) == 40


def test_an_agent_killed_mid_upload_keeps_no_partial_file(lab, monkeypatch):
    [agent] = lab.start("a")
    blobs, chunks, restarts = agent.folder / "state/blobs", Uploads._chunks, []

    def interrupted(uploads, files):
        for chunk in chunks(uploads, files):
            yield chunk
            if not restarts:
                until(lambda: list(blobs.glob("*.partial")))
                restarts.append(1)
                agent.restart()

    monkeypatch.setattr(Uploads, "_chunks", interrupted)
    with lab.open(agent) as bench:
        assert values(bench, lab.model(padding=3 << 20), lab.samples(3)) == [0, 1, 2]
    assert restarts
    assert not list(blobs.glob("*.partial"))


def test_a_frozen_agent_is_given_up_and_taken_back(lab):
    [agent] = lab.start("a")
    model, samples, notes = lab.model(), lab.samples(2), Notes()
    with lab.open(agent, timeouts=replace(QUICK, lease=6, recovery=0.5), progress=notes) as bench:
        agent.process.send_signal(signal.SIGSTOP)
        with pytest.raises(BenchError, match=r"gave up waiting.*does not answer"):
            values(bench, model, samples)
        agent.process.send_signal(signal.SIGCONT)
        until(lambda: "is back" in notes.text)
        assert values(bench, model, samples) == [0, 1]


def test_a_disk_that_fills_up_is_named_and_nothing_is_lost(lab):
    [agent] = lab.start("a")
    samples = lab.samples(2)
    with lab.open(agent) as bench:
        resource.prlimit(agent.process.pid, resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        with pytest.raises(BenchError, match=r"is full\. Free some space"):
            values(bench, lab.model(padding=8 << 20), samples)
        assert values(bench, lab.model(), samples) == [0, 1]
    assert not list(agent.folder.glob("state/blobs/*.partial"))


def test_a_dead_holders_lease_expires(lab):
    [agent] = lab.start("a")
    with open_stub(agent.board, None) as stub:
        list(stub.Acquire(pb.LeaseRequest(holder="dead job", seconds=0.5)))
    with lab.open(agent) as bench:
        assert values(bench, lab.model(), lab.samples(2)) == [0, 1]


def test_a_waiting_user_outlasts_a_restart_of_the_agent(lab):
    [agent] = lab.start("a")
    notes = Notes()

    def use():
        with lab.open(agent, progress=notes) as bench:
            return values(bench, lab.model(), lab.samples(2))

    with ThreadPoolExecutor() as threads, lab.open(agent):
        waiting = threads.submit(use)
        until(lambda: "Waiting" in notes.text)
        agent.restart()
        assert waiting.result() == [0, 1]


def test_users_wait_in_turn_with_a_deadline(lab):
    [agent] = lab.start("a")
    order, notes = [], Notes()

    def use(name):
        with lab.open(agent, progress=notes):
            order.append(name)

    with ThreadPoolExecutor() as threads, lab.open(agent):
        hasty = lab.open(agent, timeouts=replace(QUICK, wait=0))
        with (
            pytest.raises(BenchError, match=r"gave up waiting after \d+ s: board a is held by"),
            hasty,
        ):
            pass
        for count, name in enumerate(["first", "second"]):
            until(lambda count=count: len(board_status(agent.board).waiting) == count)
            threads.submit(use, name)
        until(lambda: notes.text.count("Waiting for board a, held by") == 2)
    assert order == ["first", "second"]
