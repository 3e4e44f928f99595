"""How much the outputs depend on each tensor's values, by their size.

A detector's outputs hang on the few places that hold an object, and those have the largest values.
A tensor's own squared error cannot know that. One backward pass shows it for every tensor at once.
"""

from collections.abc import Collection, Mapping

import numpy as np
import torch

from rkmix.core.deadline import Deadline
from rkmix.progress import Progress
from rkmix.quant.qat.data import make_batch
from rkmix.quant.qat.network import Network
from rkmix.quant.qat.objective import standardised
from rkmix.quant.qat.start import check_reproduces
from rkmix.quant.qat.threads import one_thread
from rkmix.quant.ranges import BINS
from rkmix.quant.rounding import Rounding
from rkmix.quant.source import SourceModel
from rkmix.quant.statistics import ChannelStatistics
from rkmix_agent.arrays import Array


@one_thread()
def sensitivities(
    rounding: Rounding,
    statistics: Mapping[str, ChannelStatistics],
    tensors: Collection[str],
    source: SourceModel,
    count: int,
    progress: Progress,
    deadline: Deadline,
) -> dict[str, Array]:
    """For each tensor, its values' squared gradients, summed in `BINS` bins over its extent.
    Raises `InputError` if PyTorch cannot run the model."""
    network = Network(rounding.graph, torch.device("cpu"), source.batch)
    check_reproduces(network, source)
    random, sums = torch.Generator().manual_seed(0), {name: np.zeros(BINS) for name in tensors}
    for sample in source.tuning_samples[:count]:
        deadline.check()
        batch = make_batch(source.inputs, [sample.arrays()], network.device)
        inputs = {name: x.requires_grad_(x.is_floating_point()) for name, x in batch.items()}
        outputs, inside = network.run(inputs, tensors)
        # The gradient of a random sum of the outputs has, on average, the energy of them all.
        total = torch.zeros(())
        for output in map(standardised, source.views, outputs):
            signs = torch.randn(output.shape, generator=random)
            total = total + (output * signs).sum() / output.detach().norm().clamp(min=1e-6)
        inside = {name: x for name, x in inside.items() if x.requires_grad}
        if not inside or not total.requires_grad:
            break
        gradients = torch.autograd.grad(total, [*inside.values()], allow_unused=True)
        for (name, x), gradient in zip(inside.items(), gradients, strict=True):
            if gradient is not None:
                (low, high), values = statistics[name].extent, x.detach().flatten()
                bins = ((values - low) * (BINS / (high - low))).long().clamp(0, BINS - 1)
                # Zero is always on the grid, so it is never rounded.
                weights = gradient.flatten().square() * (values != 0)
                sums[name] += torch.bincount(bins, weights, BINS).numpy()
        progress.advance()
    return {name: each for name, each in sums.items() if 0 < each.sum() < np.inf}
