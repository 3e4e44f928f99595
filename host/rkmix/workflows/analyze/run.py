"""One analysis, from the config to the stored findings."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Literal

from pydantic_core import to_json

from rkmix.bench.connect import open_bench
from rkmix.core.formats import holds_record
from rkmix.core.outputs import Outputs
from rkmix.core.settings import SearchSettings
from rkmix.core.variant import Base, Variant
from rkmix.cost.model import predict
from rkmix.cost.profile import default_profile
from rkmix.errors import InputError
from rkmix.evaluate.sanity import load_checked
from rkmix.evaluate.scoring import Scoring
from rkmix.inputs.config import Config
from rkmix.progress import Progress, Step
from rkmix.quant.source import spread_sample
from rkmix.store.folder import REPORT_FILE, RunFolder
from rkmix.toolkit.bases import BaseStore
from rkmix.toolkit.builders import local_builders, scratch_for
from rkmix.toolkit.building import VariantBuilder
from rkmix.toolkit.quantizer import Quantizer
from rkmix.workflows.analyze.averaging_study import study_averaging
from rkmix.workflows.analyze.causes import fallback_causes, overflow_causes
from rkmix.workflows.analyze.findings import ANALYSIS_FILE, Analysis
from rkmix.workflows.analyze.inspection import (
    LayerFindings,
    SampleFindings,
    inspect_layers,
    inspect_layers_in_simulator,
    inspect_samples,
)
from rkmix.workflows.search.planning import Planner, fake_quant_follows, losses_agree

Accumulator = Literal["exact", "averaging"]


@dataclass(frozen=True)
class AnalyzeResult:
    analysis: Analysis
    path: Path  # of the stored analysis
    report: Path


def run_analysis(
    config: Config, out: Path | str, samples: int, accumulator: Accumulator, progress: Progress
) -> AnalyzeResult:
    kept = config.search.model_dump(include={"narrowing", "effort", "build_timeout"})
    plain = SearchSettings(algorithm="normal", rewrites=(), **kept)
    config, folder = config.model_copy(update={"search": plain}), RunFolder(out)
    stored = folder.path / ANALYSIS_FILE
    outputs = Outputs(folder.path, "analysis", stored.is_file() and holds_record(stored, Analysis))
    outputs.check([ANALYSIS_FILE])
    with scratch_for(folder.path) as scratch, ExitStack() as stack:
        analysis = _analyze(config, folder, samples, accumulator, scratch, stack, progress)
    outputs.write({ANALYSIS_FILE: to_json(analysis, indent=1)})
    return AnalyzeResult(analysis, stored, folder.path / REPORT_FILE)


def _analyze(
    config: Config,
    out: RunFolder,
    count: int,
    accumulator: Accumulator,
    scratch: Path,
    stack: ExitStack,
    progress: Progress,
) -> Analysis:
    reading, calibrating, comparing, simulated = Step.series(progress, 4)
    target = config.model.target
    profile = default_profile(target)
    background = stack.enter_context(ThreadPoolExecutor(1))  # joined after the bench has closed
    builders = stack.enter_context(local_builders(config.search, scratch))
    bench = stack.enter_context(
        open_bench(target=target, profile=profile, scratch=scratch, slots=1)
    )
    stack.callback(bench.cancel)
    workload = load_checked(config, scratch, reading)
    if workload.is_quantized:
        raise InputError(
            f"{config.model.path} is quantized already, so its layers have no FP32 form to be "
            "compared with. Analyze the float model that it came from."
        )
    out.check_unchanged({"model": workload.fingerprint["model"]})
    scoring, bases = Scoring.of(workload, scratch), BaseStore(scratch / "bases")
    quantizer = Quantizer(scoring.source, bases, builders, scratch, config.search, comparing)
    builder = VariantBuilder(quantizer, builders, scratch)
    samples = spread_sample(workload.validation, count, scoring.group_size)

    quantizer.start_calibrating(Base())
    averaging = None
    if accumulator == "averaging":
        averaging = study_averaging(workload, scoring, calibrating)
    calibrating.stage("Calibrating plain INT8")
    scoring.source.views  # noqa: B018  made once, before two threads race for them
    fused = quantizer.fused(Base())
    build = builder.build(Variant())
    simulating = background.submit(
        inspect_samples, workload, scoring, bench, build.artifact, samples
    )
    has_fake_quant = fake_quant_follows(quantizer, Base())
    if has_fake_quant:
        by_layer = inspect_layers(quantizer, samples)
    else:
        by_layer = inspect_layers_in_simulator(
            quantizer, Planner(quantizer, builder, profile, config.deploy)
        )
    simulated.stage("Scoring plain INT8 in the simulator")
    by_sample = simulating.result()

    cost = predict(build.table, profile, config.deploy.mode)
    return Analysis(
        name=config.name,
        target=target,
        config=config.path.name,
        metric=scoring.name,
        reference_score=by_sample.reference_score,
        score=by_sample.accuracy.score,
        drop=by_sample.accuracy.drop,
        sample_loss=by_sample.distribution,
        samples=by_sample.losses,
        layers=by_layer.layers,
        layer_source="twin" if has_fake_quant else "simulator",
        effect_samples=by_layer.effect_samples,
        primary=by_layer.primary,
        candidates=by_layer.candidates,
        causes=(
            *by_layer.causes,
            *overflow_causes(fused),
            *fallback_causes(fused.units, build.table, cost),
        ),
        notes=(*workload.notes, *_fake_quant_notes(by_layer, by_sample)),
        versions={"rkmix": version("rkmix"), "toolkit": version("rknn-toolkit2")},
        fingerprint=workload.fingerprint,
        averaging=averaging,
    )


def _fake_quant_notes(by_layer: LayerFindings, by_sample: SampleFindings) -> Iterator[str]:
    fake_quant, simulator = by_layer.fake_quant_loss, by_sample.distribution.mean
    if fake_quant is None:
        yield (
            "The fake-quant model cannot follow this model, and the simulator shows no inner "
            "tensors. So layers have no inherited or own error, outliers are not looked for, and "
            "effects were found in the simulator, for a few stretches of layers that share theirs "
            "evenly."
        )
    elif not losses_agree(fake_quant, simulator):
        yield (
            "The fake-quant model follows this model only loosely: its mean loss is "
            f"{fake_quant:.2g}, and the simulator's {simulator:.2g}. Take the figures for layers "
            "as hints."
        )
