"""One interface to every kind of metric, and the FP32 model's tallies by it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rkmix.core.files import Blob
from rkmix.core.parallel import parallel_map
from rkmix.inputs.workload import HostMetric, Sample, Workload
from rkmix.progress import SILENT, Progress
from rkmix.quant.source import SourceModel, spread_groups
from rkmix.search.drop import Group, leave_one_out, sample_groups
from rkmix_agent.arrays import Array, pack_arrays, read_arrays
from rkmix_agent.metrics import create_metric
from rkmix_agent.metrics.agreement import Agreement
from rkmix_agent.metrics.interface import MetricSpec, Score

# Outputs are compared on as many samples as fit in this, since they have to leave the board.
_COMPARED_BYTES, _MIN_COMPARED = 1 << 27, 32


@dataclass(frozen=True)
class ScoredSet:
    """Samples that are ready to be evaluated, and the FP32 model's tally for each."""

    samples: tuple[Sample, ...]
    reference: tuple[Array, ...]
    # Its outputs as the source's views arrange them, by the index of the sample.
    outputs: Mapping[int, list[Array]] = field(default_factory=dict)


class Scoring(ABC):
    name: str
    source: SourceModel
    metric: MetricSpec | HostMetric  # what a bench is given
    group_size = 1  # a part of a set must keep this many neighbours together
    scores_one_sample = False  # whether one sample's score means anything

    @staticmethod
    def of(workload: Workload, scratch: Path) -> "Scoring":
        source, settings = SourceModel.of(workload), workload.config.metric
        name = "agreement"
        if settings and not settings.is_agreement:
            name = settings.function.rpartition(":")[2] if settings.function else settings.kind
        if isinstance(workload.metric, HostMetric):
            return _OnHost(name, source, workload.metric)
        spec = workload.agreement or workload.metric
        assert spec is not None
        return _BuiltIn(name, source, spec, scratch / "truth")

    @abstractmethod
    def tally(self, sample: Sample, outputs: Sequence[Array]) -> Array: ...

    def summarise(self, samples: Sequence[Sample], tallies: Sequence[Array]) -> Score:
        """Outputs that overflowed earn nothing, so every score can be compared and stored."""
        score = self._summarise(samples, tallies)
        return score if math.isfinite(score.points) else Score(0.0)

    @abstractmethod
    def _summarise(self, samples: Sequence[Sample], tallies: Sequence[Array]) -> Score: ...

    def lacks_truth(self, sample: Sample) -> bool:
        """Whether `prepare` has to give it the FP32 model's outputs as its truth."""
        return False

    def prepare(
        self, samples: Sequence[Sample], progress: Progress = SILENT, keeps_outputs: bool = False
    ) -> ScoredSet:
        source, kept = self.source, {}
        source.session  # noqa: B018  opened once, before the threads race for it
        compared = self._compared(samples) if keeps_outputs else set()

        def score(index: int) -> tuple[Sample, Array]:
            outputs = source.fp32_outputs(samples[index])
            if index in compared:
                kept[index] = source.reference(samples[index], outputs)
            sample = self.with_truth(samples[index], outputs)
            progress.advance()
            return sample, self.tally(sample, outputs)

        scored = list(parallel_map(score, range(len(samples))))
        return ScoredSet(tuple(s for s, _ in scored), tuple(tally for _, tally in scored), kept)

    def _compared(self, samples: Sequence[Sample]) -> set[int]:
        self.source.views  # noqa: B018  likewise
        size = sum(output.nbytes for output in self.source.fp32_outputs(samples[0]))
        count = max(_COMPARED_BYTES // size, _MIN_COMPARED)
        return {group.start for group in spread_groups(len(samples), count)}

    def with_truth(self, sample: Sample, outputs: Sequence[Array]) -> Sample:
        return sample


def jackknife(
    scoring: Scoring,
    samples: Sequence[Sample],
    tallies: Sequence[Array],
    groups: Sequence[Group] = (),
) -> list[float]:
    """What `paired_drop` takes. `groups` hold places in `samples`."""

    def score(kept: Sequence[int]) -> float:
        return scoring.summarise([samples[i] for i in kept], [tallies[i] for i in kept]).points

    return leave_one_out(groups or sample_groups(len(samples)), score)


class _BuiltIn(Scoring):
    scores_one_sample = True

    def __init__(self, name: str, source: SourceModel, spec: MetricSpec, truths: Path) -> None:
        self.name, self.source, self.metric, self._truths = name, source, spec, truths
        self._metric = create_metric(spec)

    def tally(self, sample: Sample, outputs: Sequence[Array]) -> Array:
        assert sample.truth is not None
        return self._metric.tally(outputs, read_arrays(sample.truth.path))

    def _summarise(self, samples: Sequence[Sample], tallies: Sequence[Array]) -> Score:
        return self._metric.summarise(tallies)

    def lacks_truth(self, sample: Sample) -> bool:
        return sample.truth is None

    def with_truth(self, sample: Sample, outputs: Sequence[Array]) -> Sample:
        if not self.lacks_truth(sample):
            return sample
        metric: Any = self._metric  # only those with `truth_from` are allowed without labels
        given = (outputs, sample.arrays()) if isinstance(metric, Agreement) else (outputs,)
        truth = pack_arrays(metric.truth_from(*given))
        return replace(sample, truth=Blob.store(truth, self._truths))


class _OnHost(Scoring):
    metric: HostMetric

    def __init__(self, name: str, source: SourceModel, metric: HostMetric) -> None:
        self.name, self.source, self.metric = name, source, metric
        self.group_size, self.scores_one_sample = metric.group_size, metric.scores_one_sample

    def tally(self, sample: Sample, outputs: Sequence[Array]) -> Array:
        return self.metric.tally(sample.name, outputs)

    def _summarise(self, samples: Sequence[Sample], tallies: Sequence[Array]) -> Score:
        names = (sample.name for sample in samples)
        return self.metric.summarise(dict(zip(names, tallies, strict=True)))
