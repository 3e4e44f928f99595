"""The metric for data without labels: how each output is judged against the FP32 model's."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace

import numpy as np

from rkmix.core.sessions import open_session
from rkmix.core.toml_files import suggest
from rkmix.errors import InputError
from rkmix.inputs.output_kinds import Part, SampledOutput, describe, guess_kind
from rkmix.inputs.workload import InputSpec, Workload
from rkmix.inputs.yolo_heads import guess_head
from rkmix_agent.arrays import Array
from rkmix_agent.metrics.amounts import CellGrid
from rkmix_agent.metrics.interface import MetricSpec

_EXAMPLES, _FEWEST_EXAMPLES, _EXAMPLE_BYTES = 48, 4, 1 << 26
_MIN_CELLS = 16
_WORDS = {
    "classes": "class scores",
    "text": "CTC text",
    "labels": "yes-or-no labels",
    "embedding": "an embedding",
    "picture": "a picture",
    "grid": "a detector's grid",
    "map": "a detector's objects",
    "keypoint-map": "a detector's poses",
    "rotated-map": "a detector's oriented boxes",
}


def with_agreement(workload: Workload) -> Workload:
    """For a config with no metric, or with a detector's and no labels."""
    if isinstance(head := workload.metric, MetricSpec):
        parts = [{"kind": head.kind, **head.options}]
        return replace(workload, agreement=MetricSpec("agreement", {"parts": parts}))
    parts, names = judge_outputs(workload), workload.output_names
    by_kind: dict[str, list[str]] = defaultdict(list)
    for part in parts:
        indices = part.get("outputs", [part["output"]] if "output" in part else range(len(names)))
        by_kind[_WORDS.get(part["kind"], part["kind"])] += [f"'{names[i]}'" for i in indices]
    judged = "; ".join(f"{', '.join(outputs)} as {kind}" for kind, outputs in by_kind.items())
    note = f"Without labels, the score is agreement with FP32, which judges {judged}."
    if len(workload.config.agreement) < len(names):
        note += " The config's [agreement] table can state another kind."
    agreement = MetricSpec("agreement", {"parts": parts})
    return replace(workload, agreement=agreement, notes=(*workload.notes, note))


def judge_outputs(workload: Workload) -> list[Part]:
    """From the validation samples, so that nothing else can change what a score means."""
    names, stated = workload.output_names, workload.config.agreement
    for name in stated:
        if name not in names:
            raise InputError(
                f"[agreement] names '{name}', which is not an output. {suggest(name, names)}"
            )
    outputs = _examine(workload)
    if not stated and (objects := _objects(outputs)):
        return [objects]
    grids = list(find_grids([each for each in outputs if names[each.index] not in stated]))
    parts: list[Part] = [{"kind": "grid", **asdict(grid)} for grid in grids]
    for output in outputs:
        if all(output.index not in grid.outputs for grid in grids):
            kind = stated.get(names[output.index]) or guess_kind(output)
            if kind == "text" and (output.are_ids or len(output.long_axes) != 2):
                raise InputError(
                    f"'{names[output.index]}' is {list(output.shape)}, but text needs a score for "
                    "each step and character. Correct [agreement]."
                )
            if kind != "ignore":
                parts.append(describe(output, kind))
    if not parts:
        raise InputError("[agreement] ignores every output. Give one of them a kind.")
    return parts


def _examine(workload: Workload) -> list[SampledOutput]:
    session, samples = open_session(workload.model.path, optimize=False), workload.validation

    def run(index: int) -> list[Array]:
        outputs = workload.batch.answer(session.run(None, workload.feed(samples[index])))
        # Scoring refuses a model that overflows, and names the sample.
        return [np.nan_to_num(np.asarray(x, np.float32), posinf=0, neginf=0) for x in outputs]

    first = run(0)
    fitting = max(_EXAMPLE_BYTES // sum(output.nbytes for output in first), _FEWEST_EXAMPLES)
    count = min(len(samples), _EXAMPLES, fitting)
    chosen = [index * len(samples) // count for index in range(count)]
    examples = zip(first, *map(run, chosen[1:]), strict=True)
    inputs = [samples[index].arrays() for index in chosen]
    tokens, mask = find_tokens(workload.inputs, inputs)
    return [
        SampledOutput(index, values, inputs, name in workload.id_outputs, tokens, mask)
        for index, (name, values) in enumerate(zip(workload.output_names, examples, strict=True))
    ]


def find_tokens(
    specs: Sequence[InputSpec], inputs: Sequence[Sequence[Array]]
) -> tuple[int, int | None]:
    """How many there are, and the input that marks the real ones. Segment ids are zeros and ones
    too, but fewer are ones, and none at an end."""
    sizes = [array.size for array in inputs[0]]
    kinds = [np.dtype(spec.dtype).kind for spec in specs]
    tokens = next((n for n, kind in zip(sizes, kinds, strict=True) if kind == "i" and n > 1), 0)
    masks = {}
    for index in (index for index, size in enumerate(sizes) if size == tokens):
        values = np.array([arrays[index].ravel() for arrays in inputs])
        if np.isin(values, (0, 1)).all() and values[:, [0, -1]].any(axis=1).all():
            masks[index] = values.sum()
    return tokens, max(masks, key=masks.__getitem__, default=None)


def _objects(outputs: Sequence[SampledOutput]) -> Part | None:
    """If the outputs are a YOLO head's."""
    if not outputs[0].pictures:
        return None
    height, width = outputs[0].pictures[0].shape[:2]
    example = [output.examples[0] for output in outputs]
    head = guess_head(example, (height, width), None, None)
    if head is None or (head.decoder != "end-to-end" and not _is_plain_head(example, head.decoder)):
        return None
    masks = head.kind == "mask-map"
    options = {"size": [width, height], "decoder": head.decoder, "masks": masks}
    return {"kind": "map" if masks else head.kind, "keypoints": head.keypoints or (0, 0), **options}


def _is_plain_head(example: Sequence[Array], decoder: str) -> bool:
    """Feature maps at several scales can have a split head's shapes, and other detectors' raw
    offsets a joined one's. Only boxes in pixels are sure enough to leave other values unread."""
    tables = [x[0] if decoder == "yolov5" else x[0].T for x in example if x.ndim == 3]
    if len(tables) != 1 or tables[0].shape[1] < 4:  # the zoo's oriented heads have a row of angles
        return False
    return bool(tables[0][:, 2:4].min() >= 0 and tables[0][:, :2].max() > 2)


def find_grids(outputs: Sequence[SampledOutput]) -> Iterator[CellGrid]:
    """Outputs with the same cells, of which some channels score the cell and others describe it."""
    by_cells: dict[int, list[tuple[SampledOutput, bool]]] = defaultdict(list)
    for output in (each for each in outputs if not (each.are_ids or each.has_tokens)):
        shape = output.shape
        if len(shape) == 4:
            is_last = output.axis == 3
            by_cells[math.prod(shape) // shape[3 if is_last else 1]].append((output, is_last))
        elif len(shape) in (2, 3):
            by_cells[max(shape)].append((output, shape[-1] != max(shape)))
    for cells, members in by_cells.items():
        grid = CellGrid([each.index for each, _ in members], [last for _, last in members], cells)
        examples = zip(*(each.examples for each, _ in members), strict=True)
        alone = replace(grid, outputs=range(len(members)))
        if cells >= _MIN_CELLS and (fitted := _fit_grid(grid, list(map(alone.table, examples)))):
            yield fitted


def _fit_grid(grid: CellGrid, tables: Sequence[Array]) -> CellGrid | None:
    table = np.hstack(tables)
    is_fraction = (table.min(axis=1) >= 0) & (table.max(axis=1) <= 1 + 1e-6)
    fractions, others = np.flatnonzero(is_fraction), np.flatnonzero(~is_fraction)
    scores = fractions[np.median(table[fractions], axis=1) < 0.1]
    if len(others) < 4 or not len(scores) or np.mean(table[others] == 0) > 0.1:  # after a ReLU
        return None
    if scores[0] == fractions[0] and np.allclose(table[fractions[1:]].sum(axis=0), 1, atol=1e-3):
        scores = scores[:1]  # objectness: the classes sum to one even where there is nothing
    firing = np.square(table[scores].max(axis=0), dtype=np.float64)
    if not firing.any():
        return None
    mean = table @ firing / firing.sum()
    variances = np.square(table - mean[:, None]) @ firing / firing.sum()
    weights = np.zeros(len(table))
    for group in (fractions, others):
        weights[group] = 1 / (variances[group].sum() or 1.0)
    return replace(grid, scores=scores.tolist(), weights=weights.tolist())
