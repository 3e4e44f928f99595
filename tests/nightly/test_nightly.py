"""Whole nights, through real agents on scripted boards."""

import itertools
import json
import sys
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from rkmix.api.nightly import nightly
from rkmix.bench import known_model
from rkmix.bench.connect import open_bench
from rkmix.bench.pool import Pool
from rkmix.bench.registry import Board, save_board
from rkmix.cli.app import main
from rkmix.core.files import Blob
from rkmix.errors import BenchError, InputError
from rkmix.store.history import FIGURES, History
from rkmix.workflows.nightly import case_run
from rkmix.workflows.nightly import night as night_module
from tests.support import tiny
from tests.support.agents import Lab
from tests.support.scripted import script
from tests.support.standin.board import fake_rknn

SUITE = 'boards = ["rock"]\n[[cases]]\nname = "net"\nrknn = "net.rknn"\nconfig = "rkmix.toml"\n'


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with closing(Lab(tmp_path_factory.mktemp("lab"))) as lab:
        flags = ("--backend", "tests.support.scripted:backend")
        lab.start("rock", "pi", flags=flags, tags=("both",))
        save_board(Board("dead", "unix:nobody.sock"), lab.bench_file)
        yield lab


@pytest.fixture
def run(lab, tmp_path, monkeypatch):
    """Scripts the board `rock`, and runs a night."""
    graph = tiny.Graph()
    pooled = graph.op("GlobalAveragePool", graph.input("input", (1, 3, tiny.SIZE, tiny.SIZE)))
    metric = {"kind": "top1", "labels": "labels.txt"}
    tiny.project(tmp_path, graph.model(graph.op("Flatten", pooled)), 24, metric=metric)
    brightest = [
        f"{path.name} {np.asarray(tiny.picture(n)).mean((0, 1)).argmax()}\n"
        for n, path in enumerate(sorted((tmp_path / "val").iterdir()))
    ]
    (tmp_path / "labels.txt").write_text("".join(brightest))
    (tmp_path / "suite.toml").write_text(SUITE)
    fake_rknn(tmp_path / "net.rknn")
    monkeypatch.setattr(known_model, "known_rknn", lambda *_: Blob.of(tmp_path / "net.rknn"))
    monkeypatch.setenv("RKMIX_BENCH", str(lab.bench_file))

    def run(board=None, **options):
        script(lab.folder / "rock", **board or {})
        return nightly(tmp_path / "suite.toml", tmp_path / "out", **options)

    return run


@pytest.fixture
def pinned(run):
    night = run(record_baseline=True)
    assert (night.exit_code, night.results[0].reading.score) == (0, 100)
    return run


def test_a_missing_baseline_is_never_a_pass_and_is_not_set_in_passing(run):
    for _ in range(2):
        night = run()
        assert night.exit_code == 4
        assert "--record-baseline" in night.results[0].reason


def test_a_slowdown_is_confirmed_and_explained(pinned, tmp_path):
    night = pinned({"run_ms": 11.0, "driver": "0.9.9"})
    [result] = night.results
    assert (night.exit_code, result.attempts) == (1, 2)
    assert result.reason.startswith("Run time: 10.000 → 11.000 ms (+10.0%")
    assert result.changes == ("driver: 0.9.8 → 0.9.9", "layer Conv:layer: 9.000 → 10.000 ms")
    for name in ("junit.xml", "summary.md", "trend.html"):
        assert "driver: 0.9.8 → 0.9.9" in (tmp_path / "out" / name).read_text()


def test_drift_adds_up_until_the_baseline_is_moved(pinned):
    assert [pinned({"run_ms": ms}).exit_code for ms in (10.3, 10.6, 10.9)] == [0, 0, 1]
    pinned({"run_ms": 10.9}, record_baseline=True)
    assert pinned({"run_ms": 10.9}).exit_code == 0


def test_the_board_s_drift_is_told_from_a_slower_build(run, tmp_path):
    run({"run_ms": 9.75}, record_baseline=True)
    assert run({"run_ms": 10.2}).exit_code == 0
    assert run({"run_ms": 10.2, "driver": "0.9.9"}).exit_code == 4
    fake_rknn(tmp_path / "net.rknn", note="built again")
    assert run({"run_ms": 10.2}).exit_code == 0
    assert "Run time of the baseline's build" in run({"run_ms": 11.0}).results[0].reason
    fake_rknn(tmp_path / "net.rknn", note="slower")
    [result] = run({"run_ms": 9.5}).results  # a fast night, which would hide it
    assert result.outcome == "regression"
    assert result.reason.startswith("Run time: 9.500 → 9.975 ms (+5.0%")


def test_a_baseline_s_build_that_no_longer_runs_is_no_regression(run, tmp_path):
    fake_rknn(tmp_path / "net.rknn", note="obsolete")
    run(record_baseline=True)
    fake_rknn(tmp_path / "net.rknn")
    assert run({"driver": "1.0"}).exit_code == 0


def test_a_build_that_scores_nothing_is_no_baseline(run):
    [result] = run({"fault": "wrong"}, record_baseline=True).results
    assert (result.outcome, result.recorded) == ("inconclusive", False)
    assert "scores 0.00, and FP32 scores 100.00" in result.reason


def test_a_board_that_left_is_missed_until_it_is_retired(run, tmp_path):
    def outcomes(**options):
        return {result.board: result.outcome for result in run(**options).results}

    run(record_baseline=True, boards=["both"])
    assert outcomes() == {"rock": "pass", "pi": "inconclusive"}
    assert outcomes(boards=["rock"]) == {"rock": "pass"}
    with pytest.raises(InputError, match="No case misses a board named 'rock'"):
        run(retire=["rock"])
    assert outcomes(retire=["PI"]) == outcomes() == {"rock": "pass"}
    assert outcomes(boards=["pi"]) == {"pi": "pass"}
    assert outcomes()["pi"] == "inconclusive"


def test_suites_that_share_a_history_and_a_case_s_name_share_no_baseline(run, tmp_path):
    def night_of(suite, **options):
        return nightly(tmp_path / suite, tmp_path / "out", **options)

    run(record_baseline=True, boards=["both"])
    fake_rknn(tmp_path / "other.rknn", note="slower")
    (tmp_path / "other.toml").write_text(SUITE.replace("net.rknn", "other.rknn"))
    [result] = night_of("other.toml").results  # nor does it miss the first suite's other board
    assert result.outcome == "inconclusive"
    assert "suite: suite.toml → other.toml" in result.reason
    night_of("other.toml", record_baseline=True)
    for suite, ms in (("suite.toml", 10), ("other.toml", 10.5)):
        [result] = night_of(suite, boards=["rock"]).results
        assert result.outcome == "pass"
        assert result.baseline.latency["run"].ms == pytest.approx(ms)


def test_a_suite_keeps_its_baselines_in_each_checkout_of_its_repository(run, tmp_path):
    def night_in(checkout, **options):
        (tmp_path / checkout / ".git").mkdir(parents=True)
        suite = tmp_path / checkout / "suite.toml"
        suite.write_text(SUITE.replace('"net.', '"../../net.').replace('"rkmix', '"../../rkmix'))
        return nightly(suite, tmp_path / "out", **options).outcome

    run()
    night_in("0/camera", record_baseline=True)
    assert (night_in("1/camera"), night_in("1/doorbell")) == ("pass", "inconclusive")


def test_a_refused_or_stopped_night_leaves_no_green_report(pinned, tmp_path, monkeypatch):
    def shown():
        assert 'errors="1"' in (out / "junit.xml").read_text()
        assert "rkmix nightly: Inconclusive" in (out / "trend.html").read_text()
        return (out / "summary.md").read_text()

    def kill(*_):
        raise SystemExit

    out = tmp_path / "out"
    with pytest.raises(InputError):
        pinned(cases=["nett"])
    assert "no case named 'nett'" in shown()
    assert pinned().exit_code == 0
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(night_module, "prepare", kill)
        pinned()
    assert "it was stopped" in shown()
    assert pinned().exit_code == 0
    (out / "summary.md").write_text("mine")
    with pytest.raises(InputError, match="would be overwritten"):
        pinned()
    assert shown() == "mine"


@pytest.mark.parametrize(
    ("module", "name"), [(night_module, "prepare"), (case_run, "take_reading")]
)
def test_an_unexpected_error_costs_only_its_own_case(pinned, tmp_path, monkeypatch, module, name):
    other = SUITE.partition("\n")[2].replace('"net"', '"other"')
    (tmp_path / "suite.toml").write_text(SUITE + other)
    real, calls = getattr(module, name), itertools.count()
    monkeypatch.setattr(module, name, lambda *x: real(*x) if next(calls) else 1 / 0)
    failed, recorded = pinned(record_baseline=True).results
    assert (failed.outcome, "ZeroDivisionError" in failed.reason) == ("bench failure", True)
    assert History(tmp_path / "out/history.sqlite").baseline("other", recorded.setup)


def test_a_bench_that_fails_in_the_rerun_keeps_the_first_attempt(pinned, tmp_path, monkeypatch):
    real, calls = case_run.take_reading, itertools.count()

    def once(*arguments):
        if next(calls):
            raise BenchError("the board is gone")
        return real(*arguments)

    monkeypatch.setattr(case_run, "take_reading", once)
    [result] = pinned({"run_ms": 12.0}).results
    assert result.outcome == "bench failure"
    assert "gone. Before that: Not settled. Run time: 10.000 → 12.000" in result.reason
    stored = History(tmp_path / "out/history.sqlite").points("net", "rock")[-1]
    assert stored.figures[FIGURES.index("run_ms")] == 12


def test_a_slow_spell_is_cleared_by_the_rerun(pinned):
    [result] = pinned({"slow_rounds": 32}).results
    assert (result.outcome, result.attempts) == ("pass", 2)


@pytest.mark.parametrize(
    ("board", "checks"),
    [
        ({"fault": "wrong"}, {"accuracy", "class accuracy"}),
        ({"fault": "refuses"}, {"running"}),
        ({"internal_bytes": 5000}, {"internal memory"}),
        ({"softmax_on": "CPU"}, {"CPU fallbacks"}),
    ],
)
def test_other_regressions(pinned, board, checks):
    [result] = pinned(board).results
    assert result.outcome == "regression"
    assert {check.name for check in result.checks if check.verdict == "worse"} == checks


def test_a_sick_board_is_no_regression_and_sets_no_baseline(pinned):
    for record in (False, True):
        night = pinned({"fault": "sick"}, record_baseline=record)
        assert night.exit_code == 3
        assert "known model" in night.results[0].reason
    assert pinned().results[0].baseline.score == 100


def test_each_board_has_its_own_outcome_and_baseline(pinned):
    night = pinned(boards=["both", "dead"])
    assert {result.board: result.outcome for result in night.results} == {
        "rock": "pass",
        "pi": "inconclusive",
        "dead": "bench failure",
    }
    assert night.exit_code == 3


@pytest.mark.parametrize("trouble", [{"disturbed": True}, {"clocks_locked": True}])
def test_troubled_timing_is_inconclusive(pinned, monkeypatch, trouble):
    time = Pool.time
    monkeypatch.setattr(Pool, "time", lambda *call: [replace(x, **trouble) for x in time(*call)])
    assert pinned({"run_ms": 20.0}).exit_code == 4
    assert not pinned(record_baseline=True).results[0].recorded


def test_timing_stops_at_its_time_limit(pinned, tmp_path):
    (tmp_path / "suite.toml").write_text("timing_seconds = 0.001\n" + SUITE)
    [result] = pinned({"noise": 0.5}).results
    assert (result.outcome, result.reading.rounds) == ("inconclusive", 30)
    assert (
        "No baseline was recorded" in pinned({"noise": 0.9}, record_baseline=True).results[0].reason
    )


def test_other_data_or_another_deploy_mode_needs_a_new_baseline(pinned, tmp_path):
    tiny.picture(999).save(tmp_path / "val" / "0000.png")
    [result] = pinned().results
    assert (result.outcome, "Record a new baseline" in result.reason) == ("inconclusive", True)
    with (tmp_path / "rkmix.toml").open("a") as config:
        config.write('[deploy]\ncore_mask = "0_1"\n')
    assert "deploy.core_mask: 0 → 0_1" in pinned().results[0].reason


@pytest.mark.parametrize(
    ("suite", "options", "message"),
    [
        (SUITE.partition("\n")[2], {}, "--emulated"),
        (SUITE, {"emulated": True}, "simulator cannot run a .rknn"),
        (SUITE, {"emulated": True, "boards": ["rock"]}, "exclude each other"),
        (SUITE, {"boards": ["rok"]}, "Did you mean 'rock'"),
        (SUITE, {"cases": ["nett"]}, "Did you mean 'net'"),
        (SUITE.replace("net.rknn", "model.onnx"), {}, "case 'net'.*not a .rknn"),
        (SUITE.replace("net.rknn", "none"), {}, "is not a file"),
    ],
)
def test_bad_input_writes_nothing(run, tmp_path, suite, options, message):
    (tmp_path / "suite.toml").write_text(suite)
    with pytest.raises(InputError, match=message):
        run(**options)
    assert not (tmp_path / "out").exists()


def test_the_command(pinned, lab, tmp_path, monkeypatch, capsys):
    def command(*flags):
        arguments = ["suite.toml", "--out", "elsewhere", "--history", "out/history.sqlite"]
        monkeypatch.setattr(sys, "argv", ["rkmix", "nightly", *arguments, *flags])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    code, text = command("--json")
    assert (code, json.loads(text)["outcome"]) == (0, "pass")
    script(lab.folder / "rock", run_ms=12.0)
    code, text = command()
    assert (code, "net on rock: regression" in text) == (1, True)
    written = {path.name for path in (tmp_path / "elsewhere").glob("[!.]*")}
    assert written == {"junit.xml", "summary.md", "benchmark.json", "trend.html"}
    monkeypatch.setattr(Pool, "time", lambda *call: 1 / 0)
    assert command()[0] == 3
    monkeypatch.setattr(History, "add", lambda *call: 1 / 0)
    assert command() == (3, "")


def test_a_held_board_is_given_up(pinned):
    with open_bench(["rock"]):
        [result] = pinned(wait=0.2).results
    assert result.outcome == "bench failure"
    assert "gave up waiting" in result.reason


def test_no_baseline_is_recorded_on_shifted_labels(run, tmp_path):
    rows = [line.split() for line in (tmp_path / "labels.txt").read_text().splitlines()]
    (tmp_path / "labels.txt").write_text("".join(f"{x} {(int(y) + 1) % 3}\n" for x, y in rows))
    with pytest.raises(InputError, match=r"100\.0 with 1 taken from each label's class"):
        run(record_baseline=True)
