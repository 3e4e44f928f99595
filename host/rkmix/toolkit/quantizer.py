"""Prepares a base from the FP32 model: rewrites it, calibrates it, and tunes its ranges."""

from concurrent.futures import Future
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from rkmix.core.deadline import NEVER, Deadline
from rkmix.core.files import Blob
from rkmix.core.settings import SearchSettings
from rkmix.core.variant import Base, Variant
from rkmix.graph.fused_model import FusedModel
from rkmix.progress import SILENT, Progress
from rkmix.quant.gradients import GradientTuner
from rkmix.quant.mean_shift import measure_mean_shift
from rkmix.quant.source import SourceModel
from rkmix.quant.tuner import Tuner
from rkmix.search.split import unrounded_units
from rkmix.toolkit.already_quantized import Adopt
from rkmix.toolkit.bases import HASTY, BaseStore, calibrated_as
from rkmix.toolkit.builders import Builders, JobOutput
from rkmix.toolkit.rewriting import Rewriter
from rkmix.toolkit.step_data import has_plain_data
from rkmix.toolkit.steps import Calibrate, Quantization

_HASTY_SAMPLES = 2


class Quantizer:
    """Each step's result goes to `bases`, and is not made again while it is there.
    Use it from one thread."""

    def __init__(
        self,
        source: SourceModel,
        bases: BaseStore,
        builders: Builders,
        scratch: Path,
        settings: SearchSettings,
        progress: Progress = SILENT,
        deadline: Deadline = NEVER,
    ) -> None:
        self.source, self.bases, self.settings = source, bases, settings
        self.progress, self.deadline = progress, deadline
        self._builders, self._scratch = builders, scratch
        self._calibrations: dict[Base, Future[JobOutput]] = {}
        self._tuners: dict[Base, Tuner] = {}
        if source.ending:
            bases.save_ending(source.ending)

    @cached_property
    def rewriter(self) -> Rewriter:
        return Rewriter(self.fused(Base()), self.source.feeds, self.source.examples, self.deadline)

    def start_calibrating(self, base: Base) -> None:
        base, source = calibrated_as(base), self.source
        if base in self._calibrations or self.bases.is_calibrated(base):
            return
        samples, algorithm = source.calibration, base.algorithm
        if algorithm == HASTY:
            samples, algorithm = source.tuning_samples[:_HASTY_SAMPLES], "normal"
        options = Quantization(
            source.target, base.dtype, algorithm, base.granularity, dict(base.placed)
        )
        step = Adopt if source.is_quantized or base.dtype != Base.dtype else Calibrate
        job = step(
            self._model(base), source.inputs, () if source.is_quantized else samples, options
        )
        self._calibrations[base] = self._builders.submit(job, self.bases.folder(base))

    def fused(self, base: Base, deadline: Deadline | None = None) -> FusedModel:
        """Step 1's result. `deadline` replaces the quantizer's own."""
        if not self.bases.is_calibrated(base):
            deadline = deadline or self.deadline
            deadline.check()
            self.start_calibrating(base)
            output = deadline.wait(self._calibrations[calibrated_as(base)])
            self.bases.mark_calibrated(base, output.products)
        return self.bases.fused(base)

    def tuner(self, base: Base) -> Tuner:
        base, source = calibrated_as(base), self.source
        if base not in self._tuners:
            self.fused(base)
            rounding, effort = self.bases.rounding(base), self.settings.effort
            tuner = Tuner(
                rounding, source.views, source.feeds, effort, self.progress, self.deadline
            )
            self._tuners = {base: tuner}  # each holds up to a gigabyte, so only one is kept
        return self._tuners[base]

    def prepare(self, base: Base) -> FusedModel:
        """Everything that building a variant needs of its base."""
        if base.algorithm == "tuned" and not self.bases.is_tuned(base):
            tuner = self.tuner(replace(base, placed=()))
            by_gradients = GradientTuner(
                tuner, self.source, self.settings.effort, self.progress, self.deadline
            )
            tuning = by_gradients.weigh_ranges(tuner.first_tuning(self.settings.bias_correction))
            sources, can_change_weights = tuner.rank(tuning), has_plain_data(tuner.rounding.fused)
            if can_change_weights:
                tuning, sources = tuner.keep_sums(tuning, sources)
            tuning, sources = tuner.refine(tuning, sources)
            if learned := by_gradients.learn_ranges(tuning):
                tuning = learned
            elif can_change_weights and self.settings.levelling:
                tuning, sources = tuner.level(tuning, sources)
            self.bases.save_tuning(base, tuning, sources)
        return self.fused(base)

    def cancel_mean_shift(self, variant: Variant, deadline: Deadline = NEVER) -> None:
        """The last thing that a variant of a prepared base needs. Any thread may call it."""
        bases, source = self.bases, self.source
        if bases.tuning(variant.base).input_shifts and not bases.has_mean_shift(variant):
            rounding, tuning = bases.rounding(variant.base), bases.variant_tuning(variant)
            exact = unrounded_units(rounding.units, variant)
            how = rounding.variant_quantizers(exact, tuning), tuning.levels, source.views
            mean_shift = measure_mean_shift(rounding, *how, source.feeds, deadline, variant.split)
            bases.save_mean_shift(variant, mean_shift.shifts)

    def release_memory(self) -> None:
        self._tuners.clear()
        vars(self).pop("rewriter", None)

    def _model(self, base: Base) -> Blob:
        if not base.rewrites:
            return self.source.model
        path = self._scratch / "sources" / f"{'+'.join(base.rewrites)}.onnx"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(self.rewriter.graph(base.rewrites).to_model().SerializeToString())
        return Blob.of(path)
