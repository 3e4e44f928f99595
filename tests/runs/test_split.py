"""Variants that end on the CPU, through the real toolkit."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest

from rkmix.api.diff import diff
from rkmix.api.export import export
from rkmix.api.finetune import finetune
from rkmix.api.nightly import nightly
from rkmix.api.rebuild import rebuild
from rkmix.api.search import search
from rkmix.core.variant import Variant
from rkmix.cost.store import load_profile
from rkmix.errors import InputError
from rkmix.inputs.config import load_config
from rkmix.search.budget import Budget
from rkmix.store.export import open_export
from rkmix.store.folder import PROFILE_FILE, RunFolder
from rkmix.workflows.search import splitting
from rkmix_agent.metrics.yolo import decode_yolo
from tests.support import splittable, tiny
from tests.support.standin.simulated import simulated_board

VALUES = {"output0": "values"}  # an untrained detector has no objects to judge it by
SIMULATE = """
import numpy as np
from rknn.api import RKNN
rknn = RKNN()
assert not rknn.hybrid_quantization_step2("model.model", "model.data", "model.quantization.cfg")
assert not rknn.init_runtime()
np.savez("maps.npz", *rknn.inference([np.load("picture.npy")]))
"""


def searched(folder, model, budget=None, **tables):
    config = tiny.project(folder, model, samples=8, **tables)
    found = search(config, folder / "run", budget=budget)
    export(found.run, folder / "export", split=True)
    return SimpleNamespace(
        folder=folder, config=config, found=found, export=open_export(folder / "export")
    )


def run_tail(exported, maps):
    tail = onnxruntime.InferenceSession(exported.folder / "tail.onnx")
    return tail.run(None, dict(zip((each.name for each in tail.get_inputs()), maps, strict=True)))


def pipeline(job, folder):
    """With the bare toolkit and onnxruntime: the NPU's outputs, the tail's, and the source's."""
    pixels = np.asarray(tiny.picture(0))[None]
    np.save(shutil.copytree(job.export.folder / "recipe", folder) / "picture.npy", pixels)
    subprocess.run([sys.executable, "-c", SIMULATE], cwd=folder, check=True, capture_output=True)
    maps = list(np.load(folder / "maps.npz").values())
    feed = ((pixels - tiny.MEAN) / tiny.STD).transpose(0, 3, 1, 2).astype(np.float32)
    source = onnxruntime.InferenceSession(job.folder / "model.onnx").run(None, {"input": feed})
    return maps, run_tail(job.export, maps), source


def assert_heads_decode_alike(exported, maps):
    own, theirs = (
        decode_yolo(x, (tiny.SIZE,) * 2, "yolov8") for x in (maps, run_tail(exported, maps))
    )
    assert np.allclose(own.boxes, theirs.boxes, atol=1e-3)
    assert np.allclose(own.class_scores, theirs.class_scores)
    assert np.allclose(own.extras, theirs.extras)


@pytest.fixture(scope="module")
def yolo(tmp_path_factory):
    return searched(tmp_path_factory.mktemp("yolo"), splittable.yolo(), agreement=VALUES)


@pytest.mark.full
def test_a_rebuild_keeps_the_split(yolo, tmp_path):
    result = rebuild(yolo.export.folder, tmp_path)
    rebuilt = open_export(tmp_path)
    assert rebuilt.manifest.variant == yolo.export.manifest.variant
    assert not any("graphs differ" in note for note in result.notes)
    assert rebuilt.artifact.tail.digest == yolo.export.artifact.tail.digest
    assert result.new.score == pytest.approx(result.old.score)


@pytest.mark.full
def test_a_rebuild_whose_boxes_are_decoded_otherwise_needs_its_tail(yolo, tmp_path):
    model = splittable.yolo()
    [strides] = (x for x in model.graph.initializer if x.dims == [1, splittable.POSITIONS])
    doubled = 2 * onnx.numpy_helper.to_array(strides)
    strides.CopyFrom(onnx.numpy_helper.from_array(doubled, strides.name))
    onnx.save(model, tmp_path / "new.onnx")
    result = rebuild(yolo.export.folder, tmp_path / "out", model=tmp_path / "new.onnx")
    assert open_export(result.folder).manifest.split.heads == ""
    assert any("need tail.onnx" in note for note in result.notes)


def test_no_split_keeps_in_int8_a_layer_that_the_user_lifts(yolo, monkeypatch):
    run, config = RunFolder(yolo.found.run), load_config(yolo.config)
    plan, profile = run.plan(), load_profile(run.path / PROFILE_FILE)
    known = [SimpleNamespace(variant=Variant(), latency_ms=1, drop=0)]
    monkeypatch.setattr(splitting, "search_splits", lambda whole, costs, cuts, *_: cuts)

    def cuts(**changes):
        changed = replace(plan, problem=replace(plan.problem, **changes))
        how = profile, config.search, config.deploy.mode, Budget(max_latency=1)
        return list(splitting.split_rounds(changed, run.bases, known, *how))

    [heads] = cuts()
    others = cuts(forced=heads.tensors[:1])
    assert heads.heads == "yolov8" and others and not any(cut.heads for cut in others)
    forced = heads.tensors[0], others[0].tensors[0]
    assert others[0] in cuts(forced=forced)
    assert others[0] not in cuts(forced=forced, pinned=("input",))  # by keep_io_dtypes


def test_the_stages_of_a_diff_add_up(yolo):
    changes = diff(yolo.found.run, yolo.export.folder).cost_changes
    stages = (changes[f"{stage}_ms"] for stage in ("input", "run", "output", "tail"))
    assert changes["tail_ms"] > 0 and sum(stages) == pytest.approx(changes["latency_ms"])


def test_the_search_says_what_a_split_saves(yolo):
    found, [split] = yolo.found, yolo.found.splits
    assert not any(row.split for row in (found.pick, *found.front))
    stages = split.input_ms + split.run_ms + split.output_ms + split.tail_ms
    assert split.tail_ms > 0 and split.latency_ms == pytest.approx(stages)
    saved = f"saves {found.pick.latency_ms - split.latency_ms:.2f} ms"
    assert [note for note in found.notes if saved in note and "export --split" in note]
    assert f"--split --variant {split.id}" in found.report.read_text()


def test_only_an_export_that_asks_for_it_is_split(yolo, tmp_path):
    [split] = yolo.found.splits
    assert export(yolo.found.run, tmp_path, split=True).pick.id == split.id
    assert export(yolo.found.run, tmp_path).pick.id == yolo.found.pick.id
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert [each["name"] for each in manifest["outputs"]] == ["output0"]
    assert manifest["split"] is None and not (tmp_path / "tail.onnx").exists()
    with pytest.raises(InputError, match="Add --split"):
        export(yolo.found.run, tmp_path, variant=split.id)


def test_a_yolo_is_cut_as_the_model_zoo_cuts_it(yolo, tmp_path):
    manifest = yolo.export.manifest
    assert manifest.split.heads == "yolov8"
    assert [(each.shape, each.dtype) for each in manifest.outputs] == [
        ((1, channels, side, side), "int8")
        for side in splittable.SIDES
        for channels in (64, splittable.CLASSES, 1)
    ]
    maps, [finished], [source] = pipeline(yolo, tmp_path / "recipe")
    assert np.abs(finished - source)[0, :4].mean() < 0.1  # pixels
    assert np.abs(finished - source)[0, 4:].max() < 0.05
    assert_heads_decode_alike(yolo.export, maps)
    for index, own in enumerate(maps):  # the same picture is the export's sample
        np.testing.assert_array_equal(
            np.load(yolo.export.folder / f"sample/output{index}.npy"), own
        )
    for scores, total in zip(maps[1::3], maps[2::3], strict=True):
        assert np.allclose(total, scores.sum(axis=1).clip(0, 1), atol=1 / 255)


def test_a_night_scores_and_times_the_whole_pipeline(yolo, tmp_path):
    suite = tmp_path / "suite.toml"
    suite.write_text(f"cases = [{{name = 'split', export = '{yolo.export.folder}'}}]")
    [result] = nightly(suite, tmp_path / "out", emulated=True, record_baseline=True).results
    assert result.reading.score == pytest.approx(yolo.export.manifest.score)
    assert result.reading.latency["total"].ms == pytest.approx(yolo.export.manifest.latency_ms)


@pytest.mark.full
def test_a_resumed_search_builds_nothing(yolo):
    again = search(yolo.config, yolo.found.run)
    assert (again.builds, again.splits) == (0, yolo.found.splits)


@pytest.mark.full
def test_tuning_keeps_the_layout_and_the_decoding(yolo, tmp_path):
    result = finetune(yolo.found.run, tmp_path, split=True, steps=4)
    assert result.start.split and result.tuned.split and result.tuned.drop < 1
    tuned, random = open_export(tmp_path), np.random.default_rng(0)
    assert tuned.manifest.outputs == yolo.export.manifest.outputs
    maps = [random.random(each.shape, np.float32) for each in tuned.manifest.outputs]
    assert_heads_decode_alike(tuned, maps)


@pytest.mark.full
def test_masks_follow_each_scale_and_prototypes_come_last(tmp_path):
    job = searched(tmp_path, splittable.yolo(masks=8), agreement=VALUES)
    assert [each.shape[1] for each in job.export.manifest.outputs] == [64, 64, 1, 8] * 3 + [8]
    assert_heads_decode_alike(job.export, pipeline(job, tmp_path / "recipe")[0])


FREE_HEADS = [(1, n, side, side) for side in splittable.SIDES for n in (64, splittable.CLASSES, 1)]
JOINED_HEADS = [(1, 64 + splittable.CLASSES, side, side) for side in splittable.SIDES]


@pytest.mark.parametrize(
    ("form", "heads", "shapes"),
    [
        ("oriented", "yolov8-obb", [*JOINED_HEADS, (1, 1, splittable.POSITIONS)]),
        pytest.param("corners", "yolov8", FREE_HEADS, marks=pytest.mark.full),
        pytest.param("end-to-end", "yolov8", FREE_HEADS, marks=pytest.mark.full),
        pytest.param(
            "anchors",
            "yolov5",
            [(1, 3 * (5 + tiny.CLASSES), side, side) for side in splittable.SIDES],
            marks=pytest.mark.full,
        ),
    ],
)
def test_other_heads_are_cut_as_the_model_zoo_cuts_them(tmp_path, form, heads, shapes):
    """With no rewrite, so the NPU's part needs its sigmoids added."""
    model = splittable.anchored_yolo() if form == "anchors" else splittable.yolo(form=form)
    settings = {"rewrites": [], "trials": 1}
    job = searched(tmp_path, model, Budget(max_drop=100), agreement=VALUES, search=settings)
    manifest = job.export.manifest
    assert manifest.split.heads == heads
    assert [(each.shape, each.dtype) for each in manifest.outputs] == [(x, "int8") for x in shapes]
    maps, [finished], [source] = pipeline(job, tmp_path / "recipe")
    for values, stated in zip(maps, manifest.outputs, strict=True):  # as C code reads raw buffers
        steps = values / stated.scale + stated.zero_point
        # The toolkit rounds a sigmoid's range of nearly 1 up to it.
        assert np.allclose(steps, steps.round().clip(-128, 127), atol=0.1)
    if form == "end-to-end":  # like scores change places
        finished, source = finished[..., 4], source[..., 4]
    assert np.linalg.norm(finished - source) < 0.05 * np.linalg.norm(source)


@pytest.mark.full
def test_a_board_times_the_tail(tmp_path, monkeypatch):
    config = tiny.project(tmp_path, splittable.yolo(), samples=8, agreement=VALUES)
    with simulated_board(tmp_path, lambda row: 0.1 if "Conv" in row.op else 1) as bench_file:
        monkeypatch.setenv("RKMIX_BENCH", str(bench_file))
        found = search(config, tmp_path / "run", boards=["simulated"])
    trial = next(trial for trial in RunFolder(found.run).trials() if trial.variant.split)
    assert trial.variant.heads and trial.timing.source == "measured"
    assert trial.timing.tail_ms > 0 and trial.timing.rounds[0].tail_ms


@pytest.mark.full
def test_a_model_that_is_no_detector_is_cut_before_its_softmax(tmp_path):
    job = searched(tmp_path, splittable.wide_softmax(), Budget(max_drop=3))
    assert not job.export.manifest.split.heads
    assert (
        "Softmax" not in (job.export.folder / "layers.txt").read_text().partition("Layer Info")[2]
    )
    _, [finished], [source] = pipeline(job, tmp_path / "recipe")
    assert np.allclose(finished, source, rtol=0.2)


def test_a_model_that_ends_in_nms_is_scored_timed_and_exported_with_it(tmp_path):
    metric = {"kind": "map", "decoder": "end-to-end"}
    (tmp_path / "hand.cfg").write_text("custom_quantize_layers: {}")
    settings = {"trials": 1, "baseline": "hand.cfg"}
    loose = Budget(max_drop=20)  # near ties among untrained scores change what NMS keeps
    job = searched(tmp_path, splittable.with_nms(), loose, metric=metric, search=settings)
    assert not job.found.failed_trials
    assert job.found.own_build.timing.total.p50 == job.found.baselines[0].latency_ms
    assert job.found.reference_score == pytest.approx(100)
    assert job.found.pick.score > 80 and job.found.pick.tail_ms > 0
    with pytest.raises(InputError, match="Add --split"):
        export(job.found.run, tmp_path / "whole")
    _, [finished], [source] = pipeline(job, tmp_path / "recipe")
    assert 0 < finished.shape[1] < 64 and finished.shape[2] == 6
    assert finished[0, 0, 4] == pytest.approx(source[0, 0, 4], abs=0.05)  # the best score


def test_an_ending_s_samples_are_told_apart_by_name(tmp_path):
    metric = {"kind": "map", "decoder": "end-to-end"}
    data = {"calibration": "calib", "validation": "val", "test": "test"}
    config = tiny.project(tmp_path, splittable.with_nms(), 2, metric=metric, data=data)
    tiny.write_pictures(tmp_path / "test", 2)
    with pytest.raises(InputError, match="both have a sample named"):
        tiny.workload(config)
