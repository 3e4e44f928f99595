"""An export's Python and C programs, against what was scored and against each other."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import PIL
import pytest
import yaml
from PIL import Image

from rkmix.api.init import init
from rkmix.inputs.images import read_picture
from rkmix.inputs.usage import describe_usage
from rkmix.store.export import Split
from rkmix_agent.metrics import create_metric
from rkmix_agent.metrics.masks import mask_areas
from tests.support import splittable, tiny, yolos
from tests.support.exports import Programs
from tests.support.standin.board import StandInBoard

ODD_NAMES = ['a "b" \\ */ ??/ %s', "żółw\n", "c", "d"]
full = pytest.mark.full


@pytest.fixture
def board(tmp_path):
    return StandInBoard(tmp_path / "board")


def yolo_workload(folder, task="detect", form="plain"):
    model = yolos.yolo(task, form)
    model.metadata_props.add(key="stride", value="4")
    onnx.save(model, folder / "model.onnx")
    tiny.write_pictures(folder / "val", 3)
    return tiny.workload(init(folder / "model.onnx", folder).path)


def heads_model(*channels, scales=(1, 2), sums=False):
    """At each scale, a map for each count of channels."""
    graph = tiny.Graph()
    features = graph.backbone(graph.input("input", (1, 3, tiny.SIZE, tiny.SIZE)))
    maps = []
    for scale in scales:
        x = graph.op("MaxPool", features, kernel_shape=[scale] * 2, strides=[scale] * 2)
        maps += [graph.op("Sigmoid", graph.conv(x, 8, count, kernel=1)) for count in channels]
        maps += [graph.op("ReduceSum", maps[-1], [1])] if sums else []
    return graph.model(*maps)


def assert_boxes_are_the_scored_ones(programs, capsys, folder):
    """On a picture that is 5 times the input's width and half as high, so it is letterboxed."""
    tiny.picture(0, 160, 80).save(folder / "wide.png")
    rows = programs.rows(capsys, folder / "wide.png", "--min-score", "0.001")
    found = create_metric(programs.workload.metric).detect(
        programs.outputs, np.array([0, 8, 32, 24])
    )
    assert len(rows) > 3 and [row["class"] for row in rows] == found.classes.tolist()
    boxes = (found.boxes - (0, 8, 0, 8)) * 5
    np.testing.assert_allclose([row["box"] for row in rows], boxes, atol=1e-3)
    sure = programs.rows(capsys, folder / "wide.png", "--min-score", str(rows[2]["score"] - 1e-6))
    assert len(sure) >= 3 and sure == rows[: len(sure)]
    assert programs.python(capsys, folder / "wide.png", "--draw", folder / "drawn.png")[0] == 0
    drawn, plain = (np.asarray(Image.open(folder / name)) for name in ("drawn.png", "wide.png"))
    assert drawn.shape == plain.shape and (drawn != plain).any()
    assert programs.c("--check")[0] == programs.python(capsys, "--check")[0] == 0
    return rows


@pytest.mark.parametrize(
    ("task", "form"),
    [
        ("segment", "plain"),
        ("pose", "end-to-end"),
        ("obb", "plain"),
        ("detect", "anchors"),
        pytest.param("pose", "plain", marks=full),
        pytest.param("obb", "end-to-end", marks=full),
        pytest.param("segment", "end-to-end", marks=full),
        pytest.param("segment", "anchors", marks=full),
    ],
)
def test_each_yolo_gives_the_detections_that_were_scored(tmp_path, board, capsys, task, form):
    programs = Programs(yolo_workload(tmp_path, task, form), board)
    best = assert_boxes_are_the_scored_ones(programs, capsys, tmp_path)[0]
    assert best["name"] == yolos.NAMES[best["class"]]
    assert ("keypoints" in best, "corners" in best) == (task == "pose", task == "obb")
    metadata = programs.folder / "metadata.yaml"
    assert metadata.exists() == (form != "anchors")  # Ultralytics reads no anchors
    if metadata.exists():
        recorded = yaml.safe_load(metadata.read_text())
        assert (recorded["task"], recorded["imgsz"]) == (task, [tiny.SIZE] * 2)
        assert recorded["names"] == dict(enumerate(yolos.NAMES))
        assert recorded["end2end"] == (form == "end-to-end") and "args" not in recorded


@pytest.mark.parametrize(
    ("channels", "metric"),
    [
        ((16, 2), {"decoder": "yolov8"}),
        ((14,), {"decoder": "yolov5", "anchors": [[4, 6, 8, 5], [9, 12, 14, 10]]}),
    ],
)
def test_the_model_zoo_s_heads_are_decoded(tmp_path, board, capsys, channels, metric):
    model = {"inputs": [{"mean": tiny.MEAN, "std": tiny.STD, "resize": "letterbox"}]}
    config = tiny.project(
        tmp_path,
        heads_model(*channels, sums=len(channels) > 1),
        2,
        model=model,
        metric={"kind": "map", **metric},
    )
    assert_boxes_are_the_scored_ones(Programs(tiny.workload(config), board), capsys, tmp_path)


def test_a_user_s_own_decoder_travels_with_the_export(tmp_path, board, capsys):
    decoder = shutil.copy(Path(__file__).parents[2] / "examples/metrics/fastestdet.py", tmp_path)
    metric = {"kind": "map", "decoder": "fastestdet.py:decode"}
    workload = tiny.workload(tiny.project(tmp_path, heads_model(8, scales=[1]), 2, metric=metric))
    programs = Programs(workload, board)
    Path(decoder).unlink()
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(programs.folder)
        code, out, _ = programs.python(capsys, tmp_path / "val/0000.png")
    assert code == 0 and "box" in json.loads(out.splitlines()[0])
    assert json.loads(programs.c(tmp_path / "val/0000.png")[1])["shape"] == [1, 8, 8, 8]


@pytest.mark.parametrize(
    "settings",
    [
        {"resize": "letterbox", "pad_value": 7, "color": "bgr"},
        {"resize": "center-crop", "crop_fraction": 0.875, "mean": 0, "std": 255},
    ],
)
def test_both_send_the_very_pixels_that_were_scored(tmp_path, board, capsys, settings):
    shape = (1, 1 if "mean" in settings else 3, 20, 28)
    model = tiny.classifier_model(shape=shape)
    workload = tiny.workload(tiny.project(tmp_path, model, 2, model={"inputs": [settings]}))
    programs, random = Programs(workload, board), np.random.default_rng(0)
    for case in range(24):
        size = random.integers(3, (40, 150, 700)[case % 3], 2)
        image = Image.fromarray(random.integers(0, 256, (*size, 3), np.uint8))
        suffix, mode = [("jpg", "RGB"), ("png", "RGBA"), ("jpg", "L"), ("png", "P")][case // 2 % 4]
        exif, path = Image.Exif(), tmp_path / f"{case}.{suffix}"
        exif[0x112] = case * 5 % 8 + 1
        image.convert(mode).save(path, exif=exif)
        scored = read_picture(path, shape, workload.config.model.inputs[0])[0]
        for run in (programs.c, lambda path: programs.python(capsys, path))[: 1 + (case < 3)]:
            assert run(path)[0] == 0
            difference = board.received() - scored.transpose(0, 3, 1, 2).ravel()
            is_older = run == programs.c and int(PIL.__version__.split(".")[0]) < 13
            assert abs(difference).max() <= is_older  # which may resize in the other order


@pytest.mark.parametrize("dtype", ["int8", pytest.param("float16", marks=full)])
@pytest.mark.parametrize(
    ("deploy", "calls"),
    [
        ({}, ["rknn_set_core_mask 1", "rknn_outputs_get float=1"]),
        (
            {"outputs": "raw", "core_mask": "0_1"},
            ["rknn_set_core_mask 3", "rknn_outputs_get float=0"],
        ),
        ({"input": "zero-copy"}, ["rknn_set_io_mem t1 type=0 layout=0"]),
        ({"input": "zero-copy", "outputs": "raw"}, ["rknn_set_io_mem t1 type={} layout=2"]),
    ],
)
def test_both_follow_the_mode_that_was_measured(tmp_path, board, capsys, deploy, calls, dtype):
    """The input's rows are padded in the NPU's buffer, and the output has two channel blocks."""
    graph = tiny.Graph()
    model = graph.model(graph.conv(graph.input("input", (1, 3, 6, 10)), 3, 19))
    workload = tiny.workload(tiny.project(tmp_path, model, 2, deploy=deploy))
    outputs = np.random.default_rng(0).integers(0, 256, (1, 19, 6, 10)) / 2
    programs = Programs(workload, board, [outputs.astype(np.float32)], dtype)
    pixels = workload.validation[0].arrays()[0].transpose(0, 3, 1, 2).ravel()
    for run in (programs.c, lambda *words: programs.python(capsys, *words)):
        board.calls()
        code, out, errors = run("--check")
        assert (code, "error 0.0000" in out) == (0, True), errors
        np.testing.assert_array_equal(board.received(), pixels)
        made = board.calls()
        assert {call.format(2 if dtype == "int8" else 1) for call in calls} <= set(made)
        assert any("rknn_inputs_set" in call for call in made) == ("input" not in deploy)


def test_a_fixed_batch_s_top_classes_keep_their_names(tmp_path, board, capsys):
    model = tiny.classifier_model(shape=(2, 3, tiny.SIZE, tiny.SIZE))
    (tmp_path / "labels.txt").write_text("0000.png 0\n0001.png 1\n")
    metric = {"kind": "top1", "labels": "labels.txt", "classes": ODD_NAMES}
    workload = tiny.workload(tiny.project(tmp_path, model, 2, metric=metric))
    programs = Programs(workload, board, [np.float32([[1, 3, 3, 2], [9, 0, 0, 0]])])
    rows = programs.rows(capsys, tmp_path / "val/0001.png")
    assert [row["name"] for row in rows] == [ODD_NAMES[i] for i in (1, 2, 3, 0)]
    drawing = tmp_path / "val/0001.png", "--draw", tmp_path / "out.png"
    assert programs.python(capsys, *drawing)[0] == 0  # the best name has a line break
    first, second = board.received().reshape(2, -1)
    assert first.any() and (first == second).all()


def test_a_class_map_counts_the_picture_s_own_pixels(tmp_path, board, capsys):
    scores = np.zeros((1, tiny.CLASSES, tiny.SIZE, tiny.SIZE), np.float32)
    scores[0, 1, :8], scores[0, 2, 8:, :8] = 1, 1  # class 1 lies in the padding
    model = {"inputs": [{"mean": tiny.MEAN, "std": tiny.STD, "resize": "letterbox"}]}
    programs = Programs(tiny.workload(tiny.segmenter(tmp_path, 2, model=model)), board, [scores])
    tiny.picture(0, 64, 32).save(tmp_path / "wide.png")
    rows = programs.rows(capsys, tmp_path / "wide.png")
    assert [(row["class"], row["pixels"]) for row in rows] == [(0, 48 * 32), (2, 16 * 32)]
    assert programs.python(capsys, tmp_path / "wide.png", "--draw", tmp_path / "out.jpg")[0] == 0


def test_arrays_and_constants_and_their_mistakes(tmp_path, board, capsys):
    config = tiny.token_model(tmp_path, 2)
    config.write_text(config.read_text().replace('name = "mask"', 'name = "mask"\nvalue = 1'))
    programs = Programs(tiny.workload(config), board)
    np.save(tmp_path / "ids.npy", np.arange(8)[None])
    assert programs.rows(capsys, tmp_path / "ids.npy")[0]["shape"] == [1, 8, 16]
    assert board.received().tolist() == list(range(8))
    assert programs.python(capsys, tmp_path / "ids.npy", "--save", tmp_path / "out.npz")[0] == 0
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["states"], programs.outputs[0])
    np.save(tmp_path / "short.npy", np.arange(7))
    np.save(tmp_path / "halves.npy", np.arange(8) / 2)
    tiny.picture(0).save(tmp_path / "picture.png")
    (tmp_path / "empty.npy").touch()
    for name in ("short.npy", "halves.npy", "picture.png", "empty.npy", "missing.npy"):
        for code, out, errors in (
            programs.c(tmp_path / name),
            programs.python(capsys, tmp_path / name),
        ):
            assert (code, out, errors.count("\n")) == (2, "", 1), (name, errors)


def test_the_check_fails_on_lost_scores_and_a_failed_run_is_an_error(tmp_path, board, capsys):
    programs = Programs(yolo_workload(tmp_path), board)
    picture = tmp_path / "cut.jpg"
    tiny.picture(0, 300, 300).save(picture)
    picture.write_bytes(picture.read_bytes()[:2000])
    board.answer([programs.outputs[0] * (np.arange(7) < 4)[:, None]])
    for run in (programs.c, lambda *words: programs.python(capsys, *words)):
        assert run("--check")[0] == 1
        assert run(picture)[0] == 2
        board.fault("rknn_run", -2)
        code, out, errors = run(tmp_path / "val/0000.png")
        assert (code, out) == (3, "") and "rknn_run failed" in errors


def test_the_script_needs_no_rkmix_and_runs_on_the_real_lite2_wheel(tmp_path):
    board = StandInBoard(tmp_path / "board", arch="arm64")
    programs = Programs(yolo_workload(tmp_path), board)
    script, picture = programs.folder / "run.py", tmp_path / "val/0000.png"
    code, out, errors = programs.command(
        board.python, script, picture, "--draw", tmp_path / "o.jpg"
    )
    assert code == 0, errors
    metric = create_metric(programs.workload.metric)
    boxes = [json.loads(line)["box"] for line in out.splitlines()]
    np.testing.assert_allclose(boxes, metric.truth_from(programs.outputs)["boxes"], atol=1e-4)
    assert Image.open(tmp_path / "o.jpg").size == (tiny.SIZE, tiny.SIZE)


@pytest.mark.parametrize("heads", ["yolov8", ""])
def test_a_split_export_gives_the_source_model_s_boxes(tmp_path, board, capsys, heads):
    """With the zoo's layout neither program needs the tail. With another, both run it."""
    workload = yolo_workload(tmp_path)
    [whole] = tiny.fp32_outputs(workload)[0]
    scores = whole[:, 4:].reshape(1, -1, 8, 8)
    maps = [np.ones((1, 4, 8, 8), np.float32), scores] if heads else [whole / 2]
    programs = Programs(workload, board, maps, split=Split(heads, 0.1))
    picture = tmp_path / "val/0000.png"
    assert (programs.folder / "c/tail.c").exists() == (not heads)
    if heads:
        best = programs.rows(capsys, picture)[0]
        y, x = np.unravel_index(scores.argmax(), scores.shape)[2:]
        assert (
            best["box"] == (np.array([x - 0.5, y - 0.5, x + 1.5, y + 1.5]) * 4).clip(0, 32).tolist()
        )
    else:
        for code, out, errors in (programs.c(picture), programs.python(capsys, picture)):
            assert (code, out) == (2, "") and "tail.onnx" in errors
        graph = tiny.Graph()
        doubled = graph.op("Mul", graph.input("t0", whole.shape), 2.0, out="output0")
        onnx.save(graph.model(doubled), programs.folder / "tail.onnx")
        np.testing.assert_allclose(
            [row["box"] for row in programs.rows(capsys, picture)],
            create_metric(workload.metric).truth_from([whole])["boxes"],
        )
    assert programs.c("--check")[0] == programs.python(capsys, "--check")[0] == 0
    assert not (programs.folder / "metadata.yaml").exists()


def test_a_tail_takes_a_fixed_batch_whole_and_may_give_integers(tmp_path, board, capsys):
    def ending(graph, x):
        x = graph.op("Transpose", x, perm=[1, 0, 2, 3], out="turned")
        return graph.model(x, graph.op("ArgMax", x, axis=0, keepdims=0, out="ids"))

    source, tail = tiny.Graph(), tiny.Graph()
    model = ending(source, source.conv(source.input("input", (2, 3, 2, 2)), 3, 5))
    maps = [np.random.default_rng(0).random((2, 5, 2, 2), np.float32)]
    workload = tiny.workload(tiny.project(tmp_path, model, 4))
    programs = Programs(workload, board, maps, split=Split("", 0.1))
    onnx.save(ending(tail, tail.input("t0", maps[0].shape)), programs.folder / "tail.onnx")
    turned, ids = programs.rows(capsys, tmp_path / "val/0000.png")
    assert turned["shape"] == [5, 1, 2, 2] and turned["first"] == maps[0].ravel()[:8].tolist()
    assert ids["first"] == maps[0][0].argmax(axis=0).ravel().tolist()


@pytest.mark.parametrize("score", [0.5, pytest.param(0, marks=full)])
def test_a_tail_s_nms_gives_any_number_of_rows(tmp_path, board, capsys, score):
    metric = {"kind": "map", "decoder": "end-to-end"}
    workload = tiny.workload(tiny.project(tmp_path, splittable.with_nms(), 2, metric=metric))
    rows = np.float32([[[1, 1, 9, 9, 0.9, 2], [2, 1, 9, 9, 0.8, 1], [20, 20, 30, 30, 0.7, 1]]])
    rows[..., 4] *= score
    programs, graph = Programs(workload, board, [rows], split=Split("", 0.1)), tiny.Graph()
    table = graph.input("t0", rows.shape)
    scores = graph.op("Reshape", graph.op("Slice", table, [4], [5], [2]), [1, 1, 3])
    boxes = graph.op("Slice", table, [0], [4], [2])
    kept = graph.op("NonMaxSuppression", boxes, scores, [9], [0.5], [0.1])
    found = graph.op("Gather", table, graph.op("Gather", kept, 2, axis=1), axis=1, out="found")
    onnx.save(graph.model(found), programs.folder / "tail.onnx")
    boxes = [row["box"] for row in programs.rows(capsys, tmp_path / "val/0000.png")]
    assert boxes == (rows[0, ::2, :4].tolist() if score else [])


def test_a_split_s_heads_have_the_anchors_that_the_search_verified(tmp_path, board, capsys):
    """The config's mean nothing to a model that decodes its own boxes, so they may be any."""
    metric = {"kind": "map", "decoder": "yolov5", "anchors": [[1, 1] * 3] * 3}
    model = yolos.yolo("detect", "anchors")
    workload = tiny.workload(tiny.project(tmp_path, model, 2, metric=metric))
    maps = [np.zeros((1, 24, side, side), np.float32) for side in (8, 4, 2)]
    maps[0][0, :6, 3, 3] = 0.5, 0.5, 0.5, 0.5, 1, 1  # the first anchor, 10 by 13, about (14, 14)
    programs = Programs(workload, board, maps, split=Split("yolov5", 0.1))
    [found] = programs.rows(capsys, tmp_path / "val/0000.png")
    assert found["box"] == [9, 7.5, 19, 20.5]


def test_an_end_to_end_model_s_heads_give_its_rows(tmp_path, board, capsys):
    """A place may have several classes, nothing is suppressed, and the model has only 20 rows."""
    scores = np.zeros((1, 3, 8, 8), np.float32)
    scores[0, 0], scores[0, 1:, 2, 3] = 0.3, (0.8, 0.9)
    maps = [np.full((1, 4, 8, 8), 9, np.float32), scores, scores.sum(axis=1, keepdims=True)]
    workload = yolo_workload(tmp_path, form="end-to-end")
    programs = Programs(workload, board, maps, split=Split("yolov8", 0.1))
    rows = programs.rows(capsys, tmp_path / "val/0000.png")
    assert [row["class"] for row in rows] == [2, 1] + [0] * 18


@pytest.mark.parametrize("kind", ["rotated-map", "keypoint-map"])
def test_the_zoo_s_joined_heads_are_decoded(tmp_path, board, capsys, kind):
    """The object is in the second scale's cell (2, 1), and reaches 1, 2, 3 and 2 cells from it."""
    graph, is_pose = tiny.Graph(), kind == "keypoint-map"
    x = graph.backbone(graph.input("input", (1, 3, tiny.SIZE, tiny.SIZE)))
    maps = [graph.conv(x, 8, 66, stride=stride) for stride in (1, 2)]
    shape = [1, 2, 3, 80] if is_pose else [1, 1, 80]
    row = graph.op("Slice", graph.op("Flatten", maps[0]), [0], [int(np.prod(shape))], [1])
    model = graph.model(*maps, graph.op("Reshape", row, shape))
    metric = {"kind": kind, "decoder": "yolov8", **({"keypoints": [2, 3]} if is_pose else {})}
    outputs = [np.full(each, -9, np.float32) for each in ((1, 66, 8, 8), (1, 66, 4, 4), shape)]
    outputs[1][0, [1, 16 + 2, 32 + 3, 48 + 2, 65], 1, 2] = 20, 20, 20, 20, 0
    points = [[3, 4, 0.5], [5, 6, 1]]
    outputs[2][0, ..., 64 + 6] = points if is_pose else 0.75  # a quarter of a turn
    assert describe_usage(tiny.workload(tiny.project(tmp_path, model, 2))).task == "other"
    workload = tiny.workload(tiny.project(tmp_path, model, 2, metric=metric))
    programs = Programs(workload, board, outputs)
    [found] = programs.rows(capsys, tmp_path / "val/0000.png")
    assert (found["class"], found["score"]) == (1, 0.5)
    assert found["box"] == pytest.approx([12, 0, 32, 28] if is_pose else [4, 4, 36, 36], abs=1e-4)
    assert found.get("keypoints") == (points if is_pose else None)
    assert programs.c("--check")[0] == programs.python(capsys, "--check")[0] == 0


@pytest.mark.parametrize("heads", ["", "yolov8", pytest.param("yolov5", marks=full)])
def test_both_give_the_masks_that_were_scored(tmp_path, board, capsys, heads):
    random, changes = np.random.default_rng(0), {}
    if heads:
        channels, sides = ((4, 3, 2), (8,)) if heads == "yolov8" else ((24, 6), (8, 4, 2))
        maps = [random.random((1, n, side, side), np.float32) for side in sides for n in channels]
        maps.append(random.normal(size=(1, 2, 16, 16)).astype(np.float32))
        changes = {"outputs": maps, "split": Split(heads, 0.1)}
    workload = yolo_workload(tmp_path, "segment", "anchors" if heads == "yolov5" else "plain")
    programs, picture = Programs(workload, board, **changes), tmp_path / "wide.png"
    tiny.picture(0, 75, 50).save(picture)
    rows = programs.rows(capsys, picture)
    metric = replace(create_metric(workload.metric), min_score=0.25)
    frame = np.array([0, 5, 32, 26])
    found = metric.detect(programs.outputs, frame)
    pixels = mask_areas(found, metric.size, np.zeros((0, 50, 75), bool), frame)[1]
    assert [row["pixels"] for row in rows] == pixels.tolist() and np.count_nonzero(pixels) > 3
    assert programs.c(picture, "--masks", picture)[0] == 2
    written = []
    for run in (programs.c, lambda *words: programs.python(capsys, *words)):
        assert run(picture, "--masks", tmp_path / "no/folder.png")[0] == 2
        assert run(picture, "--masks", tmp_path / f"{len(written)}.png")[0] == 0
        written.append(np.asarray(Image.open(tmp_path / f"{len(written)}.png")))
    np.testing.assert_array_equal(*written)
    first = np.flatnonzero(pixels)[0]
    assert written[0].shape == (50, 75) and (written[0] == first + 1).sum() == pixels[first]


def test_with_no_metric_a_classifier_gives_its_best_classes(tmp_path, board, capsys):
    config = tiny.project(tmp_path, tiny.classifier_model(), 4, agreement={"logits": "classes"})
    programs = Programs(tiny.workload(config), board, [np.float32([[1, 4, 3, 2]])])
    picture = tmp_path / "val/0000.png"
    assert [row["class"] for row in programs.rows(capsys, picture)] == [1, 2, 3, 0]
    masks = picture, "--masks", tmp_path / "masks.png"
    assert programs.c(*masks)[0] == programs.python(capsys, *masks)[0] == 2


@pytest.mark.parametrize(
    ("task", "recorded", "metric"),
    [("detect", "detect", "map"), ("segment", "segment", "map"), ("detect", "pose", None)],
)
def test_with_no_metric_a_yolo_is_decoded_if_its_metadata_agrees(tmp_path, task, recorded, metric):
    model = yolos.yolo(task)
    onnx.helper.set_model_props(model, {"task": recorded})
    usage = describe_usage(tiny.workload(tiny.project(tmp_path, model, 2)))
    assert (usage.metric, usage.task) == (metric, "detection" if metric else "other")
    assert usage.decoding.get("masks", False) == (task == "segment")
