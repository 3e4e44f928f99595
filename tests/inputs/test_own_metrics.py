import json
import runpy
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import spearmanr

from rkmix.errors import InputError
from rkmix.inputs.user_code import UserCode
from tests.support import tiny

EXAMPLES = Path(__file__).parents[2] / "examples" / "metrics"
HITS = """
class Hits:
    def __init__(self, labels, offset):
        self.labels = dict(line.split() for line in labels.read_text().splitlines())
        self.offset = offset

    def tally(self, name, outputs):
        return outputs[0].argmax() + self.offset == int(self.labels[name])
"""
DECODER = """
import numpy as np

def decode(outputs, width, height):
    table = outputs[0][0].T
    boxes = np.hstack([table[:, :2] - table[:, 2:4] / 2, table[:, :2] + table[:, 2:4] / 2])
    return boxes, table[:, 4:].max(1), table[:, 4:].argmax(1)
"""


def load(folder, source=HITS, offset=0):
    (folder / "m.py").write_text(source)
    metric = {"kind": "python", "function": "m.py:Hits", "options": {"offset": offset}}
    metric["files"] = {"labels": "labels.txt"}
    return tiny.workload(tiny.classifier(folder, samples=3, metric=metric))


def points(workload):
    pairs = zip(workload.validation, tiny.fp32_outputs(workload), strict=True)
    tallies = {each.name: workload.metric.tally(each.name, outputs) for each, outputs in pairs}
    return workload.metric.summarise(tallies).points


def test_a_users_code_overlaps_neither_itself_nor_the_reading_of_arrays(tmp_path):
    workload = load(tmp_path)
    sample, outputs = workload.validation[0], tiny.fp32_outputs(workload)[0]
    with ThreadPoolExecutor(2) as threads, UserCode(tmp_path / "m.py", "Hits").blamed("tallying"):
        others = (
            threads.submit(workload.metric.tally, sample.name, outputs),
            threads.submit(sample.arrays),
        )
        assert not wait(others, timeout=0.1).done
    assert others[0].result() == 1 and len(others[1].result()) == 1


def test_tallies_are_averaged_unless_the_user_summarises(tmp_path):
    workloads = [
        load(tmp_path),
        load(tmp_path, offset=1),
        load(
            tmp_path, HITS + "\n    def summarise(self, tallies):\n        return len(tallies) / 4"
        ),
    ]
    assert [points(each) for each in workloads] == [100, 0, 75]
    assert len({each.fingerprint["metric"] for each in workloads}) == 3


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (HITS.replace("class Hits", "class Hit"), "Did you mean 'Hit'"),
        (HITS.replace("[name]", "[name + '!']"), "line 8: KeyError while tallying '0000.png'"),
        (HITS.replace("return ", ""), "Return numbers"),
        (HITS.replace(", offset)", ")"), "metric.options"),
        (HITS.replace("tally", "score"), r"tally\(name, outputs\)"),
        ("import no_such_module", "line 1: ModuleNotFoundError"),
        ("def (", "SyntaxError"),
    ],
)
def test_mistakes_show_while_loading(tmp_path, source, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, source)


def test_a_score_in_percent_is_refused(tmp_path):
    with pytest.raises(InputError, match="from 0 to 1"):
        points(load(tmp_path, HITS + "\n    def summarise(self, tallies):\n        return 80"))


@pytest.mark.parametrize("labels", [{"labels": "labels"}, {}])
def test_a_users_decoder_with_and_without_labels(tmp_path, labels):
    (tmp_path / "d.py").write_text(DECODER)
    metric = {"kind": "map", "decoder": "d.py:decode"} | labels
    workload = tiny.workload(tiny.detector(tmp_path, samples=4, metric=metric))
    assert points(workload) == pytest.approx(100, abs=1e-9)


def example(file, name):
    return runpy.run_path(str(EXAMPLES / file))[name]


def test_the_fastestdet_example():
    output = np.zeros((1, 7, 2, 4))
    output[0, :, 1, 2] = 0.25, np.arctanh(0.5), 0, 0, 0, 0.75, 0.25
    boxes, scores, classes = example("fastestdet.py", "decode")([output], 80, 40)
    assert boxes[6] == pytest.approx([30, 10, 70, 30]) and classes[6] == 0
    assert scores[6] == scores.sum() == pytest.approx(0.25**0.6 * 0.75**0.4)


def test_the_text_example(tmp_path):
    (tmp_path / "labels").write_text("x\tA AB\ny\tAB\n")
    (tmp_path / "charset").write_text(json.dumps(["", "a", "b"]))
    metric = example("text_lines.py", "ExactLines")(tmp_path / "labels", tmp_path / "charset")
    outputs = [np.eye(3)[None, [1, 1, 0, 1, 2, 2]]]
    assert metric.tally("x", outputs) and not metric.tally("y", outputs)


def test_the_sentence_example(tmp_path):
    states = np.random.default_rng(0).normal(size=(11, 1, 3, 4))
    for number in range(11):
        np.savez(tmp_path / f"{number}.npz", attention_mask=[[1, 1, 0]])
    (tmp_path / "pairs").write_text(
        "".join(f"{2 * n}.npz\t{2 * n + 1}.npz\t{n}\n" for n in range(6))
    )
    metric = example("sentence_pairs.py", "PairCorrelation")(tmp_path / "pairs", tmp_path)
    tallies = {f"{n}.npz": metric.tally(f"{n}.npz", [each]) for n, each in enumerate(states)}
    means = states[:10, 0, :2].mean(axis=1)
    means /= np.linalg.norm(means, axis=1, keepdims=True)
    expected = spearmanr((means[::2] * means[1::2]).sum(axis=1), range(5)).statistic
    assert metric.summarise(tallies) == pytest.approx(expected)
