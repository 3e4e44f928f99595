"""Tunes the ranges that matter most by their effect on the outputs.

A tensor's own squared error is a poor guide for them: the next layers may ignore its outliers, or
pool a small error that a whole background shares into a large one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from rkmix.core.parallel import parallel_map
from rkmix.graph.fused_model import Range
from rkmix.progress import SILENT, Progress
from rkmix.quant.bias import with_ranges
from rkmix.quant.probing import Prober
from rkmix.quant.ranges import deciding_tensor, is_unclipped
from rkmix.quant.ranking import quantizers_of
from rkmix.quant.rounding import Rounding, Tuning
from rkmix.quant.statistics import ChannelStatistics
from rkmix.search.problem import LossSource
from rkmix_agent.arrays import Array

# What a range is multiplied by at each visit: in large steps first, then ever closer.
_STEPS = ((0.5, 0.25, 0.125, 2.0), (0.7, 1.4), (0.84, 1.19), (0.92, 1.09))
# A smaller gain on a few samples is likely to be luck.
_MIN_GAIN = 0.1
# A side of a range that is a smaller part of it than this is not worth moving.
MIN_SIDE = 0.15
_BATCH = 4
_MAX_FRUITLESS = 3  # batches in a row with no real gain


@dataclass
class _Knob:
    """Tensors that share one range, and the loss source that they belong to."""

    source: int
    tensors: tuple[str, ...]
    extent: Range
    visits: int = 0


class RangeSearch:
    def __init__(
        self,
        rounding: Rounding,
        statistics: Mapping[str, ChannelStatistics],
        prober: Prober,
        tuning: Tuning,
        sources: Sequence[LossSource],
    ) -> None:
        self._rounding, self._statistics, self._prober = rounding, statistics, prober
        self.tuning, self.sources = tuning, list(sources)
        self._sample_losses: dict[int, Array] = {}
        self._knobs = []
        graph = rounding.graph
        for index, source in enumerate(sources):
            inner = [(tensor,) for tensor in rounding.free_inner_tensors(source.units[0])]
            for group in [source.tensors] if source.tensors else inner:
                if not is_unclipped(rounding, group):
                    extent = statistics[deciding_tensor(graph, group)].extent
                    self._knobs.append(_Knob(index, group, extent))

    def run(self, probes: int, samples: int, progress: Progress = SILENT) -> None:
        """Always works on the worst sources, and returns to one for as long as it stays bad."""
        fruitless = 0
        while probes > 0 and fruitless < _MAX_FRUITLESS and (batch := self._worst_knobs()):
            unmeasured = [k.source for k in batch if k.source not in self._sample_losses]
            losses = parallel_map(lambda i: self._measure(i, self.tuning, samples), unmeasured)
            for index, found in zip(unmeasured, list(losses), strict=True):
                self._record(index, found)
            spent, before = len(unmeasured), [self.sources[knob.source].loss for knob in batch]
            for knob, (span, found, tried) in zip(
                batch, list(parallel_map(lambda k: self._visit(k, samples), batch)), strict=True
            ):
                self.tuning = self._with(knob, span)
                self._record(knob.source, found)
                knob.visits += 1
                spent += tried
            after = [self.sources[knob.source].loss for knob in batch]
            gained = any(new < 0.7 * old for new, old in zip(after, before, strict=True))
            fruitless = 0 if gained else fruitless + 1
            probes -= spent
            progress.advance(spent)

    def _worst_knobs(self) -> list[_Knob]:
        """At most one for each source. Later visits gain less, so they wait longer."""
        waiting = [k for k in self._knobs if k.visits < len(_STEPS) and self.sources[k.source].loss]
        waiting.sort(key=lambda knob: self.sources[knob.source].loss / 2**knob.visits)
        worst = {knob.source: knob for knob in waiting}
        ordered = sorted(worst.values(), key=waiting.index)
        return ordered[-_BATCH:]

    def _visit(self, knob: _Knob, samples: int) -> tuple[Range, Array, int]:
        best, best_losses = self.tuning.ranges[knob.tensors[0]], self._sample_losses[knob.source]
        candidates = _candidates(best, knob)
        needed = best_losses * (1 - _MIN_GAIN)
        for span in candidates:
            losses = self._measure(knob.source, self._with(knob, span), samples, needed)
            if losses.mean() < needed.mean():
                best, best_losses, needed = span, losses, losses
        return best, best_losses, len(candidates)

    def _with(self, knob: _Knob, span: Range) -> Tuning:
        ranges = dict.fromkeys(knob.tensors, span)
        return with_ranges(self.tuning, ranges, self._rounding, self._statistics)

    def _measure(
        self, index: int, tuning: Tuning, samples: int, rival: Array | None = None
    ) -> Array:
        quantizers = quantizers_of(self._rounding, [self.sources[index]], tuning)
        return self._prober.sample_losses(quantizers, samples, rival)

    def _record(self, index: int, losses: Array) -> None:
        self._sample_losses[index] = losses
        self.sources[index] = replace(self.sources[index], loss=float(np.mean(losses)))


def _candidates(span: Range, knob: _Knob) -> list[Range]:
    low, high = span
    lowest, highest = knob.extent
    sides = [side / (high - low or 1) > MIN_SIDE for side in (-low, high)]
    factors = _STEPS[knob.visits]
    moves = [(f if sides[0] else 1, f if sides[1] else 1) for f in factors]
    if all(sides) and knob.visits < 2:
        moves += [(factors[0], 1), (1, factors[0])]
    found = [(max(low * down, lowest), min(high * up, highest)) for down, up in moves]
    if knob.visits == 0:
        found.append(knob.extent)
    near = 0.02 * (high - low)
    return [s for s in dict.fromkeys(found) if abs(s[0] - low) + abs(s[1] - high) > near]
