"""The user's own hand-made build, measured like a variant and set beside the pick."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from rkmix.bench.interface import outputs_for
from rkmix.core.files import Artifact, Blob
from rkmix.core.text import read_text
from rkmix.core.toml_files import suggest
from rkmix.core.variant import Base, Variant
from rkmix.errors import BuildError, InputError, ModelFailure
from rkmix.graph.fused_model import FusedModel
from rkmix.store.records import OwnBuild, Trial
from rkmix.store.samples import SAMPLES_FILE, SampleResults
from rkmix.toolkit.builders import Builders
from rkmix.toolkit.steps import RECIPE_FILES, RKNN_FILE, BuildRecipe
from rkmix.workflows.search.trials import TrialRunner
from rkmix_agent.runtimes.interface import ModelError
from rkmix_agent.runtimes.rknn_file import read_rknn_file
from rkmix_agent.timing import TimingPlan


def check_own_build(path: Path, target: str, has_board: bool) -> None:
    """What can be refused before the search."""
    if not path.is_file():
        raise InputError(f"{path} is not a file. Correct search.baseline.")
    if not _is_rknn(path):
        _read_cfg(path)
        return
    if not has_board:
        raise InputError(
            f"The simulator cannot run {path.name}. Add --board, or give search.baseline the "
            "hybrid .cfg that it was built from."
        )
    try:
        read_rknn_file(path).check_soc(target)
    except ModelError as error:
        raise InputError(f"{path}: {error}. Correct search.baseline.") from None


def measure_own_build(
    path: Path,
    stored: OwnBuild | None,
    pick: Trial,
    runner: TrialRunner,
    builders: Builders,
    scratch: Path,
) -> OwnBuild:
    """`stored` is kept if the files and the pick are the same. A failure is only recorded, since
    the search stands without it."""
    files = _own_files(path)
    blank = OwnBuild(path.name, {role: file.digest for role, file in files.items()})
    if stored and stored.digests == blank.digests and stored.timed_with == pick.id:
        return replace(stored, name=path.name)
    run, bench, evaluator = runner.run, runner.bench, runner.evaluator
    try:
        if _is_rknn(path):
            artifact = Artifact(files["rknn"])
        else:
            if files.keys() != RECIPE_FILES.keys():
                files = _on_own_calibration(path, run.bases.fused(Base()), scratch)
            output = builders.submit(BuildRecipe(files), scratch).result()
            artifact = Artifact(output.products[RKNN_FILE], files | {"layers": output.log})
        # A model's ending counts in its time, as it does in the pick's.
        artifact = replace(artifact, tail=run.bases.write_tail(Variant(), scratch))
        builds = [artifact, run.artifact(pick, scratch / "pick")]
        _check_outputs(builds, runner)
        own, picks = bench.time(builds, evaluator.samples[0], evaluator.mode, TimingPlan())
        accuracy = evaluator.evaluate(bench, artifact, keep=scratch / SAMPLES_FILE)
    except BuildError as failure:
        return replace(blank, error=failure.reason)
    except (ModelFailure, InputError) as failure:
        return replace(blank, error=str(failure))
    kept = run.trial_folder(pick.id) / SAMPLES_FILE
    lead = None
    if kept.exists():  # version 1 kept none
        tallies = (SampleResults.load(file).tallies for file in (kept, scratch / SAMPLES_FILE))
        lead = evaluator.lead(*tallies)
    return replace(
        blank,
        accuracy=accuracy,
        timing=own,
        timed_with=pick.id,
        rival_timing=picks,
        rival_lead=lead,
    )


def _check_outputs(builds: Sequence[Artifact], runner: TrialRunner) -> None:
    """Hand-made builds often end earlier than the model, and the metric would misread them."""
    how = runner.evaluator.samples[0], runner.evaluator.mode
    shapes = [[list(x.shape) for x in outputs_for(runner.bench, build, *how)] for build in builds]
    if shapes[0] != shapes[-1]:
        raise InputError(
            f"its outputs are {shapes[0]}, and the model's are {shapes[-1]}. Make them alike with "
            "model.outputs"
        )


def _is_rknn(path: Path) -> bool:
    return path.suffix.lower() == ".rknn"


def _own_files(path: Path) -> dict[str, Blob]:
    """With a cfg, the other two files of its step 1, where they lie beside it."""
    if _is_rknn(path):
        return {"rknn": Blob.of(path)}
    stem = path.stem.removesuffix(".quantization")
    files = {"cfg": path} | {role: path.with_name(f"{stem}.{role}") for role in ("model", "data")}
    return {role: Blob.of(file) for role, file in files.items() if file.is_file()}


def _read_cfg(path: Path) -> tuple[dict[str, str], dict[str, Any]]:
    """Its lifted layers, and each tensor's parameters."""
    remedy = "Give search.baseline the .quantization.cfg of a hybrid step 1, or an .rknn."
    try:
        cfg = yaml.load(read_text(path), yaml.CSafeLoader)
        layers, parameters = cfg["custom_quantize_layers"], cfg.get("quantize_parameters")
        tensors = {name: dict(entry) for name, entry in (parameters or {}).items()}
        return {str(name): dtype for name, dtype in (layers or {}).items()}, tensors
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not YAML: {' '.join(str(error).split())}. {remedy}") from None
    except (KeyError, TypeError, AttributeError, ValueError):
        raise InputError(
            f"{path} has no custom_quantize_layers table, or a tensor's entry is no table. {remedy}"
        ) from None


def _on_own_calibration(path: Path, fused: FusedModel, folder: Path) -> dict[str, Blob]:
    """The cfg's precisions and ranges, on plain INT8's step 1. Step 2 refuses a scale that its
    own step 1 did not write, so the cfg cannot be used as it stands."""
    layers, given = _read_cfg(path)
    parameters = dict(fused.cfg["quantize_parameters"])
    known = {*parameters, *(name for node in fused.graph.nodes for name in node.output)}
    for name in layers:
        if name not in known:
            raise InputError(
                f"it lifts '{name}', which this model lacks. Put its .model and .data beside it, "
                f"or correct the name. {suggest(name, known)}"
            )
    for name in fused.int8_names.intersection(given).difference(fused.graph.constants):
        ends = {end: given[name][end] for end in ("min", "max") if end in given[name]}
        parameters[name] = parameters[name] | ends
    cfg = fused.cfg | {"custom_quantize_layers": layers, "quantize_parameters": parameters}
    text = yaml.dump(cfg, Dumper=yaml.CSafeDumper, sort_keys=False)
    return {**fused.recipe, "cfg": Blob.store(text.encode(), folder)}
