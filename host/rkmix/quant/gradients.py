"""The steps of tuning that need gradients, for the two kinds of model that probes serve badly.

Each is kept only if the fake-quant model confirms it. PyTorch takes seconds to import, so other
models never load it.
"""

import math
from collections import Counter
from contextlib import suppress
from dataclasses import replace

import numpy as np

from rkmix.core.deadline import NEVER, Deadline
from rkmix.errors import InputError
from rkmix.graph.fused_model import FusedModel
from rkmix.progress import SILENT, Progress
from rkmix.quant.bias import with_ranges
from rkmix.quant.probing import pass_cost
from rkmix.quant.ranges import clippable_groups, least_harm_range
from rkmix.quant.rounding import Tuning
from rkmix.quant.source import SourceModel
from rkmix.quant.tuner import Tuner

_PRODUCTS_PER_NORM = 6  # at most; a transformer's block has six, and two normalisations
_LARGE_MS = 50  # of an FP32 pass. Beyond it, a probe gets only a few samples
_MAX_BYTES = 1 << 30  # of a sample's tensors; a backward pass keeps them several times over
_LEARNING_STEPS, _WEIGHING_MS = 30, 3500  # at an effort of 1
_MIN_WEIGHED, _MAX_WEIGHED, _JUDGES = 8, 32, 12  # samples
_MIN_GAIN = 0.1
# PyTorch raises the second where an operator has no backward pass, and when memory runs out.
_NO_GRADIENTS = InputError, RuntimeError


def is_transformer(fused: FusedModel) -> bool:
    ops = Counter(node.op_type for node in fused.graph.nodes)
    return 0 < ops["Conv"] <= _PRODUCTS_PER_NORM * ops["exNorm"]


class GradientTuner:
    def __init__(
        self,
        tuner: Tuner,
        source: SourceModel,
        effort: float = 1.0,
        progress: Progress = SILENT,
        deadline: Deadline = NEVER,
    ) -> None:
        self._tuner, self._rounding, self._source = tuner, tuner.rounding, source
        self._effort, self._progress, self._deadline = effort, progress, deadline
        graph = self._rounding.graph
        size = sum(4 * math.prod(graph.shapes.get(node.output[0], ())) for node in graph.nodes)
        self._is_possible = size <= _MAX_BYTES and not any(v.ids or v.rows for v in source.views)

    def weigh_ranges(self, tuning: Tuning) -> Tuning:
        """For a large convolutional model: chooses every range by its effect on the outputs."""
        rounding, seen, ms = self._rounding, self._tuner.statistics, pass_cost(self._rounding.graph)
        if not self._is_possible or ms < _LARGE_MS or is_transformer(rounding.fused):
            return tuning
        from rkmix.quant.qat.sensitivity import sensitivities

        count = int(np.clip(_WEIGHING_MS * self._effort / ms, _MIN_WEIGHED, _MAX_WEIGHED))
        groups, found = clippable_groups(rounding, seen), {}
        self._progress.stage("Weighing the ranges", min(count, len(self._source.feeds)))
        with suppress(*_NO_GRADIENTS):
            how = self._source, count, self._progress, self._deadline
            found = sensitivities(rounding, seen, groups, *how)
        if not found:
            return tuning
        spans = {tensor: least_harm_range(seen[tensor], each) for tensor, each in found.items()}
        ranges = {member: span for tensor, span in spans.items() for member in groups[tensor]}
        weighed = with_ranges(tuning, ranges, rounding, seen)
        probes = [rounding.source_quantizers((), ranges, each) for each in (tuning, weighed)]
        before, after = self._tuner.losses(probes, self._source.feeds[-_JUDGES:])
        return weighed if after < before else tuning

    def learn_ranges(self, tuning: Tuning) -> Tuning | None:
        """For a transformer: moves all the ranges together. None if that gains nothing."""
        rounding, source = self._rounding, self._source
        judges = min(len(source.feeds) // 4, _JUDGES)
        if not self._is_possible or not judges or not is_transformer(rounding.fused):
            return None
        from rkmix.quant.qat.range_learning import learn_ranges

        # What is clipped belongs to a few tokens, and a bias would spread it over all of them.
        plain, steps = replace(tuning, input_shifts={}), round(_LEARNING_STEPS * self._effort)
        self._progress.stage("Learning the ranges", steps)
        how = source, source.tuning_samples[judges:], steps, self._progress, self._deadline
        try:
            ranges = learn_ranges(rounding, plain, *how)
        except _NO_GRADIENTS:
            return None
        learned = replace(plain, ranges={**plain.ranges, **rounding.with_followers(ranges)})
        probes = [rounding.variant_quantizers((), each) for each in (tuning, learned)]
        before, after = self._tuner.losses(probes, source.feeds[:judges])
        return learned if after < (1 - _MIN_GAIN) * before else None
