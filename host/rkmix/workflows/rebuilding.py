"""Makes an export's variant again from today's source model, calibration data and toolkit."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from pathlib import Path

from rkmix.core.variant import Variant
from rkmix.errors import InputError
from rkmix.graph.fused_model import FusedModel
from rkmix.graph.units import UnitGraph
from rkmix.search.split import npu_units
from rkmix.store.export import Export
from rkmix.toolkit.builders import Builders
from rkmix.toolkit.building import Build, build_variant
from rkmix.toolkit.quantizer import Quantizer
from rkmix.workflows.search.splitting import heads_layout

_LISTED_LAYERS = 3


@dataclass(frozen=True)
class Choices:
    """An export's variant, in the names of another graph."""

    variant: Variant
    difference: str = ""  # where the graphs part, if they do
    lost: tuple[str, ...] = ()  # lifted layers that this graph lacks


def check_rebuildable(export: Export) -> None:
    if export.manifest.finetuned:
        raise InputError(
            f"{export.folder} holds fine-tuned weights, which a rebuild would lose. Search and "
            "tune the new model instead."
        )


def build_again(
    export: Export, quantizer: Quantizer, builders: Builders, folder: Path
) -> tuple[Choices, Build]:
    """The quantizer's bases must not be another model's."""
    old = export.manifest.variant
    fused = quantizer.fused(old.base)
    # Programs decode heads without the tail, which is wrong once, say, the anchors have changed.
    ends = (heads_layout(fused) or replace(old, heads="")) if old.heads else old
    choices = carry_over(export, fused.units, ends.split)
    choices = replace(choices, variant=replace(choices.variant, split=ends.split, heads=ends.heads))
    if old.heads and not ends.heads:
        note = "The model zoo's decoder no longer fits the outputs, so they need tail.onnx."
        choices = replace(choices, difference=f"{choices.difference} {note}".lstrip())
    if choices.lost:
        raise InputError(
            f"The export keeps '{choices.lost[0]}' in 16 bits, and the model no longer has it. "
            f"{choices.difference} Search again, with --start-from {export.folder}."
        )
    quantizer.prepare(choices.variant.base)
    quantizer.release_memory()
    return choices, build_variant(choices.variant, quantizer, builders, folder)


def carry_over(export: Export, graph: UnitGraph, split: Collection[str] = ()) -> Choices:
    """Exporters number tensors afresh, so a graph of the same layers is matched by position.
    `split` has the export's own, if `graph` names those tensors otherwise."""
    variant = export.manifest.variant
    old = _layers(FusedModel(export.artifact.recipe).units, variant.split)
    new = _layers(graph, split or variant.split)
    if old == new:
        return Choices(variant)
    if list(old.values()) == list(new.values()):
        names = dict(zip(old, new, strict=True))
        lifted, int16 = (
            tuple(names.get(x, x) for x in of) for of in (variant.lifted, variant.int16)
        )
        return Choices(replace(variant, lifted=lifted, int16=int16))
    lost = tuple(name for name in variant.lifted if name in old and new.get(name) != old[name])
    return Choices(variant, _first_difference(old, new), lost)


def _layers(graph: UnitGraph, split: Collection[str]) -> dict[str, str]:
    """The operators of each layer that can be lifted, in running order. A split build's recipe
    ends at the split, so only what leads there is compared."""
    kept = npu_units(graph, split) if split else graph.by_name
    return {name: graph.by_name[name].op for name in graph.liftable if name in kept}


def _first_difference(old: dict[str, str], new: dict[str, str]) -> str:
    before, now = list(old.items()), list(new.items())
    keeps_names = 2 * len(old.keys() & new.keys()) > len(old)
    sides = (before, now) if keeps_names else (list(old.values()), list(new.values()))
    changes = [x for x in SequenceMatcher(None, *sides).get_opcodes() if x[0] != "equal"]
    _, start, stop, new_start, new_stop = changes[0]
    place = f"after '{before[start - 1][0]}'" if start else "at the start"
    others = f", and in {len(changes) - 1} more places" if len(changes) > 1 else ""
    return (
        f"The graphs differ {place}{others}: the export has {_listed(before[start:stop])}, and "
        f"the model has {_listed(now[new_start:new_stop])}."
    )


def _listed(layers: list[tuple[str, str]]) -> str:
    shown = ", ".join(f"{op} '{name}'" for name, op in layers[:_LISTED_LAYERS])
    more = f" and {len(layers) - _LISTED_LAYERS} more" if len(layers) > _LISTED_LAYERS else ""
    return shown + more or "nothing there"
