import multiprocessing
import os
import shutil
import signal
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from rkmix.core.files import Blob
from rkmix.errors import InputError
from rkmix.store.history import History, HistoryEntry
from rkmix_agent.deploy_mode import DeployMode
from tests.support.nights import NOW, SETUP, reading, result

PROCESSES = multiprocessing.get_context("fork")


def pinned(case="net", score=80.0, size=2):
    return HistoryEntry(
        result(case, reading=reading(score=score), recorded=True), None, [np.ones(size)]
    )


def test_only_recording_moves_a_baseline(tmp_path):
    history = History(tmp_path / "h")
    history.add(NOW, [HistoryEntry(result())])
    assert history.baseline("net", SETUP) is None
    history.add(NOW, [pinned(score=70.0)])
    first = history.baseline("net", SETUP)
    history.add(NOW, [HistoryEntry(result(), first.id)])
    assert history.baseline("net", SETUP).reading == reading(score=70.0)
    history.add(NOW, [pinned(score=60.0)])
    assert history.baseline("net", SETUP).reading.score == 60
    assert first.tallies[0].tolist() == [1, 1]
    scores = [(x.figures[0], x.baseline[0], x.recorded) for x in history.points("net", "rock")]
    assert scores == [(80, None, False), (70, 70, True), (80, 70, False), (60, 60, True)]


@pytest.mark.parametrize(
    "other",
    [
        {"board": "rock-2"},
        {"soc": "rk3576"},
        {"clocks_locked": False},
        {"latency_source": "modelled"},
        {"accuracy_source": "simulator"},
        {"mode": DeployMode(core_mask="0_1_2")},
    ],
)
def test_unlike_setups_share_no_baseline(tmp_path, other):
    history = History(tmp_path / "h")
    history.add(NOW, [pinned()])
    assert history.baseline("net", replace(SETUP, **other)) is None


def test_a_baseline_that_names_no_suite_serves_each_until_it_records_its_own(tmp_path):
    history, setups = History(tmp_path / "h"), [replace(SETUP, suite=name) for name in "ab"]
    own = result(setup=setups[0], reading=reading(score=60.0), recorded=True)
    history.add(NOW, [pinned(score=70.0), HistoryEntry(own)])
    assert [history.baseline("net", setup).reading.score for setup in setups] == [60, 70]


@pytest.mark.parametrize("version", ["1", "2"])
def test_an_older_history_serves_any_suite_and_is_then_closed_to_older_releases(
    tmp_path, monkeypatch, version
):
    released = Path(__file__).parents[1] / "runs/released" / version / "history.sqlite"
    history = History(shutil.copy(released, tmp_path / "h"))
    recorded, _ = history.points("stored", "emulated")
    baseline = history.baseline("stored", replace(recorded.setup, suite="suite.toml"))
    assert baseline.reading.score == recorded.figures[0]
    monkeypatch.setattr("rkmix.store.history.VERSION", 2)
    with pytest.raises(InputError, match="has version 3"):
        History(history.path)


def test_a_history_of_version_1_takes_files_and_keeps_only_the_current_ones(tmp_path):
    path = shutil.copy(Path(__file__).parents[1] / "runs/released/1/history.sqlite", tmp_path / "h")
    history = History(path)
    assert [duty.board for duty in history.duties("stored", "suite.toml")] == ["emulated"]
    sizes = []
    for number in range(4):
        build = Blob.store(bytes([number]) * 100_000, tmp_path)
        history.add(NOW, [replace(pinned(case), files={"build": build}) for case in "ab"])
        found = history.files(history.baseline("a", SETUP), tmp_path / "out")
        assert found["build"].digest == build.digest
        sizes.append(path.stat().st_size)
    assert sizes[-1] < sizes[1] + 50_000
    assert len(History(path).points("stored", "emulated")) == 2


def test_concurrent_runs_lose_nothing(tmp_path):
    gun = PROCESSES.Barrier(4)

    def work():
        gun.wait()
        for _ in range(10):
            History(tmp_path / "h").add(NOW, [pinned("a"), pinned("b")])

    workers = [PROCESSES.Process(target=work) for _ in range(4)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0] * 4
    assert [len(History(tmp_path / "h").points(case, "rock")) for case in "ab"] == [40, 40]


def test_a_kill_in_mid_write_leaves_the_night_out(tmp_path):
    path = tmp_path / "h"
    History(path).add(NOW, [pinned(score=70.0)])
    size = path.stat().st_size

    def entries():
        yield pinned(score=1.0, size=1 << 20)  # more than SQLite caches, so it reaches the file
        os.kill(os.getpid(), signal.SIGKILL)

    victim = PROCESSES.Process(target=lambda: History(path).add(NOW, entries()))
    victim.start()
    victim.join()
    assert victim.exitcode == -signal.SIGKILL
    assert path.stat().st_size > size
    history = History(path)
    assert history.baseline("net", SETUP).reading.score == 70
    assert len(history.points("net", "rock")) == 1


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("PRAGMA user_version = 99", "Upgrade rkmix"),
        ("PRAGMA user_version = 0", "unknown version 0"),
        ("PRAGMA application_id = 0", "another program's"),
        (None, "restore a copy"),
    ],
)
def test_a_strange_file_is_refused_and_left_alone(tmp_path, statement, message):
    path = History(tmp_path / "h").path
    if statement:
        with closing(sqlite3.connect(path)) as db:
            db.execute(statement)
    else:
        path.write_text("no database " * 100)
    content = path.read_bytes()
    with pytest.raises(InputError, match=message):
        History(path)
    assert path.read_bytes() == content
