"""Tunes a fused model's ranges and biases, and ranks its roundings, on calibration data alone."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from rkmix.core.deadline import NEVER, Deadline
from rkmix.core.parallel import parallel_map
from rkmix.progress import SILENT, Progress
from rkmix.quant.bias import weight_shifts, with_kept_sums, with_ranges
from rkmix.quant.fake_quant import FakeQuantModel, Quantizers, Tensors
from rkmix.quant.level_search import LevelSearch
from rkmix.quant.mean_shift import measure_mean_shift
from rkmix.quant.output_views import OutputView
from rkmix.quant.probing import Prober, outputs_loss, pass_cost
from rkmix.quant.range_search import RangeSearch
from rkmix.quant.ranges import choose_ranges
from rkmix.quant.ranking import list_sources, quantizers_of, rank_sources
from rkmix.quant.rounding import Rounding, Tuning
from rkmix.quant.statistics import ChannelStatistics, collect_statistics
from rkmix.search.problem import LossSource
from rkmix_agent.arrays import Array

# At an effort of 1. A probe gets as many samples as take about this many milliseconds in FP32.
_RANKING_PROBES, _RANKING_MS = 96, 50
_RANGE_PROBES, _RANGE_MS = 108, 160
_LEVELLED_TENSORS, _LAST_CHECK_SAMPLES = 16, 16
_KERNELS, _KERNEL_GAIN = 6, 0.25


class Tuner:
    def __init__(
        self,
        rounding: Rounding,
        views: Sequence[OutputView],
        feeds: Sequence[Tensors],
        effort: float = 1.0,
        progress: Progress = SILENT,
        deadline: Deadline = NEVER,
    ) -> None:
        self.rounding, self.fake_quant = rounding, FakeQuantModel(rounding.graph)
        self._views, self._feeds, self._effort, self._progress = views, feeds, effort, progress
        self._deadline = deadline

    @cached_property
    def statistics(self) -> dict[str, ChannelStatistics]:
        graph = self.rounding.graph
        made = {*graph.inputs, *(name for node in graph.nodes for name in node.output)}
        tensors = [t for t in self.rounding.fused.ranges if t in made and graph.is_float(t)]
        return collect_statistics(self.fake_quant, tensors, self._feeds, self._deadline)

    @cached_property
    def prober(self) -> Prober:
        feeds = self._feeds[: 2 * self._samples(_RANGE_MS)]
        return Prober(self.fake_quant, self._views, feeds, self._deadline)

    def first_tuning(self, correct_biases: bool = True) -> Tuning:
        """From each tensor's own values, with no probe of the outputs."""
        self._progress.stage("Choosing ranges")
        shifts = weight_shifts(self.rounding, self.statistics) if correct_biases else {}
        self._deadline.check()
        ranges = choose_ranges(self.rounding, self.statistics)
        return with_ranges(Tuning({}, shifts), ranges, self.rounding, self.statistics)

    def rank(self, tuning: Tuning) -> list[LossSource]:
        sources, probes = list_sources(self.rounding), max(8, round(_RANKING_PROBES * self._effort))
        self._progress.stage("Ranking layers", min(probes, len(sources)))
        self.prober.put_hardest_first(self.rounding.variant_quantizers((), tuning))

        def measure(groups: Sequence[Sequence[LossSource]]) -> list[float]:
            probed = (quantizers_of(self.rounding, group, tuning) for group in groups)
            return self.prober.losses(probed, self._samples(_RANKING_MS), self._progress)

        return rank_sources(sources, measure, probes)

    def keep_sums(
        self, tuning: Tuning, sources: Sequence[LossSource]
    ) -> tuple[Tuning, list[LossSource]]:
        """For the depthwise convolutions whose weights lose most, where the outputs gain by it."""
        rounding, graph, found = self.rounding, self.rounding.graph, list(sources)
        kernels = [
            (index, node)
            for index, source in enumerate(sources)
            for node in rounding.nodes_of[source.units[0]][:1]
            if not source.tensors and rounding.per_channel and rounding.own_bias(node)
            if graph.sole_consumer(node.input[1]) is node
            if graph.constants[node.input[1]].shape[1] == 1
            and np.ptp(graph.constants[node.input[1]][0])  # or it is an average
        ]
        kernels.sort(key=lambda each: -sources[each[0]].loss)
        for index, node in kernels[: round(_KERNELS * self._effort)]:
            tried = with_kept_sums(tuning, node, graph, self.statistics)
            probes = (quantizers_of(rounding, [sources[index]], each) for each in (tuning, tried))
            before, after = self.prober.losses(probes, self._samples(_RANKING_MS))
            if after < (1 - _KERNEL_GAIN) * before:
                tuning, found[index] = tried, replace(sources[index], loss=after)
        return tuning, found

    def refine(
        self, tuning: Tuning, sources: Sequence[LossSource]
    ) -> tuple[Tuning, list[LossSource]]:
        probes = round(_RANGE_PROBES * self._effort)
        self._progress.stage("Tuning the ranges that matter most", probes)
        search = RangeSearch(self.rounding, self.statistics, self.prober, tuning, sources)
        search.run(probes, self._samples(_RANGE_MS), self._progress)
        return search.tuning, search.sources

    def level(
        self, tuning: Tuning, sources: Sequence[LossSource]
    ) -> tuple[Tuning, list[LossSource]]:
        """Comes last: the other steps know nothing of levels."""
        count, prober = round(_LEVELLED_TENSORS * self._effort), self.prober
        judges = prober.order[: min(self._samples(_RANGE_MS), len(self._feeds) // 2)]
        if not judges or not self.rounding.per_channel:
            return tuning, list(sources)
        self._progress.stage("Levelling channels", count)
        fitted = [index for index in range(len(self._feeds)) if index not in judges]
        search = LevelSearch(self.rounding, self.statistics, prober, tuning, len(judges), fitted)
        levelled, lowered = search.run(sources, count, self._progress)
        if levelled.levels and self._is_better_together(levelled, tuning, sources):
            return levelled, lowered
        return tuning, list(sources)

    def _is_better_together(
        self, levelled: Tuning, plain: Tuning, sources: Sequence[LossSource]
    ) -> bool:
        """Errors can add up, and a rare sample can tip over. So the levels are judged once more on
        many samples, with every rounding that is no worse."""
        tensors = {(level.tensor,) for level in levelled.levels}
        worst = max(source.loss for source in sources if source.tensors in tensors)
        rounded = [source for source in sources if source.loss <= worst]
        probes = [quantizers_of(self.rounding, rounded, each) for each in (plain, levelled)]
        feeds = self._feeds[:_LAST_CHECK_SAMPLES]
        before, after = self.losses(probes, feeds)
        if after >= before and plain.input_shifts:  # each variant's mean shift will be cancelled
            before, after = (
                measure_mean_shift(self.rounding, *each, self._views, feeds, self._deadline).loss
                for each in zip(probes, ((), levelled.levels), strict=True)
            )
        return bool(after < before)

    def losses(self, quantizers: Sequence[Quantizers], feeds: Sequence[Tensors]) -> Array:
        """Unlike the prober, it keeps no sample's tensors."""
        model, views = self.fake_quant, self._views
        probes = list(parallel_map(model.probe, quantizers))

        def losses(feed: Tensors) -> list[float]:
            self._deadline.check()
            saved = model.checkpoint(feed)
            truth = [
                v.reference(saved[x], saved) for v, x in zip(views, model.results, strict=True)
            ]
            return [outputs_loss(views, probe(saved), truth) for probe in probes]

        return np.asarray(np.mean([*parallel_map(losses, feeds)], axis=0))

    def _samples(self, milliseconds: float) -> int:
        count = milliseconds * self._effort / pass_cost(self.rounding.graph)
        return int(np.clip(round(count), milliseconds // 30, milliseconds // 3))
