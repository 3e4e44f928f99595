"""Chooses each tensor's INT8 range by weighing clipping against rounding."""

from collections.abc import Mapping

import numpy as np
from onnx import NodeProto
from scipy.cluster.hierarchy import DisjointSet

from rkmix.graph.editor import Graph, attribute
from rkmix.graph.fused_model import Range
from rkmix.graph.weights import input_channel_energy
from rkmix.quant.rounding import Rounding
from rkmix.quant.statistics import ChannelStatistics
from rkmix_agent.arrays import Array

# The toolkit gives these operators' inputs and outputs one range.
_RANGE_KEEPING_OPS = {
    *("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Expand", "Tile", "Pad"),
    *("MaxPool", "AveragePool", "Resize", "DepthToSpace", "SpaceToDepth", "Slice", "Split"),
    *("Gather", "Relu", "Identity", "exWindow"),
}
_MOVING_OPS = ("Concat", "Reshape", "Transpose", "Flatten", "Slice", "Split")
_FRACTIONS = np.geomspace(1, 1 / 64, 49)
BINS = 2048
# Clipping hits the strongest features, and all in one direction.
_CLIPPING_WEIGHT = 2.0
# Neighbours are clipped together, and the squares of their gradients miss that their effects add.
_SENSITIVE_CLIPPING_WEIGHT = 16.0
# A pooled channel shows one value for each sample: too few to have seen its largest.
_POOLED_MARGIN = 1.4
_SCORE_MARGIN = 1.4  # new data holds surer answers than a few calibration samples do
_BOUNDED_OPS = ("Sigmoid", "HardSigmoid", "Tanh", "Softmax", "Clip")


def tied_tensors(rounding: Rounding) -> list[tuple[str, ...]]:
    """The tensors between units, grouped by shared range, in running order."""
    ranges, groups = rounding.fused.ranges, DisjointSet(rounding.edges)
    for node in rounding.graph.nodes:
        if node.op_type in _RANGE_KEEPING_OPS and node.input[0] in groups:
            for output in node.output:
                if output in groups and ranges[output] == ranges[node.input[0]]:
                    groups.merge(node.input[0], output)
    members: dict[str, list[str]] = {}
    for tensor in rounding.edges:
        members.setdefault(groups[tensor], []).append(tensor)
    return [tuple(group) for group in members.values()]


def deciding_tensor(graph: Graph, group: tuple[str, ...]) -> str:
    """The member whose values the whole group must hold."""
    for tensor in group:
        reader = graph.sole_consumer(tensor)
        if not (reader and reader.op_type == "Relu" and reader.output[0] in group):
            return tensor
    return group[0]


def choose_ranges(
    rounding: Rounding, statistics: Mapping[str, ChannelStatistics]
) -> dict[str, Range]:
    """Inputs and outputs keep everything that calibration showed."""
    graph = rounding.graph
    ranges = {tensor: seen.extent for tensor, seen in statistics.items()}
    for node in rounding.fused.graph.nodes:
        inside = node.input[0] if node.input and node.input[0] not in rounding.edges else ""
        if inside in ranges and (ends := _saturation(node)):
            ranges[inside] = max(ranges[inside][0], ends[0]), min(ranges[inside][1], ends[1])
    for group in tied_tensors(rounding):
        tensor = deciding_tensor(graph, group)
        chosen = ranges[tensor]
        if _holds_scores(rounding, group):
            chosen = (0.0, min(chosen[1] * _SCORE_MARGIN, 1.0))
        elif not _is_edge(graph, group):
            seen, producer = statistics[tensor], graph.producer(tensor)
            if seen.positions > 1:
                chosen = least_error_range(seen, _importance(graph, tensor, len(seen.values)))
            elif producer and producer.op_type not in _BOUNDED_OPS:
                chosen = (chosen[0] * _POOLED_MARGIN, chosen[1] * _POOLED_MARGIN)
        ranges.update(dict.fromkeys(group, chosen))
    return ranges


def is_unclipped(rounding: Rounding, group: tuple[str, ...]) -> bool:
    """Calibration cannot show what an application would miss in a clipped edge, or score."""
    return _is_edge(rounding.graph, group) or _holds_scores(rounding, group)


def _is_edge(graph: Graph, group: tuple[str, ...]) -> bool:
    return not {*graph.inputs, *graph.outputs}.isdisjoint(group)


def _holds_scores(rounding: Rounding, group: tuple[str, ...]) -> bool:
    """Whether it has only Sigmoids' values, which are only moved about on their way out."""
    graph, waiting = rounding.fused.graph, [group[0]]
    if not _is_from_sigmoids(graph, group[0]):
        return False
    while waiting:
        for reader in graph.consumers(waiting.pop()):
            if reader.op_type not in _MOVING_OPS:
                return False
            waiting += reader.output
    return True


def _is_from_sigmoids(graph: Graph, tensor: str) -> bool:
    writer = graph.producer(tensor)
    if writer and writer.op_type in _MOVING_OPS:
        moved = writer.input if writer.op_type == "Concat" else writer.input[:1]
        return all(_is_from_sigmoids(graph, each) for each in moved)
    return writer is not None and writer.op_type == "Sigmoid"


def clippable_groups(
    rounding: Rounding, statistics: Mapping[str, ChannelStatistics]
) -> dict[str, tuple[str, ...]]:
    """The tied feature maps inside the model, by their deciding tensor."""
    graph, groups = rounding.graph, {}
    for group in tied_tensors(rounding):
        seen = statistics[tensor := deciding_tensor(graph, group)]
        has_range = 0 < np.ptp(seen.extent) < np.finfo(np.float32).max
        if has_range and not seen.is_pooled and not is_unclipped(rounding, group):
            groups[tensor] = group
    return groups


def least_harm_range(seen: ChannelStatistics, sensitivity: Array) -> Range:
    """`sensitivity` is a histogram of the outputs' squared gradients, over the tensor's extent."""
    return _best_range(seen.extent, sensitivity, _SENSITIVE_CLIPPING_WEIGHT)


def _saturation(node: NodeProto) -> Range | None:
    """The inputs beyond which an activation's INT8 output no longer changes, as the toolkit's own
    calibration has them."""
    if node.op_type != "HardSigmoid":
        return {"Sigmoid": (-7.0, 7.0), "Tanh": (-3.2, 3.2)}.get(node.op_type)
    slope, offset = attribute(node, "alpha", 0.2), attribute(node, "beta", 0.5)
    return (min(-offset / slope, 0), max((1 - offset) / slope, 0)) if slope > 0 else None


def least_error_range(seen: ChannelStatistics, importance: Array) -> Range:
    """`importance` weighs each channel's squared error."""
    low, high = seen.extent
    if not 0 < high - low < np.finfo(np.float32).max:
        return low, high
    share = seen.positions * seen.lows.shape[1] / seen.values.shape[1]
    weights = np.zeros(BINS)
    extremes = ((seen.lows, 1.0), (seen.highs, 1.0)) if share > 1 else ()
    for values, count in ((seen.values, share), *extremes):
        bins = np.clip((values - low) * (BINS / (high - low)), 0, BINS - 1).astype(np.intp)
        # Zero is always on the grid, so it is never rounded.
        counted = np.where(values == 0, 0, count * importance[:, None])
        weights += np.bincount(bins.ravel(), counted.ravel(), BINS)
    return _best_range(seen.extent, weights, _CLIPPING_WEIGHT)


def _best_range(extent: Range, weights: Array, clipping_weight: float) -> Range:
    """`weights` is a histogram over the extent."""
    low, high = extent
    centres = low + (np.arange(BINS) + 0.5) * (high - low) / BINS
    lows, highs = low * _FRACTIONS, high * _FRACTIONS
    clipped_low = np.maximum(lows[:, None] - centres, 0) ** 2 @ weights
    clipped_high = np.maximum(centres - highs[:, None], 0) ** 2 @ weights
    rounded = _rounding_error(centres, weights, (highs - lows[:, None]) / 255)
    error = rounded + clipping_weight * (clipped_low[:, None] + clipped_high)
    best_low, best_high = np.unravel_index(error.argmin(), error.shape)
    return float(lows[best_low]), float(highs[best_high])


def _rounding_error(values: Array, weights: Array, steps: Array) -> Array:
    """A twelfth of the step's square for each value, but never more than the value's own square."""
    order = np.argsort(np.abs(values))
    squares, usual = values[order] ** 2, steps**2 / 12
    below = np.interp(usual, squares, np.cumsum(weights[order]), left=0)
    vanished = np.interp(usual, squares, np.cumsum(weights[order] * squares), left=0)
    error: Array = vanished + usual * (weights.sum() - below)
    return error


def _importance(graph: Graph, tensor: str, channels: int) -> Array:
    """How strongly the tensor's readers amplify an error in each channel."""
    total = np.zeros(channels)
    for reader in graph.consumers(tensor):
        energy = input_channel_energy(graph, reader) if reader.input[0] == tensor else None
        if energy is not None and len(energy) == channels and energy.any():
            total += energy / energy.mean()
        else:
            total += 1
    return total if total.any() else total + 1
