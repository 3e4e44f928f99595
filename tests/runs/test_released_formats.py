"""Records as each released version wrote them. Add a folder for a new version; never edit one."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from pydantic_core import to_json

from rkmix.api.report import report
from rkmix.bench.ledger import IssuedCredentials
from rkmix.bench.registry import Board, load_bench
from rkmix.core.files import Blob
from rkmix.core.formats import load_record
from rkmix.core.outputs import Outputs
from rkmix.core.variant import Base, Variant
from rkmix.cost.store import load_profile
from rkmix.errors import InputError
from rkmix.graph.fused_model import FusedModel
from rkmix.inputs.config import load_config
from rkmix.quant.qat.training import read_checkpoint
from rkmix.search.budget import Budget
from rkmix.store.export import Manifest
from rkmix.store.folder import PROFILE_FILE, RunFolder
from rkmix.store.history import History
from rkmix.store.nights import Setup
from rkmix.store.results import Results
from rkmix.store.samples import SAMPLES_FILE, SampleResults
from rkmix.toolkit.bases import BaseStore
from rkmix.toolkit.step_data import read_data
from rkmix.toolkit.steps import RECIPE_FILES
from rkmix.workflows.analyze.findings import Analysis
from rkmix.workflows.nightly.suite import load_suite
from rkmix_agent.deploy_mode import DeployMode

RELEASED = Path(__file__).parent / "released"


@pytest.fixture(params=sorted(RELEASED.iterdir()), ids=lambda folder: folder.name)
def folder(request, tmp_path):
    """A copy, since opening a file may migrate it."""
    return shutil.copytree(request.param, tmp_path / "released")


@pytest.fixture
def first(tmp_path):
    """For the formats that are still at version 1."""
    return shutil.copytree(RELEASED / "1", tmp_path / "first")


def test_a_released_run_still_gives_the_pick_that_was_exported(folder):
    run, manifest = (
        RunFolder(folder / "run"),
        load_record(folder / "export/manifest.json", Manifest),
    )
    results = Results(run.info(), run.trials())
    picked = results.trials[results.pick(Budget()).point.id]
    stored = json.loads((folder / "export/manifest.json").read_text())["figures"]
    estimated = ("expected_drop", "drop_bound")  # these follow the estimator, which may change
    measured = {key: value for key, value in stored.items() if key not in estimated}
    assert holds(json.loads(to_json(results.figures(picked))), measured)
    # Ids and folder names are hashes of the variant, so a new field must not change them.
    assert picked.variant.id == manifest.id
    assert run.bases.tuning(run.plan().problem.base).ranges
    assert load_profile(run.path / PROFILE_FILE).target == manifest.target


def test_released_settings_keep_their_meaning(folder, first):
    config, [case] = load_config(folder), load_suite(folder / "suite.toml")
    assert (config.metric.kind, config.deploy.outputs, config.search.trials) == ("top1", "raw", 1)
    assert (case.boards, case.tolerances.latency_percent) == (("nightly",), 3)
    [board] = load_bench(first / "bench.toml").resolve(case.boards)
    assert (board.name, board.identity, board.power_sensor) == ("rock", "board-1", "ina226")


@pytest.mark.parametrize("version", ["2", "3"])
def test_what_version_2_added_opens_whole(version):
    folder = RELEASED / version
    run = RunFolder(folder / "run")
    records = {"export/manifest.json": load_record(folder / "export/manifest.json", Manifest)}
    records |= {f"run/trials/{trial.id}/trial.json": trial for trial in run.trials()}
    for name, record in (records | {"run/run.json": run.info()}).items():
        stored, opened = json.loads((folder / name).read_text()), json.loads(to_json(record))
        assert holds(opened, stored), name
    for trial in run.trials():
        results = SampleResults.load(run.trial_folder(trial.id) / SAMPLES_FILE)
        assert results.output_loss == pytest.approx(trial.accuracy.output_loss)
    config, [case] = load_config(folder), load_suite(folder / "suite.toml")
    assert not (config.data.sanity_check or config.search.split)
    assert case.tolerances.drift_percent == 6


@pytest.mark.parametrize("version", ["2", "3"])
def test_a_released_trial_keeps_its_recipe_with_or_without_a_mean_shift(version):
    run = RunFolder(RELEASED / version / "run")
    for trial in run.trials():
        assert run.bases.digest(trial.variant) == trial.digests["recipe"]
        shifts = run.bases.variant_tuning(trial.variant).mean_shift
        assert bool(shifts) == (version == "3" and trial.role == "search")


def test_a_released_tuning_gives_the_recipe_that_its_release_wrote(tmp_path):
    """It has a level, kept sums and a dead channel. Sums differ in their last bits by the CPU."""
    folder, variant = RELEASED / "2" / "tuned", Variant(Base(algorithm="tuned"))
    now = FusedModel(BaseStore(folder / "bases").write_recipe(variant, tmp_path))
    then = FusedModel({role: Blob.of(folder / "recipe" / x) for role, x in RECIPE_FILES.items()})
    assert now.cfg == then.cfg
    for name, values in then.graph.constants.items():
        assert now.graph.constants[name] == pytest.approx(values, rel=1e-4, abs=1e-7), name
    grids = read_data(now)["quant_tab"]
    for name, grid in read_data(then)["quant_tab"].items():
        assert grids[name]["scale"] == pytest.approx(grid["scale"], rel=1e-4), name
        assert grids[name]["zero_point"] == grid["zero_point"], name


def holds(opened, stored):
    """A later version may add fields, at any depth."""
    if isinstance(stored, dict):
        return all(key in opened and holds(opened[key], stored[key]) for key in stored)
    if isinstance(stored, list):
        return len(opened) == len(stored) and all(map(holds, opened, stored))
    return opened == stored


def test_a_released_analysis_opens_whole(first):
    stored = json.loads((first / "analysis.json").read_text())
    opened = json.loads(to_json(load_record(first / "analysis.json", Analysis)))
    assert stored["averaging"]["layers"]
    assert all(opened[key] == value for key, value in stored.items() if key != "version")
    assert stored["layers"][-1]["name"] in report(first).path.read_text()


def test_a_released_history_still_holds_its_nights_and_baseline(folder):
    history = History(folder / "history.sqlite")
    recorded, later = history.points("stored", "emulated")
    assert (recorded.recorded, later.outcome, later.baseline) == (True, "pass", recorded.figures)
    setup = Setup("emulated", "rk3588", "simulator", "modelled", False, DeployMode(outputs="raw"))
    baseline = history.baseline("stored", replace(setup, suite="suite.toml"))
    assert (baseline.reading.score, len(baseline.tallies)) == (recorded.figures[0], 8)


def test_a_released_ledger_still_says_what_was_withdrawn_and_who_knows(first):
    ledger = IssuedCredentials(first / "bench.toml")
    stored = json.loads((first / "bench.credentials/issued.json").read_text())
    assert holds(json.loads(to_json(ledger.grants())), stored["grants"])
    # Agents hold these subjects, so they must not change.
    assert [grant.subject for grant in ledger.withdrawn()] == ["id:b4ef77288acc", "holder:ada"]
    boards = Board("rock", "rock:1", identity="rock-55b3a3bf"), Board("pi", "pi:1")
    assert [ledger.withdrawn()[0].is_pending_on(board) for board in boards] == [False, True]


def test_a_released_record_of_outputs_still_tells_an_edited_file(first):
    outputs = Outputs(first / "written", "table.txt")
    outputs.check(["table.txt"])
    (first / "written/table.txt").write_text("mine")
    with pytest.raises(InputError, match="has changed since"):
        outputs.check(["table.txt"])


def test_a_released_checkpoint_opens(first):
    history, tensors = read_checkpoint(first / "checkpoint.npz", {})
    assert history.steps == 3 and tensors["student:convolutions.0.change"].any()


@pytest.mark.parametrize(
    ("change", "message"), [({"version": 99}, "Upgrade rkmix"), ({"reference": 1}, "damaged")]
)
def test_a_newer_or_damaged_record_is_refused_with_the_remedy(tmp_path, change, message):
    shutil.copytree(RELEASED / "1/run", tmp_path, dirs_exist_ok=True)
    record = json.loads((tmp_path / "run.json").read_text())
    (tmp_path / "run.json").write_text(json.dumps(record | change))
    with pytest.raises(InputError, match=message):
        RunFolder(tmp_path).info()
