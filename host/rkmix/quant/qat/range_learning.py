"""A short distillation that moves only ranges, for transformers.

Their few huge values have to be clipped, and each block then errs in the same direction. Probing
one range at a time cannot see that; a gradient through all the roundings can.
"""

from collections.abc import Sequence
from functools import cache

import torch
from torch.optim.adam import Adam

from rkmix.core.deadline import Deadline
from rkmix.graph.fused_model import Range
from rkmix.inputs.workload import Sample
from rkmix.progress import Progress
from rkmix.quant.qat.data import make_batch
from rkmix.quant.qat.network import Network
from rkmix.quant.qat.objective import output_distance
from rkmix.quant.qat.start import check_reproduces
from rkmix.quant.qat.student import Student
from rkmix.quant.qat.threads import one_thread
from rkmix.quant.rounding import Rounding, Tuning
from rkmix.quant.source import SourceModel

_BATCH, _LEARNING_RATE = 2, 0.04


@one_thread()
def learn_ranges(
    rounding: Rounding,
    tuning: Tuning,
    source: SourceModel,
    samples: Sequence[Sample],
    steps: int,
    progress: Progress,
    deadline: Deadline,
) -> dict[str, Range]:
    """With every layer in INT8. Raises `InputError` if PyTorch cannot run the model."""
    device = torch.device("cpu")
    check_reproduces(Network(rounding.graph, device, source.batch), source)
    rounding = rounding.with_constants(rounding.variant_constants((), tuning))
    student = Student(rounding, (), tuning.ranges, None, device, source.batch)
    optimiser = Adam([student.stretch], betas=(0.9, 0.99), eps=1e-12)
    fp32_outputs = cache(source.fp32_outputs)
    for step in range(steps):
        deadline.check()
        drawn = [samples[(step * _BATCH + index) % len(samples)] for index in range(_BATCH)]
        outputs, _ = student(make_batch(source.inputs, [x.arrays() for x in drawn], device))
        truths = zip(*map(fp32_outputs, drawn), strict=True)
        wanted = (torch.stack([*map(torch.tensor, truth)]) for truth in truths)
        optimiser.zero_grad()
        loss = torch.stack([*map(output_distance, source.views, outputs, wanted)]).mean()
        loss.backward()  # type: ignore[no-untyped-call]
        optimiser.param_groups[0]["lr"] = _LEARNING_RATE * (1 - step / steps)
        # The root of a value that was rounded to zero has no finite gradient.
        if student.stretch.grad is not None and student.stretch.grad.isfinite().all():
            optimiser.step()
        progress.advance()
    return dict(student.learned().ranges)
