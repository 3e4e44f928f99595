"""Scores a build on a data set, paired with FP32."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from rkmix.bench.interface import Bench, outputs_for
from rkmix.core.deadline import NEVER, Deadline
from rkmix.core.files import Artifact
from rkmix.errors import InputError
from rkmix.evaluate.scoring import ScoredSet, Scoring, jackknife
from rkmix.inputs.workload import HostTally
from rkmix.quant.probing import outputs_loss
from rkmix.search.drop import Drop, paired_drop
from rkmix.store.records import Accuracy
from rkmix.store.samples import EXAMPLE_FILE, Example, SampleResults
from rkmix_agent.arrays import Array
from rkmix_agent.deploy_mode import DeployMode
from rkmix_agent.runtimes.interface import AccuracySource

_DEADLINE_CHECKS = 10
_WORST_SAMPLES = 5


class Evaluator:
    def __init__(self, scoring: Scoring, data: ScoredSet, mode: DeployMode) -> None:
        self._scoring, self.mode, self.samples = scoring, mode, data.samples
        self._fp32_outputs, self._fp32_tallies = data.outputs, data.reference
        self.reference = scoring.summarise(self.samples, data.reference)
        if self.reference.points <= 0:
            raise InputError(
                f"The FP32 model scores {self.reference.points:g} by {scoring.name}, so no variant "
                "could be told from another. Check the labels, the decoder, and the input's mean, "
                "std and color."
            )
        self._fp32_scores = self._jackknife(data.reference)

    def evaluate(
        self,
        bench: Bench,
        artifact: Artifact,
        on_sample: Callable[[], None] | None = None,
        deadline: Deadline = NEVER,
        keep: Path | None = None,
    ) -> Accuracy:
        """Each sample's results are written to `keep`, and an `Example` beside it."""
        samples, scoring = self.samples, self._scoring
        losses = np.full(len(samples), np.nan)
        compared = {samples[index].name: index for index in sorted(self._fp32_outputs)}

        def keep_example(outputs: Sequence[Array]) -> None:
            if keep:
                Example(samples[0].arrays(), outputs).save(keep.with_name(EXAMPLE_FILE))

        def compare(name: str, outputs: Sequence[Array]) -> Array:
            index = compared[name]
            if index == 0 and not artifact.tail:
                keep_example(outputs)
            losses[index] = outputs_loss(scoring.source.views, outputs, self._fp32_outputs[index])
            return scoring.tally(samples[index], outputs)

        on_host = HostTally(compare)
        others = [index for index in range(len(samples)) if index not in self._fp32_outputs]
        tallies: dict[int, Array] = {}
        size = math.ceil(len(samples) / (_DEADLINE_CHECKS if deadline.is_set else 1))
        for indices, metric in ((list(compared.values()), on_host), (others, scoring.metric)):
            for start in range(0, len(indices), size):
                deadline.check()
                part = indices[start : start + size]
                batch = [samples[index] for index in part]
                found = bench.evaluate(artifact, batch, metric, self.mode, on_sample)
                tallies.update(zip(part, found, strict=True))
        # An example has the NPU's own outputs. Before a tail, a batch's rows cannot be told apart.
        if keep and artifact.tail and scoring.source.batch.size == 1:
            keep_example(outputs_for(bench, replace(artifact, tail=None), samples[0], self.mode))
        results = SampleResults([tallies[index] for index in range(len(samples))], losses)
        if keep:
            results.save(keep)
        accuracy = self.accuracy(results.tallies, bench.info.runtime.accuracy_source)
        names, drops = self._worst(results)
        return replace(
            accuracy, output_loss=results.output_loss, worst_samples=names, worst_drops=drops
        )

    def _worst(self, results: SampleResults) -> tuple[tuple[str, ...], tuple[float, ...]]:
        """The samples that lose most points, and those points. Output loss breaks ties, and decides
        alone for a metric that cannot score one sample."""
        losses, drops = np.nan_to_num(results.losses), np.zeros(len(self.samples))
        if has_drops := self._scoring.scores_one_sample:
            drops = self._fp32_sample_scores - self._sample_scores(results.tallies)
        order = np.lexsort((-losses, -drops))[:_WORST_SAMPLES]
        worst = [index for index in order if (drops if has_drops else losses)[index] > 0]
        names = tuple(self.samples[index].name for index in worst)
        return names, tuple(drops[worst].tolist()) if has_drops else ()

    @cached_property
    def _fp32_sample_scores(self) -> Array:
        return self._sample_scores(self._fp32_tallies)

    def _sample_scores(self, tallies: Sequence[Array]) -> Array:
        pairs = zip(self.samples, tallies, strict=True)
        return np.array([self._scoring.summarise([x], [tally]).points for x, tally in pairs])

    def accuracy(self, tallies: Sequence[Array], source: AccuracySource) -> Accuracy:
        score = self._scoring.summarise(self.samples, tallies)
        class_drops = {
            name: points - score.per_class.get(name, 0.0)
            for name, points in self.reference.per_class.items()
        }
        scores = self._jackknife(tallies)
        drop = paired_drop(self._fp32_scores, scores, len(tallies))
        return Accuracy(source, score.points, drop, class_drops, jackknife=tuple(scores))

    def lead(self, tallies: Sequence[Array], others: Sequence[Array]) -> Drop:
        """By how much one build scores higher than another."""
        return paired_drop(self._jackknife(tallies), self._jackknife(others), len(tallies))

    def _jackknife(self, tallies: Sequence[Array]) -> list[float]:
        return jackknife(self._scoring, self.samples, tallies)
