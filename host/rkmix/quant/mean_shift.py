"""Measures the mean shift that a variant's roundings together leave in each convolution.

`bias` corrects one rounding at a time, and only where a convolution reads it. But small errors that
all samples share add up from layer to layer. So the rounded graph runs beside the FP32 one, and
each convolution is corrected before the next is measured.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto

from rkmix.core.deadline import NEVER, Deadline
from rkmix.core.parallel import parallel_map
from rkmix.graph.cutting import nodes_behind
from rkmix.graph.editor import Graph
from rkmix.quant.fake_quant import Quantizers, Stage, Step, Tensors, split_stages
from rkmix.quant.level import Level
from rkmix.quant.output_views import OutputView
from rkmix.quant.probing import outputs_loss, pass_cost
from rkmix.quant.rounding import Rounding
from rkmix_agent.arrays import Array

_MIN_SAMPLES, _MAX_SAMPLES = 8, 32
_FP32_MS, _MAX_BYTES = 3000, 1 << 29  # for all the samples
_MAX_POSITIONS = 2048
# Little of an error gets past these where the sums are negative.
_RECTIFIERS = ("Relu", "LeakyRelu", "PRelu", "Clip", "HardSwish", "exSwish", "exGelu", "exMish")
_NEGATIVE_WEIGHT = np.float32(0.02)


@dataclass(frozen=True)
class MeanShift:
    shifts: Mapping[str, Array]  # to add to each bias, by its name; none unless the outputs gain
    loss: float  # of the outputs, with those shifts


def measure_mean_shift(
    rounding: Rounding,
    quantizers: Quantizers,
    levels: Collection[Level],
    views: Sequence[OutputView],
    feeds: Sequence[Tensors],
    deadline: Deadline = NEVER,
    split: Collection[str] = (),
) -> MeanShift:
    """`levels` are those that are in the quantizers. What follows a `split` is not corrected,
    since the CPU runs it with the model's own biases."""
    graph = rounding.graph
    on_npu = nodes_behind(graph.nodes, split) if split else graph.nodes
    shifted = {node.output[0] for node in on_npu if _is_shifted(rounding, quantizers, node)}
    stages = _stages(graph, shifted)
    level_of = {level.writer[1]: level for level in levels}
    exact = plain = corrected = feeds = feeds[: _samples(graph, stages)]
    shifts = {}
    for stage in stages:
        deadline.check()
        exact, rounded = _advance(stage, stage.compile(), exact), stage.compile(quantizers)
        plain, corrected = (_advance(stage, rounded, run) for run in (plain, corrected))
        if stage.nodes[-1].output[0] not in shifted:
            continue
        sums, bias = stage.nodes[-1].output[0], stage.nodes[-1].input[2]
        wanted, found = (np.stack([_table(x[sums]) for x in run]) for run in (exact, corrected))
        if level := level_of.get(bias):
            wanted = wanted * level.gain[:, None] + level.offset[:, None]
        readers = rounding.fused.graph.consumers(sums)
        is_rectified = bool(readers) and all(node.op_type in _RECTIFIERS for node in readers)
        shifts[bias] = shift = _shared_error(wanted, found, is_rectified)
        for tensors in corrected:
            tensors[sums] += np.expand_dims(shift, tuple(range(1, tensors[sums].ndim - 1)))

    def loss(run: Sequence[Tensors]) -> float:
        total = 0.0
        for tensors, fp32, feed in zip(run, exact, feeds, strict=True):
            truth = [v.reference(fp32[x], feed) for v, x in zip(views, graph.outputs, strict=True)]
            total += outputs_loss(views, [tensors[x] for x in graph.outputs], truth)
        return total / len(feeds)

    before, after = loss(plain), loss(corrected)
    return MeanShift(shifts, after) if after < before else MeanShift({}, before)


def _is_shifted(rounding: Rounding, quantizers: Quantizers, node: NodeProto) -> bool:
    return bool(rounding.own_bias(node)) and (node.name, node.input[0]) in quantizers.grids


def _stages(graph: Graph, shifted: Collection[str]) -> list[Stage]:
    groups: list[list[NodeProto]] = [[]]
    for node in graph.nodes:
        groups[-1].append(node)
        if node.output[0] in shifted:
            groups.append([])
    return list(split_stages(graph, groups, graph.outputs))


def _samples(graph: Graph, stages: Sequence[Stage]) -> int:
    sizes = (sum(math.prod(graph.shapes[name]) for name in stage.carried) for stage in stages)
    count = int(np.clip(_FP32_MS / pass_cost(graph), _MIN_SAMPLES, _MAX_SAMPLES))
    return min(count, max(_MAX_BYTES // (3 * 4 * max(sizes, default=1)), 2))


def _advance(stage: Stage, step: Step, run: Sequence[Tensors]) -> list[Tensors]:
    return list(parallel_map(lambda tensors: stage.carry(tensors | step(tensors)), run))


def _table(sums: Array) -> Array:
    """Channels by positions. An odd step does not lock on to the even widths of feature maps."""
    table = sums.swapaxes(0, 1).reshape(sums.shape[1], -1)
    return table[:, :: -(-table.shape[1] // _MAX_POSITIONS) | 1]


def _shared_error(wanted: Array, found: Array, is_rectified: bool) -> Array:
    """For each channel. The arrays have the samples first."""
    errors = wanted - found
    if is_rectified:
        weights = (wanted > 0) + _NEGATIVE_WEIGHT
        errors *= weights / weights.mean(axis=(0, 2), keepdims=True)
    errors = errors.mean(axis=2, dtype=np.float64)
    mean = errors.mean(axis=0)
    # One sample's large error, spread over all the others, would do more harm than good.
    agreement = mean**2 / (mean**2 + errors.var(axis=0) + np.finfo(float).tiny)
    return np.asarray(np.nan_to_num(mean * agreement), np.float32)
