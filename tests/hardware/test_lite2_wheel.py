"""The real aarch64 Lite2 wheel under qemu-user, in the real agent, reached by mutual TLS.

The contract suite covers what works there; these are the failures that Lite2 hides or garbles.
"""

import numpy as np
import pytest

from rkmix.bench import known_model
from rkmix.bench.connect import open_bench
from rkmix.core.files import Artifact, Blob
from rkmix.errors import ModelFailure
from rkmix.inputs.workload import HostTally
from rkmix_agent.deploy_mode import DeployMode
from tests.support.standin.board import StandInBoard, fake_rknn

FIRST_OUTPUT = HostTally(lambda _, outputs: outputs[0])


def test_one_core_odd_models_and_a_failed_run(tmp_path):
    board = StandInBoard(tmp_path, "rk3568", "arm64")

    def run(**flags):
        model = Artifact(Blob.of(fake_rknn(tmp_path / "m.rknn", soc="rk3566", **flags)))
        samples = [known_model.known_sample(tmp_path)]
        return bench.evaluate(model, samples, FIRST_OUTPUT, DeployMode(core_mask="0"))[0]

    with board.agent() as bench_file, open_bench(["standin"], bench_file=bench_file) as bench:
        assert bench.info.runtime.versions["lite2"] == "2.5.0"
        for flags in ({}, {"dynamic": 1}, {"nchw_inputs": 1}, {"plain_inputs": 1}):
            np.testing.assert_array_equal(run(**flags), known_model.known_output())
        board.fault("rknn_run", -2)
        with pytest.raises(ModelFailure, match="rknn_run failed: timed out"):
            run()
