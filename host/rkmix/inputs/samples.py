"""One sample's files, read as the arrays that the runtime takes."""

import math
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rkmix.errors import InputError
from rkmix.inputs.config import InputSettings
from rkmix.inputs.images import IMAGE_SUFFIXES, read_picture
from rkmix.inputs.listing import Entry
from rkmix.inputs.model_inputs import ModelInput
from rkmix.inputs.workload import InputSpec
from rkmix.runner.pictures import MODE_BY_CHANNELS, Placement
from rkmix_agent.arrays import Array, read_arrays


@dataclass(frozen=True)
class Feed:
    """How files become one input of the model."""

    spec: InputSpec
    settings: InputSettings
    source_is_nhwc: bool
    shape: tuple[int, ...]  # of one sample: `spec.shape`, or one row of it
    value: Array | None = None  # a constant, as the runtime takes it


def is_single_sample(entry: Entry | None, inputs: Sequence[ModelInput]) -> bool:
    """Whether it is one row of the first input, and not all of it. No entry counts as a picture."""
    source = inputs[0]
    if entry is None:
        return len(source.shape) == 4 and source.shape[1] in MODE_BY_CHANNELS
    file = entry.files[0]
    if file.suffix.lower() in IMAGE_SUFFIXES:
        return len(source.shape) == 4
    count = len(inputs) if _is_archive(entry) else 1
    array = _member(read_arrays_file(file), source.name, count, file)
    return array.size == math.prod(source.shape[1:])


def plan_feeds(
    all_inputs: Sequence[ModelInput], entries: Sequence[Entry], batch_size: int = 1
) -> tuple[Feed, ...]:
    """An input is an image input if any sample gives it a picture."""
    inputs = [each for each in all_inputs if each.value is None]
    for entry in entries:
        if len(entry.files) != len(inputs) and not _is_archive(entry):
            raise InputError(
                f"{entry.files[0]} gives {len(entry.files)} input(s), but the model takes "
                f"{len(inputs)}: {', '.join(each.name for each in inputs)}. Use .npz files with "
                "an array for each, or a list with a file for each on every line. An input that "
                "never changes can have a 'value' instead; `rkmix init` takes --value NAME=1,1."
            )
    files = [entry.files for entry in entries if not _is_archive(entry)]
    images = {
        each.name
        for index, each in enumerate(inputs)
        if any(row[index].suffix.lower() in IMAGE_SUFFIXES for row in files)
    }
    return tuple(_plan(each, each.name in images, batch_size) for each in all_inputs)


def _plan(source: ModelInput, is_image: bool, batch_size: int) -> Feed:
    name, shape, settings = source.name, source.shape, source.settings
    if (value := source.value) is not None:
        stored = value.transpose(0, 2, 3, 1).copy() if value.ndim == 4 else value
        return Feed(InputSpec(name, shape, source.dtype), settings, source.is_nhwc, shape, stored)
    own = shape if batch_size == 1 else (1, *shape[1:])
    if is_image and (len(shape) != 4 or own[0] != 1 or shape[1] not in MODE_BY_CHANNELS):
        raise InputError(
            f"Input '{name}' has shape {list(shape)}, so it cannot take one picture of 1, 3 or 4 "
            "channels. Set its 'shape' or 'layout' in [[model.inputs]], or use .npy samples."
        )
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    if is_image or settings.mean or settings.std:
        if len(shape) != 4 or source.dtype != "float32":
            raise InputError(
                f"Input '{name}' is {source.dtype} {list(shape)}, but pictures, 'mean' and 'std' "
                "need a 4-D float input. Use .npy or .npz samples that are already normalised."
            )
        mean = _per_channel(settings.mean or (0.0,), "mean", source)
        std = _per_channel(settings.std or (1.0,), "std", source)
    if is_image and max(std) < 1 and max(mean) < 1:
        raise InputError(
            f"The 'mean' and 'std' of input '{name}' look like fractions, but pixels run from 0 "
            "to 255. Multiply both by 255."
        )
    spec = InputSpec(name, shape, source.dtype, is_image, mean, std)
    return Feed(spec, settings, source.is_nhwc, own)


def _per_channel(values: tuple[float, ...], key: str, source: ModelInput) -> tuple[float, ...]:
    channels = source.shape[1]
    if len(values) not in (1, channels):
        raise InputError(
            f"Input '{source.name}' has {channels} channel(s), but its '{key}' has {len(values)} "
            "values. Give one value, or one for each channel."
        )
    return values * (channels // len(values))


def read_sample(entry: Entry, feeds: Sequence[Feed]) -> tuple[list[Array], Placement | None]:
    """The inputs, and where the first picture among them was placed."""
    arrays, placement = _read_files(entry, [feed for feed in feeds if feed.value is None])
    return [arrays.pop(0) if feed.value is None else feed.value for feed in feeds], placement


def _read_files(entry: Entry, feeds: Sequence[Feed]) -> tuple[list[Array], Placement | None]:
    if _is_archive(entry):
        file = entry.files[0]
        stored = read_arrays_file(file)
        return [_fit(_member(stored, f.spec.name, len(feeds), file), f, file) for f in feeds], None
    arrays, placements = [], []
    for file, feed in zip(entry.files, feeds, strict=True):
        if file.suffix.lower() in IMAGE_SUFFIXES:
            pixels, placement = read_picture(file, feed.shape, feed.settings)
            arrays.append(pixels)
            placements.append(placement)
        else:
            arrays.append(
                _fit(_member(read_arrays_file(file), feed.spec.name, 1, file), feed, file)
            )
    return arrays, next(iter(placements), None)


def _is_archive(entry: Entry) -> bool:
    return len(entry.files) == 1 and entry.files[0].suffix.lower() == ".npz"


def read_arrays_file(file: Path) -> dict[str, Array]:
    """A file of the user's, which may hold anything."""
    try:
        return read_arrays(file)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{file} is not a readable file of numeric arrays. Write it with numpy.save or savez."
        ) from error


def _member(stored: dict[str, Array], name: str, input_count: int, file: Path) -> Array:
    if name in stored:
        return stored[name]
    if len(stored) == input_count == 1:
        return next(iter(stored.values()))
    raise InputError(
        f"{file} has no array '{name}', only {', '.join(stored) or 'nothing'}. "
        "Name the arrays after the model's inputs."
    )


def _fit(array: Array, feed: Feed, file: Path) -> Array:
    """A 4-D array may be in either layout. Where both fit, it is in the source model's."""
    spec = feed.spec
    given = array.shape
    if array.ndim == len(feed.shape) - 1:
        array = array[np.newaxis]
    wanted = feed.shape
    if len(wanted) == 4:
        wanted = (wanted[0], *wanted[2:], wanted[1])
        if array.shape == feed.shape and not (feed.source_is_nhwc and array.shape == wanted):
            array = array.transpose(0, 2, 3, 1)
    if array.shape != wanted:
        raise InputError(
            f"{file} has shape {list(given)}, but input '{spec.name}' takes "
            f"{list(wanted if feed.source_is_nhwc else feed.shape)}. Save one sample of that "
            "shape in each file, or set the input's 'shape' in [[model.inputs]]."
        )
    if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
        raise InputError(f"{file} holds values that are not finite numbers. Replace or remove it.")
    fitted = np.ascontiguousarray(array, dtype=np.uint8 if spec.is_image else spec.dtype)
    if fitted.dtype.kind != "f" and (fitted != array).any():
        raise InputError(
            f"{file} holds {array.dtype} values that do not fit input '{spec.name}', which takes "
            f"{'pixels from 0 to 255' if spec.is_image else spec.dtype}. Save it again as those."
        )
    return fitted
