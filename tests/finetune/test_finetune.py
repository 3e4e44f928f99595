"""From a run to a tuned export, with the real toolkit."""

import hashlib
import json
import shutil
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from rich.console import Console

from rkmix.api.finetune import finetune
from rkmix.api.search import search
from rkmix.errors import InputError
from rkmix.progress import SILENT, Progress
from rkmix.quant.qat import training
from rkmix.quant.qat.data import load_training_data, with_labels
from rkmix.quant.qat.objective import Check
from rkmix.quant.qat.start import make_start
from rkmix.quant.qat.training import Limits, Trainer
from rkmix.report.finetune import render_finetune
from rkmix.search.budget import Budget
from rkmix.store.export import open_export
from rkmix.store.folder import RunFolder
from rkmix.store.results import Results
from rkmix.store.samples import Example
from rkmix.workflows.finetune.building import first_tuning
from rkmix.workflows.finetune.run import _compare
from tests.support import fragile, tiny
from tests.support.commands import rkmix_json
from tests.support.made_up_run import write_run
from tests.support.quantizing import WorkloadQuantizer
from tests.support.standin.simulated import simulated_board

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _one_thread(monkeypatch):
    """PyTorch's threads crawl on a loaded machine, and tiny models gain nothing from them."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my project")
    data = {"calibration": "calib", "validation": "val", "test": "test"}
    config = tiny.project(folder, fragile.loud_stem(), data=data)
    tiny.write_pictures(folder / "test", 6, first_seed=500)
    tiny.write_pictures(folder / "train", 40, first_seed=1000)
    shutil.copy(folder / "val" / "0003.png", folder / "train" / "renamed.png")
    shutil.copy(folder / "test" / "0501.png", folder / "train" / "other.png")
    shutil.copy(folder / "train" / "1000.png", folder / "train" / "twice.png")
    found = search(config, folder / "run", trials=3)
    workload = tiny.workload(config)
    return SimpleNamespace(folder=folder, run=folder / "run", found=found, workload=workload)


def digests(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in files}


def test_plain_int8_regains_its_loss_at_the_same_latency(job, tmp_path):
    before, out = digests(job.folder), tmp_path / "out"
    options = ("--variant", "int8", "--data", job.folder / "train", "--steps", 30)
    result = rkmix_json("finetune", job.run, "--out", out, *options)
    start, tuned = result["start"], result["tuned"]
    assert result["improved"]
    assert start["drop"] > 10
    assert max(tuned["drop"], tuned["test_drop"]) < start["drop"] / 2
    assert tuned["latency_ms"] == start["latency_ms"]
    assert [result["training"][key] for key in ("samples", "held_out", "excluded")] == [35, 5, 2]
    assert digests(job.folder) == before

    manifest, plain = open_export(out).manifest, RunFolder(job.run).trials()
    [plain] = [trial for trial in plain if trial.role == "int8"]
    assert manifest.finetuned
    assert (manifest.score, manifest.variant) == (tuned["score"], plain.variant)
    assert manifest.id != plain.id
    [untuned] = Example.beside(RunFolder(job.run).rknn(plain.id).path).outputs
    assert (np.load(out / "sample/output0.npy") != untuned).any()  # it checks the tuned weights
    assert (manifest.inputs, manifest.outputs) == (plain.compiled.inputs, plain.compiled.outputs)
    assert [path.name for path in (out / "rkmix-tuning").iterdir()] == ["checkpoint.npz"]

    with pytest.raises(InputError, match="different training data"):
        finetune(job.run, out, variant="int8")
    assert open_export(out).manifest == manifest


def test_a_result_that_is_no_better_leaves_the_starting_point(job, tmp_path, monkeypatch):
    def spoil(self, limits, threads):
        for layer in self._student.convolutions:
            layer.gain.data -= 1
        return "time"

    monkeypatch.setattr(Trainer, "train", spoil)
    result = finetune(job.run, tmp_path, budget=Budget(max_latency=job.found.pick.latency_ms))
    export = open_export(tmp_path)
    assert result.tuned.score < result.start.score == export.manifest.score
    assert result.tuned.layers_16_bit == result.start.layers_16_bit > 0
    assert result.tuned.latency_ms == result.start.latency_ms
    assert not (result.improved or export.manifest.finetuned)
    assert export.artifact.rknn.digest == RunFolder(job.run).rknn(result.start.id).digest
    console = Console(record=True, width=200)
    console.print(render_finetune(result))
    assert "holds the starting point" in console.export_text()


def test_where_only_fp16_will_do_the_nearest_mix_is_tuned(job, tmp_path):
    result = finetune(job.run, tmp_path, budget=Budget(max_latency=1000), steps=1)
    assert job.found.front[-1].role == "fp16" and result.start.id == job.found.front[-2].id
    assert result.folder and any("would pick plain FP16" in note for note in result.notes)


def test_a_latency_that_no_variant_meets_trains_nothing(job, tmp_path):
    result = finetune(job.run, tmp_path / "out", budget=Budget(max_latency=1e-6))
    assert "latency" in result.misses[0]
    assert result.folder is None
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time_limit": 0}, "--time-limit cannot be 0"),
        ({"target_drop": float("nan")}, "--target-drop cannot be nan"),
        ({"loss": "distil", "labels": "labels.txt"}, "uses no labels"),
        ({"variant": "fp16"}, "all FP16"),
        ({"variant": "nothing"}, "no variant 'nothing'"),
        ({"variant": "int8", "data": "val"}, "16 are validation or test samples"),
        ({"variant": "int8", "loss": "cross-entropy"}, r"shape \[1, classes\]"),
    ],
)
def test_bad_input_is_refused_and_leaves_nothing(job, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(job.folder)
    with pytest.raises(InputError, match=message):
        finetune(job.run, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_the_project_folder_is_never_overwritten(job):
    with pytest.raises(InputError, match="no record of writing it"):
        finetune(job.run, job.folder)


def test_changed_data_is_refused(job, tmp_path):
    [extra] = tiny.write_pictures(job.folder / "val", 1, first_seed=700)
    try:
        with pytest.raises(InputError, match="different validation data"):
            finetune(job.run, tmp_path, variant="int8")
    finally:
        extra.unlink()


def tuned_variants(job):
    return [t.variant for t in RunFolder(job.run).trials() if t.variant.base.algorithm == "tuned"]


@pytest.fixture
def new_trainer(job, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "_MIN_STEPS_BETWEEN_CHECKS", 5)
    data = load_training_data(job.workload, job.folder / "train", tmp_path / "data", SILENT)
    quantizer = WorkloadQuantizer(job.workload, None, tmp_path, RunFolder(job.run).bases)
    variant = max(tuned_variants(job), key=lambda variant: len(variant.lifted))

    def new(name="checkpoint", progress=SILENT):
        start = make_start(
            *first_tuning(quantizer, variant), quantizer.source, job.workload, variant, data, CPU
        )
        return Trainer(start, tmp_path / name, {"variant": variant.id}, progress), start.student

    return new


def test_an_interrupted_training_resumes_to_the_same_result(new_trainer):
    class Interrupt(Progress):
        calls = 0

        def advance(self, steps=1):
            self.calls += 1
            if self.calls == 7:
                raise KeyboardInterrupt

    limits = Limits(seconds=1e6, steps=20)
    unbroken, expected = new_trainer("unbroken")
    assert unbroken.train(limits) == "steps"
    assert unbroken.history.best.loss < unbroken.history.first.loss
    assert expected.stretch.any()
    with pytest.raises(KeyboardInterrupt):
        new_trainer(progress=Interrupt())[0].train(limits)
    resumed, found = new_trainer()
    assert resumed.history.steps == 7
    resumed.train(limits)
    torch.testing.assert_close(found.state_dict(), expected.state_dict())


def test_training_that_does_harm_goes_back_and_slows_down(new_trainer, monkeypatch):
    too_fast = {kind: 300 * rate for kind, rate in training._LEARNING_RATES.items()}
    monkeypatch.setattr(training, "_LEARNING_RATES", too_fast)
    trainer, student = new_trainer()
    trainer.train(Limits(seconds=1e6, steps=80))
    objective = trainer._start.objective
    assert objective.check(student, objective.data.held_out).loss <= trainer.history.first.loss
    assert trainer.history.pace < 0.1
    assert trainer.history.best.loss <= trainer.history.first.loss


@pytest.mark.parametrize(("losses", "kept"), [((0.5, 0.6), 5), ((0.6, 0.5), 10), ((1.1, 1.01), 0)])
def test_the_best_step_is_kept_with_few_held_out_samples(new_trainer, monkeypatch, losses, kept):
    checks = (Check(loss, 0) for loss in (1.0, *losses))
    monkeypatch.setattr(Trainer, "_check", lambda self: next(checks))
    trainer, _ = new_trainer()
    trainer.train(Limits(seconds=1e6, steps=10))
    assert trainer.history.best_step == kept


def test_training_stops_at_the_target_or_the_time_limit(new_trainer):
    trainer, _ = new_trainer("target")
    assert trainer.train(Limits(seconds=1e6, steps=100, target_drop=30)) == "target"
    assert trainer.history.steps < 100
    trainer, _ = new_trainer("time")
    assert trainer.train(Limits(seconds=1e-9)) == "time"
    assert trainer.history.steps == 1


def test_a_damaged_or_newer_checkpoint_is_refused(tmp_path):
    path = tmp_path / "checkpoint.npz"
    path.write_bytes(b"PK\x03\x04 cut short")
    with pytest.raises(InputError, match="is damaged"):
        training.read_checkpoint(path, {})
    np.savez(path, history=np.frombuffer(json.dumps({"version": 2}).encode(), np.uint8))
    with pytest.raises(InputError, match="has version 2"):
        training.read_checkpoint(path, {})


def test_calibration_samples_that_are_also_scored_are_not_trained_on(job, tmp_path):
    clean = job.workload
    workload = replace(clean, calibration=(*clean.calibration, *clean.validation[:3]))
    data = load_training_data(workload, None, tmp_path, SILENT)
    assert data.excluded == 3
    assert sorted(s.name for s in (*data.training, *data.held_out)) == [
        sample.name for sample in clean.calibration
    ]
    with pytest.raises(InputError, match="--labels"):
        with_labels(data, workload, None, 4)


@pytest.mark.full
def test_cross_entropy_learns_the_labels(tmp_path):
    config = tiny.classifier(tmp_path)
    pictures = tiny.write_pictures(tmp_path / "train", 24, first_seed=1000)
    (tmp_path / "train.txt").write_text("".join(f"{path.name} 2\n" for path in pictures))
    search(config, tmp_path / "run", trials=1)
    options = {"data": tmp_path / "train", "labels": tmp_path / "train.txt", "steps": 50}
    found = finetune(tmp_path / "run", tmp_path / "out", variant="int8", **options).training
    assert found.loss == "cross-entropy"
    assert found.best_loss < 0.9 * found.first_loss


def attention(folder):
    return tiny.project(folder, fragile.attention())


@pytest.mark.full
@pytest.mark.parametrize("project", [tiny.segmenter, tiny.detector, tiny.token_model, attention])
def test_other_kinds_of_model_keep_their_layers(project, tmp_path):
    fastest = search(project(tmp_path), tmp_path / "run", trials=1).front[0]
    result = finetune(tmp_path / "run", tmp_path / "out", variant=fastest.id, steps=20)
    assert result.tuned.latency_ms == fastest.latency_ms
    assert result.tuned.score > fastest.score - 15
    kept = result.tuned if result.improved else result.start
    assert open_export(tmp_path / "out").manifest.id == kept.id
    assert result.improved == (result.start.expected_drop - result.tuned.expected_drop >= 0.01)


@pytest.mark.full
def test_a_run_from_a_board_is_measured_on_a_board(tmp_path, monkeypatch):
    config, run = tiny.project(tmp_path, fragile.loud_stem()), tmp_path / "run"

    @contextmanager
    def board(name):
        """A new one for each command: it remembers where it first saw a build's recipe."""
        (tmp_path / name).mkdir()
        with simulated_board(tmp_path / name, layer_ms=lambda row: 0.1) as bench_file:
            monkeypatch.setenv("RKMIX_BENCH", str(bench_file))
            yield

    with board("searching"):
        search(config, run, boards=["simulated"], trials=1)
    with board("tuning"):
        with pytest.raises(InputError, match="Add --board simulated"):
            finetune(run, tmp_path / "out", variant="int8")
        result = finetune(run, tmp_path / "out", variant="int8", boards=["simulated"], steps=5)
    assert (result.tuned.accuracy_source, result.tuned.latency_source) == ("board", "measured")
    assert result.improved
    assert result.tuned.latency_ms == pytest.approx(result.start.latency_ms, rel=0.05)


def test_a_start_that_labels_do_not_improve_keeps_its_expected_drop(tmp_path):
    run, pick = write_run(tmp_path, list("abcdef"))
    done = Results(run.info(), run.trials()).complete
    results = Results(
        run.info(), [replace(t, accuracy=replace(t.accuracy, output_loss=0.02)) for t in done]
    )
    start = results.trials[pick]
    after, improved = _compare(results, start, replace(start, id="tuned"), "cross-entropy")
    assert not improved
    assert after.estimate(start) == results.estimate(start)
    assert after.estimate(start).points != start.accuracy.drop.points
