import json
from contextlib import closing
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from rkmix.api import calibrate
from rkmix.bench.registry import Board, save_board
from rkmix.cli.app import build_app
from rkmix.cost.model import predict
from rkmix.cost.probes import all_probes
from rkmix.cost.profile import default_profile
from rkmix.cost.store import load_profile
from rkmix.cost.terms import PRIORS, layer_demand
from rkmix.errors import BenchError, InputError, ModelFailure
from rkmix.progress import SILENT
from rkmix.toolkit.builders import LocalBuilders
from rkmix.toolkit.emulated import emulated_board
from rkmix.workflows.probe_timing import ProbeBuild, build_probes, time_probes
from rkmix_agent.deploy_mode import DeployMode
from tests.support.hidden_costs import HiddenCosts
from tests.support.layer_rows import mixed_network
from tests.support.standin.simulated import simulated_board


def test_a_calibrated_profile_predicts_a_network_that_it_never_saw(tmp_path, monkeypatch):
    costs = HiddenCosts("additive", seed=5)
    monkeypatch.setenv("RKMIX_BENCH", str(tmp_path / "bench.toml"))
    with simulated_board(tmp_path, costs.layer_ms, costs.input_ms, costs.output_ms, noise=0.03):
        result = CliRunner().invoke(build_app(), ["board", "calibrate", "simulated", "--json"])
    assert result.exit_code == 0, result.exception
    printed = json.loads(result.stdout)
    assert (printed["skipped"], len(printed["warnings"])) == ([], 1)  # not one for each probe
    profile = load_profile("simulated")
    assert profile.core_masks == ("0", "0_1_2") and profile.versions["driver"] == "0.9.8"
    assert {"exDataConvert", "exSDPAttention", "Add (CPU)", "Add (GPU)"} < {*profile.measured_ops}
    for table in map(mixed_network, ((), (0, 1), (2, 4), range(6))):
        truth = pytest.approx(costs.total_ms(table), rel=0.05)
        assert predict(table, profile, DeployMode()).total_ms == truth
    assert predict(table, default_profile(), DeployMode()).total_ms != truth


def test_an_emulated_board_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("RKMIX_BENCH", str(tmp_path / "bench.toml"))
    with emulated_board("rk3588", None, None, 1) as address:
        save_board(board := Board("emulated", address))
        with pytest.raises(InputError, match="measures nothing"):
            calibrate.calibrate_board(board.name)


def test_a_failing_probe_is_skipped_but_a_failing_board_is_an_error():
    def time(artifacts, sample, mode, plan):
        if artifacts == ["bad"]:
            raise ModelFailure("no GPU")
        return ["timing"]

    info = SimpleNamespace(name="b", runtime=SimpleNamespace(soc="rk3566", npu_cores=1))
    bench = SimpleNamespace(info=info, time=time)
    good, bad = (ProbeBuild(name, name, None, None) for name in ("good", "bad"))
    timed, skipped = time_probes([good, good, bad], bench, SILENT)
    assert len(timed) == 4 and all("no GPU" in reason for reason in skipped) and skipped
    with pytest.raises(BenchError, match="Most probes fail on b"):
        time_probes([good, bad, bad], bench, SILENT)


@pytest.mark.full
@pytest.mark.parametrize("soc", ["rk3588", "rk3576", "rk3568", "rk3562"])
def test_the_probes_build_for_every_chip_and_reach_every_kind_of_layer(soc, tmp_path):
    with closing(LocalBuilders()) as builders:
        builds, skipped = build_probes(all_probes(), soc, builders, tmp_path, SILENT)
    assert len(skipped) <= (soc == "rk3576"), skipped  # its compiler crashes on one
    rows = [row for build in builds for row in build.table.rows]
    assert all(row.time_us is None for row in rows)
    reached = {name for row in rows for name in layer_demand(row, DeployMode()).serial}
    kinds = {name for name in PRIORS if name.endswith(".layer")}
    absent = {"attention.layer", "softmax.layer"} if soc == "rk3568" else set()
    assert kinds - reached <= {"other.layer", "profiling.layer", "gpu.layer", *absent}
