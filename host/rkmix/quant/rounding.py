"""Where the toolkit rounds, and to which grid, for any set of INT8 units.

The fake-quant model and training both follow this one description. It was found by experiment, and
is tested against the simulator operator by operator. 16-bit layers count as exact.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
from onnx import NodeProto

from rkmix.graph.editor import attribute
from rkmix.graph.fused_model import FusedModel, Range
from rkmix.graph.fusion import CONVOLUTIONS
from rkmix.graph.units import Unit
from rkmix.graph.vendor_ops import lower_vendor_ops
from rkmix.quant.fake_quant import CALLER, Quantizers
from rkmix.quant.grid import Grid, round_bias
from rkmix.quant.kernels import round_keeping_sums
from rkmix.quant.level import Level, apply_levels
from rkmix_agent.arrays import Array

Reading = tuple[str, str]  # a tensor, and the unit or the caller that reads it

# A convolution hands its sums unrounded to any other operator of its unit but a HardSigmoid.
# These two kinds do so only for these operators.
_UNROUNDED_AFTER_TRANSPOSED = ("Relu", "Clip")
_UNROUNDED_AFTER_DEPTHWISE = ("Relu", "Clip", "PRelu", "Elu")
# Below the first figure an activation's output is zero; above zero, it trails its input by at most
# the second.
_ACTIVATION_BOUNDS = {
    "Relu": (0.0, 0.0),
    "HardSwish": (-3.0, 0.375),
    "exGelu": (-6.0, 0.17),
    "exSwish": (-12.0, 0.28),
    "exMish": (-12.0, 0.14),
}


@dataclass(frozen=True)
class Tuning:
    """What rkmix changes in the toolkit's calibration.

    A convolution's bias takes its `weight_shifts` entry when its weights are INT8, and its
    `input_shifts` entry when its input is. `mean_shift` belongs to one variant, and is added
    last. All three are keyed by the bias's name.
    """

    ranges: Mapping[str, Range] = field(default_factory=dict)
    weight_shifts: Mapping[str, Array] = field(default_factory=dict)
    input_shifts: Mapping[str, Array] = field(default_factory=dict)
    levels: tuple[Level, ...] = ()
    kept_sums: tuple[str, ...] = ()  # depthwise weights whose rounding keeps each kernel's sum
    mean_shift: Mapping[str, Array] = field(default_factory=dict)

    def rounding_only(self, tensors: Collection[str]) -> "Tuning":
        """With only the levels of these tensors, whose ranges and shifts are put in place."""
        levels = tuple(level for level in self.levels if level.tensor in tensors)
        ranges, weights, inputs = dict(self.ranges), {**self.weight_shifts}, {**self.input_shifts}
        for level in levels:
            ranges |= level.ranges
            weights |= level.weight_shifts
            inputs |= level.input_shifts
        return Tuning(ranges, weights, inputs, levels, self.kept_sums, self.mean_shift)


@dataclass(frozen=True)
class Follower:
    """A tensor inside a unit whose range is `offset` plus `slope` times the peak of `leader`'s."""

    tensor: str
    unit: str
    leader: str
    offset: Range
    slope: Range

    def span(self, leading: Range) -> Range:
        peak = max(-leading[0], leading[1])
        return self.offset[0] + self.slope[0] * peak, self.offset[1] + self.slope[1] * peak


class Rounding:
    """`graph` is the fused model in standard ONNX. A lowered operator's nodes share its name."""

    def __init__(self, fused: FusedModel, per_channel: bool = True) -> None:
        self.fused, self.units = fused, fused.units
        self.graph = fused.graph.copy()
        lower_vendor_ops(self.graph)
        self.per_channel = per_channel
        self._rounded_constants: dict[str, dict[tuple[str, str], Array]] = {}
        self._weight_grids: dict[str, Grid] = {}
        self.unit_of = {node: unit.name for unit in self.units.units for node in unit.nodes}
        self.nodes_of: dict[str, list[NodeProto]] = defaultdict(list)
        for node in self.graph.nodes:
            self.nodes_of[self.unit_of[node.name]].append(node)
        self.edges = {
            edge.tensor: edge
            for edge in self.units.edges
            if edge.is_float and edge.tensor in fused.ranges
        }
        self.followers = {each.tensor: each for each in self._find_followers()}
        self._followers_of: dict[str, list[Follower]] = defaultdict(list)
        for follower in self.followers.values():
            self._followers_of[follower.leader].append(follower)
        # By unit, the tensors that are rounded inside it when it is INT8.
        self.inner_tensors = {unit.name: self._rounded_inside(unit) for unit in self.units.units}

    def ranges(self, tuning: Tuning) -> dict[str, Range]:
        return {**self.fused.ranges, **tuning.ranges}

    def grid(self, tensor: str, tuning: Tuning) -> Grid:
        follower = None if tensor in self.fused.ranges else self.followers[tensor]
        name = follower.leader if follower else tensor
        span = tuning.ranges.get(name, self.fused.ranges[name])
        return Grid.spanning(*(follower.span(span) if follower else span))

    def with_followers(self, ranges: Mapping[str, Range]) -> dict[str, Range]:
        """Adds the toolkit's ranges that follow these. Even where the simulator does not round to
        them, a board may spread an activation's lookup table over them."""
        return {**ranges} | {
            follower.tensor: follower.span(span)
            for leader, span in ranges.items()
            for follower in self._followers_of.get(leader, ())
            if follower.tensor in self.fused.ranges
        }

    def free_inner_tensors(self, unit: str) -> list[str]:
        return [tensor for tensor in self.inner_tensors[unit] if tensor not in self.followers]

    def weight_axes(self, node: NodeProto) -> tuple[int, ...]:
        """Those along which a convolution's weights share a scale."""
        axes = range(self.graph.constants[node.input[1]].ndim)
        return tuple(x for x in axes if not (self.per_channel and x == channel_axis(node)))

    def own_bias(self, node: NodeProto) -> str | None:
        """The name of a convolution's bias, if no other node shares it."""
        if node.op_type != "Conv" or any(self.graph.constant(node, i) is None for i in (1, 2)):
            return None
        return node.input[2] if self.graph.sole_consumer(node.input[2]) is node else None

    def rounded_constants(self, unit: str) -> dict[tuple[str, str], Array]:
        """Without the convolutions' biases, whose grids depend on the tuning."""
        if unit not in self._rounded_constants:
            self._rounded_constants[unit] = {
                (node.name, name): grid.round(self.graph.constants[name])
                for node in self.nodes_of[unit]
                for position, name in enumerate(node.input)
                if (grid := self._constant_grid(node, position))
            }
        return self._rounded_constants[unit]

    def variant_quantizers(self, lifted: Collection[str], tuning: Tuning) -> Quantizers:
        int8, readings = self._variant_roundings(lifted)
        inner = {(tensor, unit) for unit in int8 for tensor in self.inner_tensors[unit]}
        return self._quantizers(int8, readings | inner, tuning)

    def variant_tuning(
        self, lifted: Collection[str], tuning: Tuning, split: Collection[str] = ()
    ) -> Tuning:
        """With only the levels that apply. None does at the `split`, where the CPU takes over."""
        rounded = {tensor for tensor, _ in self._variant_roundings(lifted)[1]}
        crossing = {level.tensor for level in tuning.levels if level.ranges.keys() & {*split}}
        return tuning.rounding_only(rounded - crossing)

    def variant_constants(self, lifted: Collection[str], tuning: Tuning) -> dict[str, Array]:
        """The weights and biases that change, unrounded and by name. `tuning` is the variant's."""
        return self._changed_constants(*self._variant_roundings(lifted), tuning)

    def with_constants(self, constants: Mapping[str, Array]) -> "Rounding":
        other = Rounding(self.fused, self.per_channel)
        other.graph.constants |= constants
        return other

    def source_quantizers(
        self, units: Collection[str], tensors: Collection[str], tuning: Tuning
    ) -> Quantizers:
        """Only the insides of `units`, and `tensors` for all their readers. A follower goes with
        its leader and not with its unit, so that the two are tuned together."""
        inner = {(tensor, unit) for unit in units for tensor in self.free_inner_tensors(unit)}
        followers = (each for tensor in tensors for each in self._followers_of.get(tensor, ()))
        inner |= {(x.tensor, x.unit) for x in followers if x.tensor in self.inner_tensors[x.unit]}
        return self._quantizers(set(units), self._readings(tensors) | inner, tuning)

    def _find_followers(self) -> Iterator[Follower]:
        for node in self.fused.graph.nodes:
            unit = self.unit_of[node.name]
            # An attribute marks a Swish of another steepness.
            if node.op_type in _ACTIVATION_BOUNDS and not node.attribute:
                if node.input[0] not in self.edges and node.input[0] in self.fused.ranges:
                    offset = _ACTIVATION_BOUNDS[node.op_type]
                    yield Follower(node.input[0], unit, node.output[0], offset, (0, 1))
            elif node.op_type == "exMatMul" and node.input[1] in self.edges:
                # Its second operand is rounded once more, to a symmetric grid.
                for step in (step for step in self.nodes_of[unit] if step.op_type == "MatMul"):
                    yield Follower(step.input[1], unit, node.input[1], (0, 0), (-128 / 127, 1))

    def _rounded_inside(self, unit: Unit) -> list[str]:
        nodes = self.nodes_of[unit.name] if unit.quantized else []
        inside = [
            node.output[0]
            for node, following in pairwise(nodes)
            if node.output[0] in self.fused.ranges
            # Attention rounds its scores and its weights.
            and (node.name == following.name or self._hands_on_rounded(node))
        ]
        operands = (node.input[1] for node in nodes if node.op_type == "MatMul")
        return inside + [tensor for tensor in operands if tensor in self.followers]

    def _hands_on_rounded(self, node: NodeProto) -> bool:
        reader = self.fused.graph.consumers(node.output[0])[0].op_type
        if node.op_type == "ConvTranspose":
            return reader not in _UNROUNDED_AFTER_TRANSPOSED
        weights, groups = self.graph.constant(node, 1), attribute(node, "group", 1)
        if groups > 1 and weights is not None and weights.shape[:2] == (groups, 1):
            return reader not in _UNROUNDED_AFTER_DEPTHWISE
        return reader == "HardSigmoid"

    def _readings(self, tensors: Iterable[str]) -> set[Reading]:
        edges = [self.edges[tensor] for tensor in tensors]
        outputs = {(edge.tensor, CALLER) for edge in edges if edge.is_output}
        return outputs | {(edge.tensor, unit) for edge in edges for unit in edge.consumers}

    def _variant_roundings(self, lifted: Collection[str]) -> tuple[set[str], set[Reading]]:
        """A tensor is rounded for its reader if either of the two is INT8. The caller, and a unit
        that the toolkit keeps in FP16, also get it rounded if another reader is INT8."""
        liftable = set(self.units.liftable)
        int8, readings = liftable.difference(lifted), set()
        for tensor, unit in self._readings(self.edges):
            edge = self.edges[tensor]
            readers = [unit] if unit in liftable else edge.consumers
            if edge.producer in int8 or not int8.isdisjoint(readers):
                readings.add((tensor, unit))
        return int8, readings

    def _quantizers(self, units: set[str], readings: set[Reading], tuning: Tuning) -> Quantizers:
        grids, tuning = {}, tuning.rounding_only({tensor for tensor, _ in readings})
        for tensor, unit in readings:
            readers = [node.name for node in self.nodes_of.get(unit, ()) if tensor in node.input]
            for reader in [CALLER] if unit == CALLER else readers:
                grids[reader, tensor] = self.grid(tensor, tuning)
        changed = self._changed_constants(units, readings, tuning)
        constants = {(self.graph.consumers(x)[0].name, x): value for x, value in changed.items()}
        for unit in units:
            constants |= self.rounded_constants(unit)
            for node in self.nodes_of[unit]:
                weights, bias = self._weight_grids.get(node.name), self.graph.constant(node, 2)
                if weights and node.input[1] in changed:
                    # The recipe gives changed weights their grids, and a dead channel a step of 1.
                    axes = self.weight_axes(node)
                    weights = Grid.of_weights(changed[node.input[1]], axes, dead_scale=1)
                    constants[node.name, node.input[1]] = weights.round(changed[node.input[1]])
                if weights and bias is not None and node.input[0] in self.fused.ranges:
                    key, inputs = (node.name, node.input[2]), self.grid(node.input[0], tuning)
                    constants[key] = round_bias(constants.get(key, bias), inputs, weights)
        return Quantizers(grids, constants)

    def _changed_constants(
        self, units: set[str], readings: set[Reading], tuning: Tuning
    ) -> dict[str, Array]:
        changed = self._corrected_biases(units, readings, tuning)
        for name in tuning.kept_sums:
            if self.unit_of[self.graph.consumers(name)[0].name] in units:
                changed[name] = round_keeping_sums(self.graph.constants[name])
        changed |= apply_levels(tuning.levels, self.graph.constants | changed)
        for name, shift in tuning.mean_shift.items():
            changed[name] = changed.get(name, self.graph.constants[name]) + shift
        return changed

    def _corrected_biases(
        self, units: set[str], readings: set[Reading], tuning: Tuning
    ) -> dict[str, Array]:
        biases = {}
        for unit in units.union(unit for _, unit in readings):
            for node in self.nodes_of.get(unit, ()):
                if (name := self.own_bias(node)) and name in tuning.weight_shifts:
                    bias = self.graph.constants[name]
                    if unit in units:
                        bias = bias + tuning.weight_shifts[name]
                    if (node.input[0], unit) in readings:
                        bias = bias + tuning.input_shifts.get(name, 0)
                    biases[name] = bias
        return biases

    def _constant_grid(self, node: NodeProto, position: int) -> Grid | None:
        value = self.graph.constant(node, position)
        if value is None or value.dtype != np.float32:
            return None
        if node.op_type in CONVOLUTIONS and position == 1:
            self._weight_grids[node.name] = Grid.of_weights(value, self.weight_axes(node))
            return self._weight_grids[node.name]
        entry = self.fused.cfg["quantize_parameters"].get(node.input[position])
        if not entry or len(entry["scale"]) != 1 or entry["dtype"] == "int32":
            return None
        bits = int(entry["dtype"].removeprefix("int"))
        return Grid(entry["scale"][0], entry["zero_point"][0], bits)


def channel_axis(node: NodeProto) -> int:
    """Of a convolution's weights."""
    return 1 if node.op_type == "ConvTranspose" and attribute(node, "group", 1) == 1 else 0
