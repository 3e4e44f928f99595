"""Builds a variant whose base is prepared, and reads back what the compiler made of it."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rkmix.core.deadline import NEVER, Deadline
from rkmix.core.files import Artifact
from rkmix.core.toml_files import suggest
from rkmix.core.variant import Variant
from rkmix.errors import BuildError, InputError
from rkmix.inputs.workload import Sample
from rkmix.toolkit.builders import Builders
from rkmix.toolkit.compiled import Compiled, read_compiled
from rkmix.toolkit.quantizer import Quantizer
from rkmix.toolkit.splitting import can_split
from rkmix.toolkit.steps import RKNN_FILE, BuildRecipe, outputs_file
from rkmix_agent.arrays import Array, read_arrays
from rkmix_agent.layer_table import LayerTable, parse_layer_table


@dataclass(frozen=True)
class Build:
    artifact: Artifact
    table: LayerTable
    compiled: Compiled
    simulated: tuple[list[Array], ...] = ()  # the outputs for any samples that came with it


def build_variant(
    variant: Variant,
    quantizer: Quantizer,
    builders: Builders,
    folder: Path,
    samples: Sequence[Sample] = (),
    deadline: Deadline = NEVER,
) -> Build:
    """The recipe, the `.rknn` and the log go to `folder`."""
    deadline.check()
    bases = quantizer.bases
    fused = bases.fused(variant.base)
    for name in variant.lifted:
        if name not in fused.units.by_name:
            raise InputError(
                f"The variant lifts '{name}', which the model no longer has. Search again. "
                + suggest(name, fused.units.liftable)
            )
    if variant.split and not can_split(fused, variant):
        raise InputError("The model can no longer be split where the variant is. Search again.")
    quantizer.cancel_mean_shift(variant, deadline)
    recipe = bases.write_recipe(variant, folder / "recipe")
    tail = bases.write_tail(variant, folder / "recipe")
    output = deadline.wait(builders.submit(BuildRecipe(recipe, tuple(samples)), folder))
    log = output.log.path.read_text("utf-8")
    table = parse_layer_table(log)
    if not table.rows:
        raise BuildError("it printed no layer table", output.log.path)
    paths = [output.products[outputs_file(index)].path for index in range(len(samples))]
    simulated = tuple(list(read_arrays(path).values()) for path in paths)
    for path in paths:
        path.unlink()
    return Build(
        Artifact(output.products[RKNN_FILE], {**recipe, "layers": output.log}, tail),
        table,
        read_compiled(log, table, fused, variant, bases.tuning(variant.base).ranges),
        simulated,
    )


class VariantBuilder:
    """Remembers each variant's build or failure, for any number of threads."""

    def __init__(self, quantizer: Quantizer, builders: Builders, scratch: Path) -> None:
        self._quantizer, self._builders, self._scratch = quantizer, builders, scratch
        self._results: dict[str, Build | BuildError] = {}
        self._locks: dict[str, threading.Lock] = {}
        self.builds = 0

    def refuse(self, variant: Variant, failure: BuildError) -> None:
        """For a variant whose base could not be prepared."""
        self._results[variant.id] = failure

    def build(
        self, variant: Variant, samples: Sequence[Sample] = (), deadline: Deadline = NEVER
    ) -> Build:
        """Builds once, unless simulated `samples` are wanted that the first build lacks."""
        with self._locks.setdefault(variant.id, threading.Lock()):
            known = self._results.get(variant.id)
            if known is None or (isinstance(known, Build) and samples and not known.simulated):
                self.builds += 1
                folder = self._scratch / "builds" / str(self.builds) / variant.id
                try:
                    known = build_variant(
                        variant, self._quantizer, self._builders, folder, samples, deadline
                    )
                except BuildError as failure:
                    known = failure
                self._results[variant.id] = known
        if isinstance(known, BuildError):
            raise known
        return known
