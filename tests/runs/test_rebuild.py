"""`rebuild`, `diff` and `search --start-from`, with the real toolkit."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.numpy_helper import from_array, to_array
from typer.testing import CliRunner

from rkmix.api.diff import diff
from rkmix.api.export import export
from rkmix.api.nightly import nightly
from rkmix.api.rebuild import rebuild
from rkmix.api.search import search
from rkmix.cli.app import build_app
from rkmix.errors import InputError
from rkmix.graph.fused_model import FusedModel
from rkmix.graph.units import UnitGraph
from rkmix.search.budget import Budget
from rkmix.store.export import open_export
from rkmix.store.folder import RunFolder
from rkmix.workflows.rebuilding import carry_over
from tests.support import fragile, tiny
from tests.support.standin.simulated import simulated_board

MANUAL = (Path(__file__).parents[2] / "docs/rebuild.md").read_text()
BUDGET = Budget(max_drop=3)


def example(language):
    return re.search(rf"```{language}\n(.*?)```", MANUAL, re.DOTALL)[1]


def invoke(*words):
    return CliRunner().invoke(build_app(), list(map(str, words)))


def open_sized(model):
    for value in (*model.graph.input, *model.graph.output):
        for axis in (0, 2, 3):
            value.type.tensor_type.shape.dim[axis].dim_param = f"{value.name}{axis}"
    del model.graph.value_info[:]
    return model


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """An export, and what the manual's commands make of it."""
    folder = tmp_path_factory.mktemp("my project")
    settings = {"trials": 3, "placement": False, "split": False, "levelling": False}
    config = tiny.project(folder, fragile.loud_stem(), samples=12, search=settings)
    search(config, folder / "run", budget=BUDGET)
    export(folder / "run", folder / "export")
    model, random = fragile.loud_stem(), np.random.default_rng(1)
    for each in model.graph.initializer:
        weights = to_array(each) * random.uniform(0.9, 1.1, each.dims)
        each.CopyFrom(from_array(weights.astype(np.float32), each.name))
    onnx.save(model, folder / "retrained.onnx")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for line in example("sh").splitlines():
            done = invoke(*shlex.split(line)[1:])
            assert done.exit_code == 0, (done.output, done.exception)
    return folder


@pytest.fixture
def edited(project, tmp_path):
    """A copy of the export with another manifest."""

    def edited(**changes):
        copy = shutil.copytree(project / "export", tmp_path / "copy", dirs_exist_ok=True)
        manifest = json.loads((copy / "manifest.json").read_text())
        (copy / "manifest.json").write_text(json.dumps(manifest | changes))
        return copy

    return edited


def test_new_weights_get_the_old_choices_and_a_whole_export(project):
    old, new = open_export(project / "export"), open_export(project / "retrained")
    assert "stem" in old.manifest.variant.lifted
    assert (new.manifest.variant, new.manifest.budget) == (old.manifest.variant, BUDGET)
    assert new.manifest.evidence == old.manifest.evidence != ()
    assert new.manifest.hashes["model"] != old.manifest.hashes["model"]
    assert new.manifest.latency_ms == old.manifest.latency_ms and new.manifest.figures.drop < 3
    assert new.config.model.path == str(project / "retrained.onnx")
    names = [{x.relative_to(of.folder) for x in of.folder.rglob("*")} for of in (old, new)]
    assert names[0] == names[1]


def test_without_labels_two_models_scores_are_not_compared(project):
    result = diff(project / "export", project / "retrained")
    assert result.score_change is None and "its own FP32" in result.notes[0]
    assert (result.cost_changes["latency_ms"], result.layers) == (0, ())
    assert [each.name for each in result.settings] == ["model"]


def test_two_variants_are_paired_and_their_layers_listed(project, tmp_path):
    plain = export(project / "run", tmp_path, variant="int8").pick
    result = diff(tmp_path, project / "run")
    low, high = result.score_interval
    assert result.b.figures.id == open_export(project / "export").manifest.id
    assert 0 < low < result.score_change == result.b.figures.score - plain.score < high
    assert any((x.a, x.b) == ("INT8 on NPU", "FLOAT16 on NPU") for x in result.layers)
    assert diff(tmp_path, tmp_path).score_change == 0
    assert "rkmix diff" in str(invoke("compare", project / "run", tmp_path).exception)


def test_figures_from_different_sources_are_not_compared(project, edited):
    result = diff(project / "export", edited(accuracy_source="board", latency_source="measured"))
    assert (result.score_change, result.cost_changes, len(result.notes)) == (None, {}, 2)
    older = diff(project / "export", edited(jackknife=[]))
    assert (older.score_change, older.score_interval) == (0, None)


def test_renamed_layers_are_matched_and_another_graph_is_located(project):
    old = open_export(project / "export")
    units = FusedModel(old.artifact.recipe).units.units
    renamed = UnitGraph(tuple(replace(x, name=f"new {x.name}") for x in units), ())
    assert "new stem" in carry_over(old, renamed).variant.lifted
    shorter = UnitGraph(tuple(x for x in units if x.name != "stem"), ())
    choices = carry_over(old, shorter)
    assert choices.lost == ("stem",)
    assert re.search("differ after .*the export has .* 'stem'.*has nothing", choices.difference)


def test_a_rebuild_that_lost_a_lifted_layer_costs_the_night_only_that_case(project, tmp_path):
    config = tiny.project(tmp_path, tiny.classifier_model(), samples=4)
    (tmp_path / "suite.toml").write_text(
        f'cases = [{{name = "lost", export = "{project}/export", config = "{config}", '
        f'rebuild = true}}, {{name = "stored", export = "{project}/export"}}]'
    )
    night = nightly(tmp_path / "suite.toml", tmp_path / "out", emulated=True, record_baseline=True)
    lost, stored = night.results
    assert (night.exit_code, lost.outcome, stored.recorded) == (3, "bench failure", True)
    assert re.search("no longer has it.*--start-from", lost.reason)


def test_bad_input_is_refused(project, edited, tmp_path):
    old, out = project / "export", tmp_path / "out"
    for arguments, options, message in [
        ((old, old), {}, "the export itself"),
        ((edited(finetuned=True), out), {}, "fine-tuned"),
        ((project / "run", out), {}, "rkmix export"),
        ((old, out), {"target": "rk3399"}, "not a supported chip"),
        ((old, out), {"shapes": [[1], [2]]}, "one --shape for each input"),
    ]:
        with pytest.raises(InputError, match=message):
            rebuild(*arguments, **options)
    with pytest.raises(InputError, match="neither an export nor a run"):
        diff(old, out)
    assert not out.exists()


@pytest.mark.full
def test_the_manual_s_program(project):
    done = subprocess.run(
        [sys.executable, "-c", example("python")], cwd=project, capture_output=True, text=True
    )
    assert done.stdout.splitlines() == ["FP32: 100.0 -> 100.0", "None None 0.0"], done.stderr


@pytest.mark.full
def test_on_a_board_the_same_weights_score_as_before(project, tmp_path, monkeypatch):
    with simulated_board(tmp_path, lambda row: 0.1) as bench_file:
        monkeypatch.setenv("RKMIX_BENCH", str(bench_file))
        result = rebuild(project / "export", tmp_path / "out", boards=["simulated"])
    old, new = result.old, result.new
    assert (new.accuracy_source, new.latency_source) == ("board", "measured")
    assert (new.score, new.drop_bound) == pytest.approx((old.score, old.drop_bound), abs=0.01)


@pytest.mark.full
def test_another_shape_batch_and_chip(project, tmp_path):
    onnx.save(open_sized(fragile.loud_stem()), tmp_path / "open.onnx")
    options = {"model": tmp_path / "open.onnx", "shapes": [(2, 3, 48, 48)], "target": "rk3576"}
    result = rebuild(project / "export", tmp_path / "out", **options)
    manifest = open_export(result.folder).manifest
    assert (manifest.target, manifest.batch) == ("rk3576", 2)
    assert manifest.inputs[0].shape == (2, 3, 48, 48)
    assert result.new.layers_16_bit == result.old.layers_16_bit


@pytest.mark.full
def test_choices_that_miss_the_budget_start_a_search(project, tmp_path):
    export(project / "run", tmp_path / "int8", variant="int8")
    done = invoke(
        "rebuild", tmp_path / "int8", "--out", tmp_path / "out", "--max-drop", 3, "--json"
    )
    result = json.loads(done.stdout)
    assert (done.exit_code, result["folder"]) == (1, None)
    assert not (tmp_path / "out/model.rknn").exists()
    words = result["search"][1:]
    words[words.index("--start-from") + 1] = project / "export"
    assert invoke(*words).exit_code == 0
    first = next(t for t in RunFolder(tmp_path / "out/run").trials() if t.role == "search")
    assert first.variant == open_export(project / "export").manifest.variant
