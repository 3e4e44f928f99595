"""A variant with trainable convolutions and ranges, rounded just where the toolkit rounds it.

Parameters are changes from the starting point, each in its own layer's natural unit. So one
learning rate suits every model, however unevenly its channels are scaled.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from onnx import NodeProto
from torch import Tensor, nn

from rkmix.graph.cutting import nodes_behind
from rkmix.graph.editor import Graph, attribute
from rkmix.graph.fused_model import Range
from rkmix.graph.fusion import CONVOLUTIONS
from rkmix.quant.grid import Grid, round_bias
from rkmix.quant.qat.network import Batch, Network
from rkmix.quant.qat.straight_through import pass_through, round_activations
from rkmix.quant.ranges import is_unclipped, tied_tensors
from rkmix.quant.rounding import Follower, Rounding, Tuning, channel_axis
from rkmix.quant.statistics import ChannelStatistics
from rkmix_agent.arrays import Array
from rkmix_agent.batch import SINGLE, FixedBatch


@dataclass(frozen=True)
class Learned:
    constants: Mapping[str, Array]  # weights and biases, unrounded
    ranges: Mapping[str, Range]  # of every tensor that the variant rounds


class _Convolution(nn.Module):
    """A change in the weights leaves the output's mean alone: only `shift` moves that."""

    start: Tensor
    weight_unit: Tensor
    bias: Tensor | None
    bias_unit: Tensor
    input_means: Tensor | None

    def __init__(
        self,
        node: NodeProto,
        weights: Tensor,
        bias: Tensor | None,
        seen: Mapping[str, ChannelStatistics],
    ) -> None:
        super().__init__()
        self.node, self.names = node, [name for name in node.input[1:] if name]
        groups, is_plain = attribute(node, "group", 1), node.op_type == "Conv"
        others = [axis for axis in range(weights.ndim) if axis != channel_axis(node)]
        size = weights.square().mean(others, keepdim=True).sqrt()
        self.change = nn.Parameter(torch.zeros_like(weights))
        self.gain = nn.Parameter(torch.zeros_like(size))
        self.shift = nn.Parameter(torch.zeros_like(size.flatten() if bias is None else bias))

        before, after = seen.get(node.input[0]), seen.get(node.output[0])
        means = weights.new_tensor(before.values.mean(axis=1)) if before and is_plain else None
        self.register_buffer("start", weights.clone())
        # The changes of a wide layer's weights add up, so each has to be smaller.
        self.register_buffer("weight_unit", size / math.sqrt(weights.numel() / size.numel()))
        self.register_buffer("bias", None if bias is None else bias.clone())
        self.register_buffer("bias_unit", weights.new_tensor(after.values.std(1) if after else 0))
        self.register_buffer("input_means", None if means is None else means.view(groups, -1, 1))

    def forward(self) -> list[Tensor]:
        weights = torch.addcmul(self.start, self.change, self.weight_unit) * self.gain.exp()
        if self.bias is None:
            return [weights]
        bias = self.bias + self.shift * self.bias_unit
        if self.input_means is not None:
            bias = bias - self._response(weights - self.start, self.input_means)
        return [weights, bias]

    @staticmethod
    def _response(weights: Tensor, inputs: Tensor) -> Tensor:
        """To an input that is the same everywhere, given by group and channel."""
        taps = weights.flatten(2)
        summed = taps.sum(2) if taps.shape[2] > 1 else taps
        return (summed.reshape(len(inputs), -1, weights.shape[1]) @ inputs).flatten()


def _is_trainable(graph: Graph, node: NodeProto) -> bool:
    """Weights of only 0 and 1, such as a shuffle's, are lossless: any change would add rounding."""
    names = [name for name in node.input[1:] if name]
    return (
        node.op_type in CONVOLUTIONS
        and all(name in graph.constants and graph.sole_consumer(name) is node for name in names)
        and not np.isin(graph.constants[names[0]], (0, 1)).all()
    )


def _has_learned_range(graph: Graph, inner: str) -> bool:
    """Checkpoints hold one for the steps of attention and the input of a HardSigmoid."""
    writer, reader = graph.producer(inner), graph.consumers(inner)[0]
    return bool(writer and writer.name == reader.name) or reader.op_type == "HardSigmoid"


class Student(nn.Module):
    """Inputs and outputs keep their ranges, so code that reads raw buffers still works. So do
    scores, and the tensors of a `split`. What follows those is not trained, since a decoder may
    stand in. Without `seen`, only the ranges are trained."""

    bounds: Tensor

    def __init__(
        self,
        rounding: Rounding,
        lifted: Collection[str],
        tuned_ranges: Mapping[str, Range],
        seen: Mapping[str, ChannelStatistics] | None,
        device: torch.device,
        fixed: FixedBatch = SINGLE,
        split: Collection[str] = (),
    ) -> None:
        super().__init__()
        graph, tuning = rounding.graph, Tuning(tuned_ranges)
        self._network = network = Network(graph, device, fixed)
        self._rounding = rounding
        quantizers = rounding.variant_quantizers(lifted, tuning)
        self._readings = set(quantizers.grids)
        self._rounded_constants = {
            key: torch.as_tensor(value, device=device)
            for key, value in quantizers.constants.items()
        }
        self.convolutions = nn.ModuleList()
        on_npu = nodes_behind(graph.nodes, split) if split else graph.nodes
        for node in on_npu:
            if seen is None or not _is_trainable(graph, node):
                continue
            bias, weights = graph.constant(node, 2), network.constants[node.input[1]]
            start = None if bias is None else weights.new_tensor(bias)
            self.convolutions.append(_Convolution(node, weights, start, seen))

        rounded = {tensor for _, tensor in quantizers.grids}
        inner = sorted(rounded - rounding.edges.keys() - rounding.followers.keys())
        fixed_inner = [tensor for tensor in inner if not _has_learned_range(graph, tensor)]
        groups = [group for group in tied_tensors(rounding) if rounded.intersection(group)]
        groups += [(tensor,) for tensor in inner if tensor not in fixed_inner]
        self._grid_of = {tensor: index for index, group in enumerate(groups) for tensor in group}
        ranges = rounding.ranges(tuning)
        bounds = torch.tensor([ranges[group[0]] for group in groups], dtype=torch.float64)
        bounds = bounds.view(-1, 2).to(device)
        self.register_buffer(
            "bounds",
            bounds.clamp(bounds.new_tensor([-math.inf, 0]), bounds.new_tensor([0, math.inf])),
        )
        is_fixed = [is_unclipped(rounding, x) or not {*split}.isdisjoint(x) for x in groups]
        self.stretch = nn.Parameter(torch.zeros(len(groups), 2, device=device))
        # The gradient is masked, and not the value, so a checkpoint's ranges all come back.
        is_free = 1 - self.stretch.new_tensor(is_fixed)[:, None]
        self.stretch.register_hook(is_free.mul)  # type: ignore[no-untyped-call]

        followers = [each for each in rounding.followers.values() if each.tensor in rounded]
        followers += [Follower(x, "", "", ranges[x], (0, 0)) for x in fixed_inner]
        self._leaders = [self._grid_of.get(each.leader, 0) for each in followers]
        self._offsets = bounds.new_tensor([each.offset for each in followers]).view(-1, 2)
        self._slopes = bounds.new_tensor([each.slope for each in followers]).view(-1, 2)
        self._grid_of |= {each.tensor: index for index, each in enumerate(followers, len(groups))}

    def forward(
        self, inputs: Batch, watched: Collection[str] = ()
    ) -> tuple[list[Tensor], dict[str, Tensor]]:
        lows, highs = self._ranges().unbind(1)
        together = Grid.between(lows, highs, xp=torch)
        grids = list(map(Grid, together.scale.tolist(), together.zero_point.tolist()))
        learned = list(
            zip(together.scale.float(), (-lows / together.scale).float(), grids, strict=True)
        )
        made: dict[str, Tensor] = {}
        for layer in self.convolutions:
            (weights, *bias), node = layer(), layer.node
            if (node.name, node.input[1]) in self._rounded_constants:
                grid = Grid.of_weights(weights.detach(), self._rounding.weight_axes(node), torch)
                weights = pass_through(weights, grid.round(weights.detach(), torch))
                if bias and node.input[0] in self._grid_of:
                    source = grids[self._grid_of[node.input[0]]]
                    bias = [pass_through(bias[0], round_bias(bias[0].detach(), source, grid))]
            made.update(zip(layer.names, [weights, *bias], strict=True))

        def read(node: str, name: str, value: Tensor) -> Tensor:
            if name in self._network.constants:
                return made.get(name, self._rounded_constants.get((node, name), value))
            if (node, name) not in self._readings:
                return value
            if name not in made:
                made[name] = round_activations(value, *learned[self._grid_of[name]])
            return made[name]

        return self._network.run(inputs, watched, read)

    @torch.no_grad()
    def learned(self) -> Learned:
        constants = {
            name: value.cpu().numpy()
            for layer in self.convolutions
            for name, value in zip(layer.names, layer(), strict=False)
        }
        ranges = [(low, high) for low, high in self._ranges().tolist()]
        known = self._rounding.fused.ranges
        return Learned(constants, {x: ranges[i] for x, i in self._grid_of.items() if x in known})

    def _ranges(self) -> Tensor:
        own = self.bounds * self.stretch.double().exp()
        peaks = own[self._leaders].abs().amax(1, keepdim=True)
        return torch.cat([own, self._offsets + self._slopes * peaks])
