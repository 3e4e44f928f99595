"""What a night measures and concludes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Literal

from rkmix.search.drop import Drop
from rkmix_agent.deploy_mode import DeployMode
from rkmix_agent.runtimes.interface import AccuracySource, LatencySource, Memory
from rkmix_agent.timing import Conditions

Outcome = Literal["pass", "regression", "inconclusive", "bench failure"]
Verdict = Literal["ok", "worse", "unsure"]

STAGES = ("input", "run", "output", "total")
# Gravest first: a night takes the gravest outcome of its cases.
EXIT_CODES: Mapping[Outcome, int] = {
    "regression": 1,
    "bench failure": 3,
    "inconclusive": 4,
    "pass": 0,
}


@dataclass(frozen=True)
class Setup:
    """Figures are comparable only if all of this is equal, so each setup has its own baseline."""

    board: str  # its identity, which outlives a new name but not a new board
    soc: str
    accuracy_source: AccuracySource
    latency_source: LatencySource
    clocks_locked: bool
    mode: DeployMode
    suite: str = ""  # its place; before 0.3.0, a case was known by its name alone

    @property
    def timing(self) -> str:
        if self.latency_source == "modelled":
            return "modelled"
        return f"measured, clocks {'locked' if self.clocks_locked else 'unlocked'}"


@dataclass(frozen=True)
class Level:
    """A stage's typical time, and the half-width of its 95% interval."""

    ms: float
    margin: float


@dataclass(frozen=True)
class Layer:
    name: str
    op: str
    on_cpu: bool
    ms: float | None


@dataclass(frozen=True)
class Reading:
    """One case, measured once."""

    metric: str
    score: float  # in points
    data: str  # a hash of the samples, their labels and the metric
    latency: Mapping[str, Level]  # by stage
    rounds: int
    memory: Memory
    disturbed: bool = False
    reference: str = ""  # a hash of the model whose outputs stood in for labels
    versions: Mapping[str, str] = field(default_factory=dict)  # of software, and hashes of inputs
    conditions: Conditions = field(default_factory=Conditions)
    per_class: Mapping[str, float] = field(default_factory=dict)
    layers: tuple[Layer, ...] = ()
    # The baseline's own build in the same rounds, if tonight's is another.
    control: Mapping[str, Level] = field(default_factory=dict)
    fp32_score: float | None = None  # of the model that was rebuilt, against the same truth
    drop: Drop | None = None  # from that


@dataclass(frozen=True)
class GateCheck:
    name: str
    verdict: Verdict
    detail: str
    noisy: bool = False  # it can differ between two runs on a healthy board


@dataclass(frozen=True)
class CaseResult:
    """One case on one board."""

    case: str
    board: str
    outcome: Outcome
    reason: str
    setup: Setup | None = None
    reading: Reading | None = None
    baseline: Reading | None = None
    recorded: bool = False  # `reading` became the baseline
    checks: tuple[GateCheck, ...] = ()
    changes: tuple[str, ...] = ()  # since the baseline
    attempts: int = 0
    seconds: float = 0.0


@dataclass(frozen=True)
class Night:
    started: datetime
    outcome: Outcome
    results: tuple[CaseResult, ...]
    out: Path

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.outcome]
