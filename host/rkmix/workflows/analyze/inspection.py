"""Examines the toolkit's plain INT8: samples in the simulator, layers in the fake-quant model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from rkmix.bench.interface import Bench
from rkmix.core.files import Artifact
from rkmix.core.variant import Base
from rkmix.errors import InputError
from rkmix.evaluate.evaluation import Evaluator
from rkmix.evaluate.scoring import Scoring
from rkmix.graph.units import UnitGraph
from rkmix.inputs.workload import HostTally, Sample, Workload
from rkmix.quant.degradation import cosine_loss, energies
from rkmix.quant.effects import effect_samples, layer_effects
from rkmix.quant.layer_errors import LayerErrors, measure_layers
from rkmix.quant.probing import Prober, outputs_loss
from rkmix.quant.rounding import Tuning
from rkmix.quant.source import spread_sample
from rkmix.quant.statistics import collect_statistics
from rkmix.search.narrowing import candidate_set, primary_set
from rkmix.store.records import Accuracy
from rkmix.toolkit.quantizer import Quantizer
from rkmix.workflows.analyze.causes import harmful_layers, range_causes
from rkmix.workflows.analyze.findings import Cause, Distribution, LayerLoss, SampleLoss
from rkmix.workflows.search.planning import CHECK_SAMPLES, Planner
from rkmix_agent.arrays import Array


@dataclass(frozen=True)
class SampleFindings:
    reference_score: float
    accuracy: Accuracy
    losses: tuple[SampleLoss, ...]  # the worst first

    @property
    def distribution(self) -> Distribution:
        losses = np.array([sample.loss for sample in self.losses])
        quartiles = np.quantile(losses, np.linspace(0, 1, 5)).tolist()
        return Distribution(float(losses.mean()), float(losses.var()), *quartiles)


@dataclass(frozen=True)
class LayerFindings:
    layers: tuple[LayerLoss, ...]
    effect_samples: int
    primary: tuple[str, ...]
    candidates: tuple[str, ...]
    causes: tuple[Cause, ...]
    fake_quant_loss: float | None = None  # the samples' mean, to check against the simulator's


def inspect_samples(
    workload: Workload,
    scoring: Scoring,
    bench: Bench,
    artifact: Artifact,
    samples: Sequence[Sample],
) -> SampleFindings:
    """Each sample's outputs are reduced to a few figures as they arrive."""
    data, views, mode = scoring.prepare(samples), scoring.source.views, workload.config.deploy.mode
    known = {s.name: (s, tally) for s, tally in zip(data.samples, data.reference, strict=True)}
    losses = {}

    def tally(name: str, outputs: Sequence[Array]) -> Array:
        sample, reference = known[name]
        exact, found = scoring.source.fp32_outputs(sample), scoring.tally(sample, outputs)
        sums = np.sum(
            [energies(x.ravel(), y.ravel()) for x, y in zip(exact, outputs, strict=True)], 0
        )
        truth = scoring.source.reference(sample, exact)
        scores = (
            scoring.summarise([sample], [t]).points
            for t in (reference, found)
            if scoring.scores_one_sample
        )
        loss = outputs_loss(views, outputs, truth)
        losses[name] = SampleLoss(name, cosine_loss(sums), loss, *scores)
        return found

    try:
        evaluator = Evaluator(scoring, data, mode)
    except InputError as error:
        if len(samples) == len(workload.validation):
            raise
        remedy = (
            "If your metric scores neighbours together, set its group_size. If it needs the whole "
            f"set, give --samples {len(workload.validation)}."
        )
        raise InputError(f"{error} {remedy}") from None
    tallies = bench.evaluate(artifact, data.samples, HostTally(tally), mode)
    accuracy = evaluator.accuracy(tallies, bench.info.runtime.accuracy_source)
    worst_first = sorted(losses.values(), key=lambda sample: (-sample.output_loss, sample.name))
    return SampleFindings(evaluator.reference.points, accuracy, tuple(worst_first))


def inspect_layers(quantizer: Quantizer, samples: Sequence[Sample]) -> LayerFindings:
    """The fake-quant model must follow the model."""
    tuner, settings, progress = quantizer.tuner(Base()), quantizer.settings, quantizer.progress
    rounding, feed = tuner.rounding, quantizer.source.feed
    progress.stage("Comparing each layer with FP32", len(samples))
    errors = measure_layers(rounding, Tuning(), settings.narrowing, map(feed, samples), progress)

    few = spread_sample(samples, effect_samples(rounding, settings.effort))
    prober = Prober(tuner.fake_quant, quantizer.source.views, [feed(sample) for sample in few])
    effects = layer_effects(rounding, prober, settings.effort, progress)
    layers = _layer_losses(rounding.units, effects, errors)

    harmful = harmful_layers(layers)
    suspects = [name for name in harmful if name in rounding.edges]
    feeds = quantizer.source.feeds
    statistics = collect_statistics(tuner.fake_quant, suspects, feeds) if suspects else {}
    primary = primary_set(errors.degradation, settings.narrowing)
    return LayerFindings(
        layers,
        len(prober.samples),
        tuple(primary),
        candidate_set(rounding.units, primary, settings.narrowing),
        tuple(range_causes(rounding.fused, harmful, statistics)),
        float(np.mean(errors.sample_losses)),
    )


def inspect_layers_in_simulator(quantizer: Quantizer, planner: Planner) -> LayerFindings:
    """The simulator shows no inner tensors, so only effects are known, as a search finds them."""
    problem = planner.plan().problem
    effects = {source.units[0]: source.loss for source in problem.sources}
    narrowing = quantizer.settings.narrowing.model_copy(
        update={"measure": "mse", "threshold": None}
    )
    primary, layers = primary_set(effects, narrowing), _layer_losses(problem.graph, effects)
    return LayerFindings(
        layers,
        len(quantizer.source.tuning_samples[:CHECK_SAMPLES]),
        tuple(primary),
        candidate_set(problem.graph, primary, narrowing),
        tuple(range_causes(quantizer.fused(Base()), harmful_layers(layers), {})),
    )


def _layer_losses(
    graph: UnitGraph, effects: Mapping[str, float], errors: LayerErrors | None = None
) -> tuple[LayerLoss, ...]:
    whole = sum(effects.values()) or 1.0
    return tuple(
        LayerLoss(
            unit.name,
            unit.op,
            errors.inherited.get(unit.name, 0.0) if errors else None,
            errors.own.get(unit.name) if errors else None,
            errors.total.get(unit.name) if errors else None,
            effects.get(unit.name, 0.0),
            effects.get(unit.name, 0.0) / whole,
        )
        for unit in graph.units
        if unit.quantized or unit.name in effects
    )
