"""Fits the latency model to one board."""

from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path

from rkmix.bench.client import board_status
from rkmix.bench.registry import load_bench
from rkmix.cost.fit import refit
from rkmix.cost.model import predict
from rkmix.cost.profile import default_profile
from rkmix.cost.store import save_profile
from rkmix.errors import BenchError, InputError
from rkmix.progress import SILENT, Progress
from rkmix.workflows.probe_timing import measure_probes
from rkmix_agent.deploy_mode import DeployMode
from rkmix_agent.timing import Timing

_STATUS_SECONDS = 15


@dataclass(frozen=True)
class ProbeResult:
    name: str
    mode: DeployMode
    measured_ms: float  # input, run and output
    shipped_ms: float  # modelled by the shipped profile
    fitted_ms: float  # modelled by the new one, which was fitted to this very measurement


@dataclass(frozen=True)
class Calibration:
    board: str
    soc: str
    path: Path
    probes: tuple[ProbeResult, ...]
    skipped: tuple[str, ...]
    warnings: tuple[str, ...]  # of the least certain timing


def calibrate_board(name: str, *, progress: Progress = SILENT) -> Calibration:
    """Replaces the board's stored profile, which `load_profile(name)` then returns."""
    registry = load_bench()
    board = registry.board(name)
    runtime = board_status(board, registry.path, _STATUS_SECONDS).runtime
    if runtime.latency_source != "measured":
        raise InputError(f"{board.name} is emulated, so it measures nothing. Name a real board.")
    if runtime.problems:
        raise BenchError(f"board {board.name} cannot run models: {' '.join(runtime.problems)}")
    timed, skipped = measure_probes(board.name, runtime.soc, registry.path, progress)
    progress.stage("Fitting the profile")
    shipped = default_profile(runtime.soc)
    prior = replace(
        shipped,
        name=board.name,
        source=f"probe models timed on {board.name} on {date.today()}",
        core_masks=(),
        versions=dict(runtime.versions),
    )
    profile = refit(prior, [(build.table, timing) for build, timing in timed])
    return Calibration(
        board=board.name,
        soc=runtime.soc,
        path=save_profile(profile),
        probes=tuple(
            ProbeResult(
                build.name,
                timing.mode,
                timing.total.p50,
                predict(build.table, shipped, timing.mode).total_ms,
                predict(build.table, profile, timing.mode).total_ms,
            )
            for build, timing in timed
        ),
        skipped=tuple(skipped),
        warnings=max((timing for _, timing in timed), key=_doubt).warnings,
    )


def _doubt(timing: Timing) -> tuple[bool, float]:
    return timing.disturbed, (timing.total.high - timing.total.low) / timing.total.p50
