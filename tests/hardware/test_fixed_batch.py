import numpy as np
import pytest

from rkmix.bench.connect import open_bench
from rkmix.bench.known_model import GAIN
from rkmix.core.files import Artifact, Blob
from rkmix.inputs.workload import HostTally, Sample
from rkmix_agent.batch import FixedBatch, pack_sample
from rkmix_agent.deploy_mode import DeployMode
from rkmix_agent.timing import TimingPlan
from tests.support.standin.board import fake_rknn


@pytest.mark.parametrize("transfer", ["copy", "zero-copy"])
def test_a_board_runs_single_samples_four_at_a_time(board, tmp_path, monkeypatch, transfer):
    model = Artifact(Blob.of(fake_rknn(tmp_path / "model.rknn", (("int8", 4, 3, 12, 10),))))
    pictures = np.random.default_rng(0).integers(0, 256, (7, 1, 12, 10, 3), np.uint8)
    samples = [
        Sample(str(index), Blob.store(pack_sample([each], FixedBatch(4, (), (0,))), tmp_path))
        for index, each in enumerate(pictures)
    ]
    keep, mode = HostTally(lambda name, outputs: outputs[0]), DeployMode(transfer)
    with board.agent() as bench_file:
        monkeypatch.setenv("RKMIX_BENCH", str(bench_file))
        with open_bench(["standin"]) as bench:
            board.calls()
            outputs = bench.evaluate(model, samples, keep, mode)
            assert board.calls().count("rknn_run") == 2
            (timing,) = bench.time([model], samples[0], mode, TimingPlan(max_rounds=2))
    np.testing.assert_allclose(outputs, pictures.transpose(0, 1, 4, 2, 3) * GAIN)
    assert timing.source == "measured" and timing.tensors[0].shape[0] == 4
