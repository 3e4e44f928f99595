"""Scores the FP32 model on a few samples, as given and with each usual mistake undone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from rkmix.core.files import Blob
from rkmix.core.parallel import parallel_map
from rkmix.errors import InputError
from rkmix.evaluate.corrections import (
    AS_GIVEN,
    Correction,
    corrected_feed,
    shifted_truth,
    usual_corrections,
)
from rkmix.evaluate.scoring import Scoring, jackknife
from rkmix.inputs.workload import Sample, Workload
from rkmix.search.drop import paired_drop
from rkmix_agent.arrays import Array, pack_arrays, read_arrays
from rkmix_agent.metrics.interface import MetricSpec

# The samples of each round. A mask or a set of boxes tells more than one class does.
ROUNDS, _ROUNDS_OF_DENSE_LABELS = (8, 32, 128), (4, 16, 64)
_SURVIVORS = (4, 2, 1)
_NEARLY_PERFECT = 95.0
LEAST_SKILL = 0.15  # the share of the way from chance to 100 that luck does not explain


@dataclass(frozen=True)
class Improvement:
    """Its 95% interval lies above no gain. Scores are in points, on `samples` samples."""

    correction: Correction
    score: float
    given_score: float
    samples: int


class ReferenceProbe:
    """For a workload with labels."""

    def __init__(self, workload: Workload, scratch: Path) -> None:
        self._workload, self._scratch = workload, scratch
        self.scoring = Scoring.of(workload, scratch)
        self._session = self.scoring.source.session
        settings = workload.config.metric
        is_dense = settings and settings.kind not in ("top1", "topk", "python")
        self.rounds = list(map(self.samples, _ROUNDS_OF_DENSE_LABELS if is_dense else ROUNDS))
        self._places = {sample.name: place for place, sample in enumerate(workload.validation)}
        self._tallies: dict[tuple[Correction, str], Array] = {}

    def samples(self, count: int) -> list[Sample]:
        """Those of a smaller count are among them. Even spacing could meet only one class."""
        everything, size = self._workload.validation, self.scoring.group_size
        starts = np.random.default_rng(0).permutation(range(0, len(everything), size))
        chosen = sorted(starts[: max(count // size, 1)])
        return [sample for start in chosen for sample in everything[start : start + size]]

    def best_improvement(self) -> Improvement | None:
        """Each round has more samples and fewer corrections, so sound input costs little."""
        if self.score(AS_GIVEN, self.rounds[1]) >= _NEARLY_PERFECT:
            return None
        left = list(usual_corrections(self._workload))
        for samples, survivors in zip(self.rounds, _SURVIVORS, strict=True):
            given = self.score(AS_GIVEN, samples)
            scores = {each: self.score(each, samples) for each in left}
            # A handful of samples can tie by luck.
            least = given if samples is self.rounds[0] else given + min(2, given / 4) + 1e-9
            left = [each for each in left if scores[each] >= least]
            left = sorted(left, key=lambda each: -scores[each])[:survivors]
            if not left:
                return None
        [best] = left
        if scores[best] < self._least_skilled_score():  # scrambling helps a score below chance too
            return None
        tallies = (self._known(each, samples) for each in (best, AS_GIVEN))
        better, plain = (jackknife(self.scoring, samples, each) for each in tallies)
        is_sure = paired_drop(better, plain, len(samples)).low > 0
        return Improvement(best, scores[best], given, len(samples)) if is_sure else None

    def score(self, correction: Correction, samples: Sequence[Sample]) -> float:
        new = [each for each in samples if (correction, each.name) not in self._tallies]
        try:
            tallies = parallel_map(partial(self._tally, correction), new)
            for sample, tally in zip(new, tallies, strict=True):
                self._tallies[correction, sample.name] = tally
            return self.scoring.summarise(samples, self._known(correction, samples)).points
        except InputError:
            if correction == AS_GIVEN:
                raise
            return -np.inf  # a user's metric need not bear the outputs of a wrong guess

    def _least_skilled_score(self) -> float:
        spec = self._workload.metric
        if not (isinstance(spec, MetricSpec) and spec.kind in ("top1", "topk")):
            return 0.0
        outputs = self.scoring.source.fp32_outputs(self._workload.validation[0])
        chance: float = spec.options["k"] / outputs[spec.options["output"]].size
        return 100 * (chance + LEAST_SKILL * (1 - chance))

    def _known(self, correction: Correction, samples: Sequence[Sample]) -> list[Array]:
        return [self._tallies[correction, each.name] for each in samples]

    def _tally(self, correction: Correction, sample: Sample) -> Array:
        if correction == AS_GIVEN:
            return self.scoring.tally(sample, self.scoring.source.fp32_outputs(sample))
        workload = self._workload
        place = (self._places[sample.name] + correction.sample_offset) % len(self._places)
        found = self._session.run(
            None, corrected_feed(workload, workload.validation[place], correction)
        )
        outputs = workload.batch.answer([np.asarray(each, np.float32) for each in found])
        if correction.class_offset:
            assert sample.truth and isinstance(workload.metric, MetricSpec)
            truth = read_arrays(sample.truth.path)
            truth = shifted_truth(truth, correction.class_offset, workload.metric, outputs)
            sample = replace(
                sample, truth=Blob.store(pack_arrays(truth), self._scratch / "shifted")
            )
        return self.scoring.tally(sample, outputs)
