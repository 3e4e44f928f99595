"""What training minimises, and how it is judged on the held-out samples."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rkmix.inputs.agreement_setup import judge_outputs
from rkmix.inputs.workload import Sample, Workload
from rkmix.quant.output_views import OutputView
from rkmix.quant.qat.data import TrainingData, draw, make_batch, vary
from rkmix.quant.qat.network import Batch, Network
from rkmix.quant.qat.student import Student
from rkmix.quant.rounding import Rounding
from rkmix_agent.arrays import Array
from rkmix_agent.metrics import create_metric
from rkmix_agent.metrics.agreement import Agreement
from rkmix_agent.metrics.classification import TopK
from rkmix_agent.metrics.detection import MeanAveragePrecision
from rkmix_agent.metrics.interface import MetricSpec
from rkmix_agent.metrics.segmentation import MeanIoU

_INNER_TENSORS = 8
# Rounding makes most probabilities zero, where a root or a logarithm has no slope to follow.
_PROBABILITY_FLOOR = 1e-3
_VALUES_IN_A_BATCH = {"cpu": 1 << 24, "cuda": 1 << 27}
_MAX_BATCH = 16


@dataclass(frozen=True)
class Check:
    """On the held-out samples, in PyTorch. Neither figure is a variant's accuracy."""

    loss: float
    drop: float  # in points, and on the high side


def inner_tensors(rounding: Rounding, changed: Collection[str]) -> list[str]:
    """Evenly spread. Matching them too tells each layer far more than the outputs alone can."""
    names = [name for name in rounding.edges if name not in (*changed, *rounding.graph.inputs)]
    positions = np.linspace(len(names) / 6, len(names), _INNER_TENSORS, endpoint=False)
    chosen = dict.fromkeys(names[int(position)] for position in positions if names)
    return [name for name in chosen if name not in rounding.graph.outputs]


def scored_output(workload: Workload) -> int:
    metric = workload.metric
    return int(metric.options.get("output", 0)) if isinstance(metric, MetricSpec) else 0


class Objective:
    """Distils from `teacher`. If the data has labels, cross-entropy takes the outputs' part."""

    def __init__(
        self, teacher: Network, workload: Workload, views: Sequence[OutputView], data: TrainingData
    ) -> None:
        self.teacher, self.data = teacher, data
        self._specs, self._views, self._scored = workload.inputs, views, scored_output(workload)
        graph = teacher.graph
        values = sum(np.prod(graph.shapes.get(node.output[0], 0)) for node in graph.nodes)
        fitting = _VALUES_IN_A_BATCH[teacher.device.type] // max(values, 1)
        self.batch_size = int(np.clip(fitting, 1, min(_MAX_BATCH, len(data.training))))
        if isinstance(spec := workload.agreement or workload.metric, MetricSpec):
            self._metric = create_metric(spec)
        else:  # a user's own metric knows only the validation samples
            self._metric = Agreement.of(judge_outputs(workload))

    def loss(self, student: Student, step: int, inner: Sequence[str]) -> Tensor:
        samples = draw(self.data, step, self.batch_size)
        rows = vary(self._specs, [s.arrays() for s in samples], step, self.data.labels is None)
        batch = make_batch(self._specs, rows, self.teacher.device)
        with torch.no_grad():
            wanted, wanted_inside = self.teacher.run(batch, inner)
        outputs, inside = student(batch, inner)
        loss = self._output_loss(samples, outputs, wanted)
        for name, truth in wanted_inside.items():
            energy = truth.square().mean().clamp(min=1e-12)
            loss = loss + functional.mse_loss(inside[name], truth) / energy / len(inner)
        return loss

    @torch.no_grad()
    def check(self, student: Student, samples: Sequence[Sample]) -> Check:
        loss, tallies, reference = 0.0, [], []
        for part, batch in self._batches(samples):
            outputs, wanted = student(batch)[0], self.teacher.run(batch)[0]
            loss += float(self._output_loss(part, outputs, wanted)) * len(part) / len(samples)
            for index, sample in enumerate(part):
                own, fp32 = ([x[index].cpu().numpy() for x in each] for each in (outputs, wanted))
                truth = self._truth(sample, fp32)
                tallies.append(self._metric.tally(own, truth))
                reference.append(self._metric.tally(fp32, truth))
        drop = self._metric.summarise(reference).points - self._metric.summarise(tallies).points
        # One more sample is counted as lost, so that a few lucky ones cannot end the training.
        return Check(loss, drop + 100 / len(samples))

    def _batches(self, samples: Sequence[Sample]) -> Iterator[tuple[Sequence[Sample], Batch]]:
        for start in range(0, len(samples), self.batch_size):
            part = samples[start : start + self.batch_size]
            yield part, make_batch(self._specs, [s.arrays() for s in part], self.teacher.device)

    def _truth(self, sample: Sample, fp32: Sequence[Array]) -> dict[str, Array]:
        """The sample's label if it has one, and else the FP32 model's answer."""
        metric, labels = self._metric, self.data.labels
        if isinstance(metric, TopK):
            label = labels[sample.name] if labels else fp32[metric.output].argmax()
            return {"label": np.array(label)}
        if isinstance(metric, Agreement):
            return metric.truth_from(fp32, sample.arrays())
        assert isinstance(metric, MeanAveragePrecision | MeanIoU)
        return dict(metric.truth_from(fp32))

    def _output_loss(
        self, samples: Sequence[Sample], outputs: Sequence[Tensor], wanted: Sequence[Tensor]
    ) -> Tensor:
        if labels := self.data.labels:
            scores = outputs[self._scored].flatten(1)
            if self._views[self._scored].probabilities:
                scores = (scores + _PROBABILITY_FLOOR).log()
            classes = torch.tensor([labels[s.name] for s in samples], device=scores.device)
            return functional.cross_entropy(scores, classes)
        pairs = zip(self._views, outputs, wanted, strict=True)
        return torch.stack([output_distance(*pair) for pair in pairs]).mean()


def standardised(view: OutputView, output: Tensor) -> Tensor:
    """So that plain distances mean something. Those of probabilities are then Hellinger's."""
    output = output.reshape(len(output), *output.shape[1:] or [1])
    if view.probabilities:
        return (output.clamp(min=0) + _PROBABILITY_FLOOR).sqrt()
    centre, scale = output.new_tensor(view.centre), output.new_tensor(view.scale)
    return (output.movedim(view.axis + 1, -1) - centre) / scale


def output_distance(view: OutputView, output: Tensor, wanted: Tensor) -> Tensor:
    """As a share of the FP32 output's energy."""
    found, truth = standardised(view, output), standardised(view, wanted)
    energy = wanted.sum() if view.probabilities else truth.square().sum()
    return (found - truth).square().sum() / energy.clamp(min=1e-12)
