"""The best student that statistics alone can give, before any gradient."""

from dataclasses import dataclass

import numpy as np
import torch

from rkmix.core.variant import Variant
from rkmix.errors import InputError
from rkmix.graph.fused_model import FusedModel, Range
from rkmix.inputs.workload import Workload
from rkmix.progress import SILENT, Progress
from rkmix.quant.qat.data import TrainingData, make_batch
from rkmix.quant.qat.network import Network
from rkmix.quant.qat.objective import Objective, inner_tensors
from rkmix.quant.qat.student import Student
from rkmix.quant.rounding import Tuning
from rkmix.quant.source import SourceModel
from rkmix.quant.tuner import Tuner
from rkmix.search.split import unrounded_units

# Of an output's energy: above FP32's own rounding, and far below INT8's.
_TOLERANCE = 1e-6


@dataclass(frozen=True)
class Start:
    fused: FusedModel
    ranges: dict[str, Range]  # of every tensor
    student: Student
    objective: Objective
    inner: list[str]


def make_start(
    tuner: Tuner,
    tuning: Tuning,
    source: SourceModel,
    workload: Workload,
    variant: Variant,
    data: TrainingData,
    device: torch.device,
    progress: Progress = SILENT,
) -> Start:
    """`source` calibrates on training samples."""
    rounding, seen = tuner.rounding, tuner.statistics
    teacher = Network(rounding.graph, device, source.batch)
    check_reproduces(teacher, source)
    objective = Objective(teacher, workload, source.views, data)

    lifted, split = unrounded_units(rounding.units, variant), variant.split

    # Training starts from the variant's own weights and biases.
    tuning = rounding.variant_tuning(lifted, tuning, split)
    rounding = rounding.with_constants(rounding.variant_constants(lifted, tuning))
    changed = [tensor for level in tuning.levels for tensor in level.ranges]
    if changed:
        progress.stage("Measuring the levelled channels")
        seen = Tuner(rounding, source.views, source.feeds).statistics
    student = Student(rounding, lifted, tuning.ranges, seen, device, teacher.fixed, split)
    inner = inner_tensors(rounding, changed)
    return Start(rounding.fused, rounding.ranges(tuning), student, objective, inner)


@torch.no_grad()
def check_reproduces(network: Network, source: SourceModel) -> None:
    sample = source.tuning_samples[0]
    remedy = "Tuning does not support this model; export a variant with more layers in FP16."
    try:
        outputs, _ = network.run(make_batch(source.inputs, [sample.arrays()], network.device))
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        raise InputError(f"PyTorch cannot run the model ({error}). {remedy}") from error
    expected = source.fp32_outputs(sample)
    for name, output, truth in zip(source.output_names, outputs, expected, strict=True):
        found = output[0].cpu().numpy()
        limit = _TOLERANCE * np.square(truth).sum()
        if found.shape != truth.shape or not np.square(found - truth).sum() <= limit:
            raise InputError(f"PyTorch does not reproduce the model's output '{name}'. {remedy}")
