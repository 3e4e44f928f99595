"""The stored work that variants share: step 1's files, and rkmix's tuning of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx

from rkmix.core.files import Blob, write_atomically
from rkmix.core.formats import FORMAT_VERSION, load_record, save_record
from rkmix.core.variant import Base, Variant, short_hash
from rkmix.errors import InputError
from rkmix.graph.fused_model import FusedModel, Range
from rkmix.quant.level import Level, Parameters
from rkmix.quant.rounding import Rounding, Tuning
from rkmix.search.problem import LossSource
from rkmix.toolkit.recipe import write_recipe
from rkmix.toolkit.splitting import TAIL_FILE, tail_bytes, tail_model, with_ending
from rkmix.toolkit.steps import RECIPE_FILES
from rkmix_agent.arrays import Array

HASTY = "hasty"  # an algorithm: ranges from two samples, good only for a look at the layer table
_CALIBRATION_FILE = "calibration.json"
_ENDING_FILE = "ending.onnx"
_TUNING_FILE = "tuning.json"


@dataclass(frozen=True)
class _CalibratedFiles:
    digests: Mapping[str, str]
    version: int = FORMAT_VERSION


@dataclass(frozen=True)
class _StoredLevel:
    tensor: str
    writer: Parameters
    readers: tuple[Parameters, ...]
    gain: Sequence[float]
    offset: Sequence[float]
    slope: Sequence[float]
    intercepts: Sequence[Sequence[float]]
    ranges: Mapping[str, Range]
    weight_shifts: Mapping[str, Sequence[float]]
    input_shifts: Mapping[str, Sequence[float]]

    @classmethod
    def of(cls, level: Level) -> "_StoredLevel":
        arrays = (x.tolist() for x in (level.gain, level.offset, level.slope, level.intercepts))
        gain, offset, slope, intercepts = arrays
        shifts = _lists(level.weight_shifts), _lists(level.input_shifts)
        names = level.tensor, level.writer, level.readers
        return cls(*names, gain, offset, slope, intercepts, level.ranges, *shifts)

    def level(self) -> Level:
        lists = self.gain, self.offset, self.slope, self.intercepts
        gain, offset, slope, intercepts = (np.array(each, np.float32) for each in lists)
        shifts = _arrays(self.weight_shifts), _arrays(self.input_shifts)
        names = self.tensor, self.writer, self.readers
        return Level(*names, gain, offset, slope, intercepts, self.ranges, *shifts)


def _lists(arrays: Mapping[str, Array]) -> dict[str, list[float]]:
    return {name: array.tolist() for name, array in arrays.items()}


def _arrays(lists: Mapping[str, Sequence[float]]) -> dict[str, Array]:
    return {name: np.array(values, np.float32) for name, values in lists.items()}


@dataclass(frozen=True)
class _Tuned:
    ranges: Mapping[str, Range]
    weight_shifts: Mapping[str, Sequence[float]]
    input_shifts: Mapping[str, Sequence[float]]
    sources: Sequence[LossSource]
    levels: Sequence[_StoredLevel] = ()
    kept_sums: tuple[str, ...] = ()
    version: int = FORMAT_VERSION


@dataclass(frozen=True)
class _MeanShift:
    shifts: Mapping[str, Sequence[float]]
    version: int = FORMAT_VERSION


def calibrated_as(base: Base) -> Base:
    """The base whose step 1 this one uses. Tuning replaces every range, so it starts from a hasty
    calibration, or from the toolkit's default one where no rewrite calls for another."""
    if base.algorithm not in ("tuned", HASTY):
        return base
    return replace(base, algorithm=HASTY if base.rewrites else "normal")


class BaseStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._fused: dict[Base, FusedModel] = {}
        self._roundings: dict[Base, Rounding] = {}
        self._tunings: dict[Base, Tuning] = {}

    def folder(self, base: Base) -> Path:
        return self._folder / short_hash(calibrated_as(base))

    def is_calibrated(self, base: Base) -> bool:
        return (self.folder(base) / _CALIBRATION_FILE).exists()

    def mark_calibrated(self, base: Base, products: Mapping[str, Blob]) -> None:
        digests = {role: products[name].digest for role, name in RECIPE_FILES.items()}
        save_record(self.folder(base) / _CALIBRATION_FILE, _CalibratedFiles(digests))

    def fused(self, base: Base) -> FusedModel:
        base = calibrated_as(base)
        if base not in self._fused:
            folder = self.folder(base)
            digests = load_record(folder / _CALIBRATION_FILE, _CalibratedFiles).digests
            files = {role: Blob.of(folder / name) for role, name in RECIPE_FILES.items()}
            for role, file in files.items():
                if file.digest != digests[role]:
                    raise InputError(
                        f"{file.path} has changed since it was written, so no recipe can be made "
                        "from it. Restore it, or search again with another --out."
                    )
            self._fused[base] = FusedModel(files)
        return self._fused[base]

    def rounding(self, base: Base) -> Rounding:
        base = calibrated_as(base)
        if base not in self._roundings:
            self._roundings[base] = Rounding(self.fused(base), base.granularity != "layer")
        return self._roundings[base]

    def is_tuned(self, base: Base) -> bool:
        return self._tuning_file(base).exists()

    def save_tuning(self, base: Base, tuning: Tuning, sources: Sequence[LossSource]) -> None:
        shifts = _lists(tuning.weight_shifts), _lists(tuning.input_shifts)
        levels = [*map(_StoredLevel.of, tuning.levels)]
        record = _Tuned(tuning.ranges, *shifts, sources, levels, tuning.kept_sums)
        save_record(self._tuning_file(base), record)

    def tuning(self, base: Base) -> Tuning:
        if base.algorithm != "tuned":
            return Tuning()
        if base not in self._tunings:
            stored = load_record(self._tuning_file(base), _Tuned)
            shifts = _arrays(stored.weight_shifts), _arrays(stored.input_shifts)
            levels = tuple(each.level() for each in stored.levels)
            self._tunings[base] = Tuning(stored.ranges, *shifts, levels, stored.kept_sums)
        return self._tunings[base]

    def tuned_sources(self, base: Base) -> Sequence[LossSource]:
        return load_record(self._tuning_file(base), _Tuned).sources

    def has_mean_shift(self, variant: Variant) -> bool:
        return self._mean_shift_file(variant).exists()

    def save_mean_shift(self, variant: Variant, shifts: Mapping[str, Array]) -> None:
        save_record(self._mean_shift_file(variant), _MeanShift(_lists(shifts)))

    def variant_tuning(self, variant: Variant) -> Tuning:
        """With the levels that apply to the variant, and its mean shift if that was measured."""
        tuning = self.tuning(variant.base)
        if tuning.levels:
            rounding = self.rounding(variant.base)
            tuning = rounding.variant_tuning(variant.lifted, tuning, variant.split)
        if not self.has_mean_shift(variant):
            return tuning
        return replace(
            tuning,
            mean_shift=_arrays(load_record(self._mean_shift_file(variant), _MeanShift).shifts),
        )

    def digest(self, variant: Variant) -> str:
        """Of all that a recipe is written from. `fused` checks the files that are named there."""
        base = variant.base
        records = [self.folder(base) / _CALIBRATION_FILE, self._folder / _ENDING_FILE]
        if base.algorithm == "tuned":
            records += [self._tuning_file(base), self._mean_shift_file(variant)]
        return short_hash([Blob.of(path).digest for path in records if path.exists()])

    def write_recipe(self, variant: Variant, folder: Path) -> dict[str, Blob]:
        """The same variant always gives the same bytes, so recipes need not be kept."""
        tuning, constants = self.variant_tuning(variant), {}
        if tuning.weight_shifts or tuning.levels or tuning.kept_sums:
            constants = self.rounding(variant.base).variant_constants(variant.lifted, tuning)
        return write_recipe(self.fused(variant.base), variant, tuning.ranges, constants, folder)

    @property
    def has_ending(self) -> bool:
        return (self._folder / _ENDING_FILE).exists()

    def save_ending(self, ending: Blob) -> None:
        """The model's last layers, if the NPU cannot run them."""
        write_atomically(self._folder / _ENDING_FILE, ending.path.read_bytes())

    def write_tail(self, variant: Variant, folder: Path) -> Blob | None:
        """None for a variant that leaves nothing to the CPU."""
        tail = tail_model(self.fused(variant.base), variant) if variant.split else None
        if self.has_ending:
            tail = with_ending(tail, onnx.load(self._folder / _ENDING_FILE))
        if tail is None:
            return None
        write_atomically(folder / TAIL_FILE, tail_bytes(tail))
        return Blob.of(folder / TAIL_FILE)

    def _mean_shift_file(self, variant: Variant) -> Path:
        return self.folder(variant.base) / "mean-shift" / f"{variant.id}.json"

    def _tuning_file(self, base: Base) -> Path:
        """Moving a layer to another device changes no tensor, so it shares the tuning."""
        return self.folder(replace(base, placed=())) / _TUNING_FILE
