"""Hands learned weights and ranges to the toolkit, and measures the result like any variant."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rkmix.bench.interface import Bench
from rkmix.core.files import Artifact, Blob
from rkmix.core.variant import Variant, short_hash
from rkmix.cost.store import load_profile
from rkmix.errors import BuildError, ModelFailure, ToolkitError
from rkmix.evaluate.evaluation import Evaluator
from rkmix.evaluate.scoring import Scoring
from rkmix.inputs.workload import Workload
from rkmix.progress import Progress
from rkmix.quant.qat.start import Start
from rkmix.quant.ranges import tied_tensors
from rkmix.quant.rounding import Tuning
from rkmix.quant.source import SourceModel
from rkmix.quant.tuner import Tuner
from rkmix.store.folder import PROFILE_FILE, RunFolder
from rkmix.store.records import Trial
from rkmix.store.samples import SAMPLES_FILE
from rkmix.toolkit.bases import BaseStore
from rkmix.toolkit.builders import Builders
from rkmix.toolkit.building import build_variant
from rkmix.toolkit.quantizer import Quantizer
from rkmix.workflows.search.trials import compiled_trial, measure_trial
from rkmix_agent.layer_table import LayerTable
from rkmix_agent.timing import TimingPlan

# Every range that matters is written over step 1's.
_CALIBRATION_SAMPLES = 2


def first_tuning(quantizer: Quantizer, variant: Variant) -> tuple[Tuner, Tuning]:
    """A variant with the toolkit's own ranges first gets the search's equalisation, ranges,
    bias correction and levels, none of which changes a layer."""
    base = variant.base
    if base.algorithm == "tuned":
        return quantizer.tuner(base), quantizer.bases.variant_tuning(variant)
    own, base = quantizer.fused(base), replace(base, algorithm="tuned")
    equalised = replace(base, rewrites=(*base.rewrites, "equalise"))
    can_equalise = "equalise" not in base.rewrites and quantizer.rewriter.changes(
        equalised.rewrites
    )
    if can_equalise and set(quantizer.fused(equalised).units.liftable) == set(own.units.liftable):
        base = equalised
    quantizer.prepare(base)
    tuner, tuning = quantizer.tuner(base), quantizer.bases.tuning(base)
    ends = {*own.graph.inputs, *own.graph.outputs} & own.ranges.keys()
    groups = tied_tensors(tuner.rounding)
    kept = {name: own.ranges[end] for group in groups for end in ends & {*group} for name in group}
    return tuner, replace(tuning, ranges={**tuning.ranges, **kept})


class TunedModel:
    """The student as it now stands, as a source model of its own. Its step 1 finds the new
    weights' grids."""

    def __init__(
        self,
        start: Start,
        variant: Variant,
        workload: Workload,
        builders: Builders,
        folder: Path,
        progress: Progress,
    ) -> None:
        self._workload, self._progress, self._folder = workload, progress, folder
        self._builders, bases = builders, BaseStore(folder / "bases")
        learned, graph = start.student.learned(), start.fused.editable_graph()
        graph.constants.update(learned.constants)
        model = Blob.store(graph.to_model().SerializeToString(), folder)
        samples = start.objective.data.training[:_CALIBRATION_SAMPLES]
        source = replace(SourceModel.of(workload), model=model, calibration=samples)
        self._quantizer = Quantizer(source, bases, builders, folder, workload.config.search)
        base = replace(variant.base, rewrites=(), algorithm="tuned")
        self._variant = replace(variant, base=base)
        self.id = short_hash([model.digest, learned.ranges, variant])

        fused = self._quantizer.fused(base)
        needed = (*learned.ranges, *variant.lifted, *variant.split)
        if lost := [name for name in needed if name not in fused.ranges]:
            raise ToolkitError(
                f"The toolkit fuses the tuned model differently, and loses '{lost[0]}'. Tuning "
                "does not support this model; export a variant with more layers in FP16."
            )
        ranges = {
            name: (min(low, start.ranges[name][0]), max(high, start.ranges[name][1]))
            for name, (low, high) in fused.ranges.items()
            if name in start.ranges
        }
        ranges |= bases.rounding(base).with_followers(learned.ranges)
        bases.save_tuning(base, Tuning(ranges), ())

    def measure(
        self, bench: Bench, run: RunFolder, origin: Trial, original: Artifact
    ) -> tuple[Trial, Trial, Artifact]:
        """The starting point, timed again if on a board; the tuned trial; and its files."""
        workload, progress = self._workload, self._progress
        scoring, mode = Scoring.of(workload, self._folder), workload.config.deploy.mode
        progress.stage("Running the FP32 model", len(workload.validation))
        data = scoring.prepare(workload.validation, progress, keeps_outputs=True)
        evaluator = Evaluator(scoring, data, mode)
        profile = load_profile(run.path / PROFILE_FILE)
        progress.stage("Building and measuring the tuned model", len(workload.validation))
        try:
            build = build_variant(self._variant, self._quantizer, self._builders, self._folder)
            trial = compiled_trial(
                Trial(self.id, "search", self._variant, "failed"), build, profile, mode
            )
            keep = build.artifact.rknn.path.with_name(SAMPLES_FILE)
            trial = measure_trial(trial, build, bench, evaluator, progress.advance, keep=keep)
        except (BuildError, ModelFailure) as error:
            reason = error.reason if isinstance(error, BuildError) else error
            raise ToolkitError(
                f"The tuned model failed: {reason}. The training is saved, so the same "
                "command goes straight to building it again."
            ) from None
        artifact, self._table = build.artifact, build.table
        if bench.info.runtime.latency_source == "measured":
            before, after = bench.time(
                [original, artifact], evaluator.samples[0], mode, TimingPlan()
            )
            origin, trial = replace(origin, final_timing=before), replace(trial, final_timing=after)
        if workload.test:
            progress.stage("Scoring the test set")
            tester = Evaluator(scoring, scoring.prepare(workload.test), mode)
            trial = replace(trial, test=tester.evaluate(bench, artifact))
        return origin, replace(trial, variant=origin.variant), artifact

    def compiled_like(self, table: LayerTable) -> bool:
        def layers(of: LayerTable) -> Sequence[object]:
            return sorted((r.op, r.dtype, r.target, r.output_shapes) for r in of.rows)

        return layers(self._table) == layers(table)
