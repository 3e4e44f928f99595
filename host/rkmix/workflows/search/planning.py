"""From a calibrated model to the problem that a strategy solves: its base, ranking and costs."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from rkmix.core.deadline import NEVER, Deadline
from rkmix.core.settings import SearchSettings
from rkmix.core.toml_files import suggest
from rkmix.core.variant import Base, Variant
from rkmix.cost.model import predict
from rkmix.cost.placement import promising_moves
from rkmix.cost.profile import CostProfile
from rkmix.cost.unit_costs import price_units
from rkmix.errors import BuildError, InputError
from rkmix.graph.units import UnitGraph
from rkmix.inputs.config import DeploySettings
from rkmix.inputs.workload import Sample
from rkmix.quant.layer_errors import measure_layers
from rkmix.quant.probing import outputs_loss
from rkmix.quant.ranking import list_sources, quantizers_of, rank_sources
from rkmix.quant.rounding import Tuning
from rkmix.search.narrowing import candidate_set, primary_set
from rkmix.search.problem import LossSource, Problem
from rkmix.store.records import Plan, Role, Trial
from rkmix.toolkit.bases import HASTY, calibrated_as
from rkmix.toolkit.building import Build, VariantBuilder
from rkmix.toolkit.quantizer import Quantizer
from rkmix.toolkit.rewriting import SPEED_REWRITES, same_outputs
from rkmix.workflows.analyze.causes import FP16_MAX
from rkmix_agent.arrays import Array
from rkmix_agent.layer_table import LayerTable

CHECK_SAMPLES = 6
# Rounding errors are chaotic, so even a faithful model matches the simulator's loss only roughly.
_CHECK_FACTOR, _CHECK_FLOOR = 3.0, 1e-4
_SIMULATOR_PROBES = 12
_STEM_SHARE = 0.2


def all_lifted(base: Base, graph: UnitGraph) -> Variant:
    return Variant(base, graph.liftable)


def fake_quant_follows(quantizer: Quantizer, base: Base) -> bool:
    """Whether the fake-quant model can run this graph, and gives the source's FP32 outputs."""
    return same_outputs(quantizer.tuner(base).fake_quant, quantizer.source.examples)


def losses_agree(fake_quant: float, simulator: float) -> bool:
    return max(fake_quant, simulator) <= _CHECK_FACTOR * min(fake_quant, simulator) + _CHECK_FLOOR


def named_units(graph: UnitGraph, names: Sequence[str]) -> tuple[str, ...]:
    """The units for a user's tensor or node names."""
    unit_of = {
        n: unit.name for unit in graph.units for n in (*unit.tensors, *unit.nodes) if unit.tensors
    }
    for name in names:
        if name not in unit_of:
            raise InputError(
                f"search.lift names '{name}', which is not a layer that can be lifted. "
                + suggest(name, unit_of)
            )
    return graph.in_order(unit_of[name] for name in names)


class Planner:
    def __init__(
        self,
        quantizer: Quantizer,
        builder: VariantBuilder,
        profile: CostProfile,
        deploy: DeploySettings,
    ) -> None:
        self._quantizer, self._source = quantizer, quantizer.source
        self._builder, self._profile, self._deploy = builder, profile, deploy
        self._samples = self._source.tuning_samples[:CHECK_SAMPLES]
        self.can_mix = not self._source.is_quantized  # the toolkit cannot lift such layers
        self.settings = quantizer.settings
        if self.settings.quantized_dtype != Base.dtype:  # `baselines` has the 4-bit variant
            usual = {"algorithm", "granularity", "quantized_dtype"}
            self.settings = SearchSettings(**self.settings.model_dump(exclude=usual))
        self.notes: list[str] = []

    def baselines(self) -> Iterator[tuple[Variant, Role]]:
        """The variants that need no plan, each prepared whatever the deadline."""
        graph, asked = self._quantizer.fused(Base(), NEVER).units, self._quantizer.settings
        yield Variant(), "int8"
        if self.can_mix:
            yield all_lifted(Base(), graph), "fp16"
        if self.can_mix and asked.quantized_dtype != Base.dtype:
            algorithm = Base.algorithm if asked.algorithm == "tuned" else asked.algorithm
            base = Base((), algorithm, asked.granularity, asked.quantized_dtype)
            yield self._prepared(Variant(base), NEVER), "search"

    def calibration_notes(self) -> list[str]:
        if not (rules := self._quantizer.fused(Base(), NEVER).disabled_rules):
            return []
        return [
            f"The toolkit crashed in its optimisation rules {', '.join(rules)}, so they are "
            "disabled; the recipe keeps that."
        ]

    def place(self, best: Trial, table: LayerTable, profile: CostProfile) -> Variant | None:
        """`best` with the layers moved that promise to be faster on the CPU or GPU."""
        base, fused = best.variant.base, self._quantizer.fused(best.variant.base)
        measured = best.timing.layers() if best.timing else None
        moves = promising_moves(fused.units, table, profile, self._deploy.mode, measured)
        placed = tuple(
            (fused.source_name(tensor), device)
            for unit, device in moves
            for tensor in fused.units.by_name[unit].tensors or (unit,)
        )
        if not placed:
            return None
        return self._prepared(replace(best.variant, base=replace(base, placed=placed)))

    def _prepared(self, variant: Variant, deadline: Deadline | None = None) -> Variant:
        """For a base that needs no tuning of its own. A refusal becomes the variant's trial."""
        try:
            self._quantizer.fused(variant.base, deadline)
        except BuildError as failure:
            self._builder.refuse(variant, failure)
        return variant

    def _build(self, variant: Variant, samples: Sequence[Sample] = ()) -> Build:
        self._quantizer.fused(variant.base)
        return self._builder.build(variant, samples, self._quantizer.deadline)

    def plan(self) -> Plan:
        quantizer, settings = self._quantizer, self.settings
        base = Base((), settings.algorithm, settings.granularity)
        has_fake_quant = fake_quant_follows(quantizer, Base())
        if has_fake_quant:
            base = self._rewritten(base)
        elif base.algorithm == "tuned":
            base = replace(base, algorithm="normal")
        try:
            return self._plan_on(base, has_fake_quant)
        except BuildError as failure:
            if base == Base():
                raise
            self.notes.append(
                f"The toolkit failed on the rewritten and tuned model ({failure.reason}), so "
                "variants start from its own calibration."
            )
            return self._plan_on(Base(), has_fake_quant)
        finally:
            quantizer.release_memory()

    def _plan_on(self, base: Base, has_fake_quant: bool) -> Plan:
        quantizer, settings = self._quantizer, self.settings
        graph = quantizer.fused(base).units
        forced = named_units(graph, settings.lift)

        with ThreadPoolExecutor(1) as background:
            fp16 = background.submit(self._build, self._priced_in_16_bits(base))
            quantizer.prepare(base)
            int8 = self._build(Variant(base), self._samples)
        has_fake_quant = has_fake_quant and self._fake_quant_agrees(base, int8)
        sources = (
            self._rank_by_fake_quant(base)
            if has_fake_quant
            else self._rank_by_simulator(base, graph)
        )
        transfer_only = settings.objective == "transfer"
        tables = int8.table, fp16.result().table
        edges = [edge for edge in graph.edges if edge.is_output or edge.producer in graph.inputs]
        pinned = {edge.producer for edge in edges} if self._deploy.keep_io_dtypes else set()
        problem = Problem(
            base,
            graph,
            price_units(graph, *tables, self._profile, self._deploy.mode, transfer_only),
            tuple(sources),
            "twin" if has_fake_quant else "simulator",
            self._candidates(base, graph, sources, has_fake_quant)
            if settings.strategy != "cut"
            else (),
            self._overflowing(base),
            graph.in_order(pinned.intersection(graph.liftable)),
            forced,
        )
        return Plan(problem, *tables)

    def _priced_in_16_bits(self, base: Base) -> Variant:
        """Only its layer table is wanted, so it needs no tuning, and the FP16 baseline will do if
        the graph has the same layers."""
        graph, plain = (self._quantizer.fused(each).units for each in (base, Base()))
        if [(u.op, u.nodes) for u in graph.units] == [(u.op, u.nodes) for u in plain.units]:
            return all_lifted(Base(), plain)
        return all_lifted(calibrated_as(base), graph)

    def _rewritten(self, base: Base) -> Base:
        """A rewrite for speed stays if the compiled model is faster with it; one for accuracy
        changes only what it expects to gain from. One that the toolkit refuses is left out."""
        quantizer, rewriter = self._quantizer, self._quantizer.rewriter
        quantizer.progress.stage("Rewriting the graph")
        allowed = self.settings.rewrites
        kept: tuple[str, ...] = ()
        for name in (name for name in SPEED_REWRITES if name in allowed):
            if rewriter.changes((*kept, name)) and self._ms((*kept, name)) < self._ms(kept):
                kept += (name,)
        faster = kept
        for name in (name for name in ("stem", "mask", "equalise") if name in allowed):
            if rewriter.changes((*kept, name)) and (name != "stem" or self._stem_pays(kept)):
                kept += (name,)
        for rewrites in dict.fromkeys((kept, faster)):
            candidate = replace(base, rewrites=rewrites)
            try:
                if not rewrites or fake_quant_follows(quantizer, candidate):
                    return candidate
            except BuildError as failure:
                self._note_refusal(rewrites, failure)
        return base

    def _ms(self, rewrites: tuple[str, ...]) -> float:
        try:
            build = self._build(Variant(calibrated_as(Base(rewrites, HASTY))))
        except BuildError as failure:
            self._note_refusal(rewrites, failure)
            return math.inf
        return predict(build.table, self._profile, self._deploy.mode).total_ms

    def _note_refusal(self, rewrites: tuple[str, ...], failure: BuildError) -> None:
        if rewrites:
            names = ", ".join(rewrites)
            self.notes.append(f"The toolkit refused the rewrites {names}: {failure.reason}.")

    def _stem_pays(self, kept: tuple[str, ...]) -> bool:
        """Packing is faster in itself only for a large kernel, so only that is worth a build."""
        graph = self._quantizer.fused(Base()).graph
        kernels = (graph.constant(node, 1) for x in graph.inputs for node in graph.consumers(x))
        is_large = any(kernel is not None and kernel.shape[2:] > (4,) * 2 for kernel in kernels)
        return self._stem_matters() or (is_large and self._ms((*kept, "stem")) < self._ms(kept))

    def _stem_matters(self) -> bool:
        """Whether the first layer is likely to be lifted."""
        tuner = self._quantizer.tuner(Base())
        rounding, graph = tuner.rounding, tuner.rounding.units
        first = {unit for name in graph.inputs for unit in graph.successors[name]}
        stem = [source for source in list_sources(rounding) if source.units[0] in first]
        quantizers = (
            quantizers_of(rounding, stem, Tuning()),
            rounding.variant_quantizers((), Tuning()),
        )
        own, whole = tuner.prober.losses(quantizers, CHECK_SAMPLES)
        return own > _STEM_SHARE * whole

    def _sample_losses(self, outputs: Sequence[Sequence[Array]]) -> Array:
        views, losses = self._source.views, []
        for sample, found in zip(self._samples, outputs, strict=True):
            truth = [
                v.channels(x) for v, x in zip(views, self._source.fp32_outputs(sample), strict=True)
            ]
            losses.append(outputs_loss(views, found, truth))
        return np.array(losses)

    def _fake_quant_agrees(self, base: Base, int8: Build) -> bool:
        quantizer = self._quantizer
        tuner = quantizer.tuner(base)
        probe = tuner.fake_quant.probe(
            tuner.rounding.variant_quantizers((), quantizer.bases.variant_tuning(Variant(base)))
        )
        outputs = [
            probe(tuner.fake_quant.checkpoint(feed)) for feed in self._source.feeds[:CHECK_SAMPLES]
        ]
        outputs = list(map(self._source.batch.answer, outputs))
        # One sample whose answer tips over in only one of the two would decide a plain mean.
        losses = (self._sample_losses(each) + _CHECK_FLOOR for each in (outputs, int8.simulated))
        return losses_agree(*(float(np.exp(np.log(each).mean())) for each in losses))

    def _rank_by_fake_quant(self, base: Base) -> Sequence[LossSource]:
        if base.algorithm == "tuned":
            return self._quantizer.bases.tuned_sources(base)
        return self._quantizer.tuner(base).rank(Tuning())

    def _rank_by_simulator(self, base: Base, graph: UnitGraph) -> Sequence[LossSource]:
        progress = self._quantizer.progress
        self.notes.append(
            "The fake-quant model cannot follow this model, so layers were ranked with the "
            "simulator, in a few coarse stretches."
        )
        progress.stage("Ranking layers in the simulator", _SIMULATOR_PROBES)

        def loss_of(group: Sequence[LossSource]) -> float:
            int8 = {source.units[0] for source in group}
            variant = Variant(base, tuple(unit for unit in graph.liftable if unit not in int8))
            progress.advance()
            try:
                outputs = self._build(variant, self._samples).simulated
            except BuildError:
                return 1.0
            return float(self._sample_losses(outputs).mean())

        sources = [LossSource((unit,), 0.0) for unit in graph.liftable]
        return rank_sources(sources, lambda groups: list(map(loss_of, groups)), _SIMULATOR_PROBES)

    def _candidates(
        self, base: Base, graph: UnitGraph, sources: Sequence[LossSource], has_fake_quant: bool
    ) -> tuple[str, ...]:
        quantizer, narrowing = self._quantizer, self.settings.narrowing
        if has_fake_quant:
            tuner, tuning = quantizer.tuner(base), quantizer.bases.tuning(base)
            feeds = self._source.feeds[:16]
            found = measure_layers(tuner.rounding, tuning, narrowing, feeds).degradation
        else:  # the simulator shows no inner tensors, so its ranking stands in
            found = {source.units[0]: source.loss for source in sources}
            narrowing = narrowing.model_copy(update={"measure": "mse", "threshold": None})
        primary = primary_set(found, narrowing)
        candidates = candidate_set(graph, primary, narrowing)
        self.notes.append(
            f"Of {len(graph.liftable)} layers, the primary set has {len(primary)} and "
            f"the candidate set {len(candidates)}."
        )
        return candidates

    def _overflowing(self, base: Base) -> tuple[str, ...]:
        fused = self._quantizer.fused(base)
        ranges = {**fused.ranges, **self._quantizer.bases.tuning(base).ranges}
        huge = {tensor for tensor, span in ranges.items() if max(map(abs, span)) > FP16_MAX}
        graph = fused.units
        units = {unit.name for unit in graph.units if huge.intersection(unit.tensors)}
        units.update(u for e in graph.edges if e.tensor in huge for u in (e.producer, *e.consumers))
        if units:
            self.notes.append(
                f"'{min(huge)}' is too large for FP16, so the layers around it are lifted to INT16."
            )
        return graph.in_order(units)
