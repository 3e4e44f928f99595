"""What a search, a profile or a nightly run needs of a board, or of a pool of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from rkmix.core.files import Artifact
from rkmix.inputs.workload import HostTally, Sample
from rkmix_agent.arrays import Array
from rkmix_agent.deploy_mode import DeployMode
from rkmix_agent.metrics.interface import MetricSpec
from rkmix_agent.runtimes.interface import RuntimeInfo
from rkmix_agent.timing import Sustained, Timing, TimingPlan


@dataclass(frozen=True)
class BenchInfo:
    name: str
    runtime: RuntimeInfo
    slots: int  # how many `evaluate` calls make progress at once
    clocks_locked: bool = False
    measures_energy: bool = False  # on every board that answered


class Bench(Protocol):
    """Already leased, and safe to call from many threads.

    A call raises `ModelFailure` when the build is at fault, and `BenchError` when the bench is.
    """

    @property
    def info(self) -> BenchInfo: ...

    def evaluate(
        self,
        artifact: Artifact,
        samples: Sequence[Sample],
        metric: MetricSpec | HostTally,
        mode: DeployMode,
        on_sample: Callable[[], None] | None = None,
    ) -> list[Array]:
        """One tally for each sample, in order. Calls for one build reuse its loaded model."""

    def time(
        self,
        artifacts: Sequence[Artifact],
        sample: Sample | None,
        mode: DeployMode,
        plan: TimingPlan,
    ) -> list[Timing]:
        """Times the builds on one board in interleaved rounds, with nothing else running on it.

        Without a sample, the board makes inputs from each model's shapes.
        """

    def sustain(self, artifact: Artifact, mode: DeployMode, seconds: float) -> Sustained:
        """Keeps every NPU core of one real board busy for a set time."""

    def cancel(self) -> None:
        """Makes the calls under way end promptly, with a `BenchError`."""


def outputs_for(
    bench: Bench, artifact: Artifact, sample: Sample, mode: DeployMode
) -> Sequence[Array]:
    found = []

    def keep(name: str, outputs: Sequence[Array]) -> Array:
        found.append(outputs)
        return np.empty(0)

    bench.evaluate(artifact, [sample], HostTally(keep), mode)
    return found[0]
