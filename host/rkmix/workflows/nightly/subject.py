"""A case made ready to measure. All of it happens before a board is leased."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic_core import to_json

from rkmix.bench.known_model import toolkit_version
from rkmix.core.files import Artifact, Blob
from rkmix.errors import InputError, ToolkitError
from rkmix.evaluate.sanity import load_checked
from rkmix.evaluate.scoring import Scoring, jackknife
from rkmix.inputs.config import Config, load_config
from rkmix.inputs.load import load_workload
from rkmix.inputs.workload import HostMetric, Sample, Workload
from rkmix.progress import Progress
from rkmix.search.drop import Drop, paired_drop
from rkmix.store.export import Export, open_export
from rkmix.toolkit.bases import BaseStore
from rkmix.toolkit.builders import local_builders
from rkmix.toolkit.quantizer import Quantizer
from rkmix.workflows.nightly.suite import Case
from rkmix.workflows.rebuilding import build_again, check_rebuildable
from rkmix_agent.arrays import Array
from rkmix_agent.metrics.interface import Score
from rkmix_agent.runtimes.interface import ModelError
from rkmix_agent.runtimes.rknn_file import read_rknn_file

SHORT_HASH = 12
SOURCE = "source model"
_SCORED_PARTS = ("validation data", "labels", "metric")
_SHARE_OF_EXPECTED = 0.9  # a board and the simulator differ by far less
_SHARE_OF_FP32 = 0.5  # a build of the user's own may lose much on purpose


@dataclass(frozen=True)
class Source:
    """A case's files, which are quick to check."""

    case: Case
    config: Config
    stored: Artifact
    toolkit: str  # that made the stored build, if the file tells
    export: Export | None


@dataclass(frozen=True)
class Subject:
    source: Source
    workload: Workload
    scratch: Path
    artifact: Artifact
    samples: Sequence[Sample]
    scoring: Scoring
    fp32: Sequence[Array]  # its tallies; only for a rebuild
    data: str  # these three are as in `Reading`
    reference: str
    versions: Mapping[str, str]

    def score(self, tallies: Sequence[Array]) -> Score:
        return self.scoring.summarise(self.samples, tallies)

    def drop(self, tallies: Sequence[Array]) -> Drop:
        fp32, built = (jackknife(self.scoring, self.samples, each) for each in (self.fp32, tallies))
        return paired_drop(fp32, built, len(tallies))


def open_source(case: Case, suite: Path) -> Source:
    export = open_export(case.export) if case.export else None
    if export:
        stored, config = export.artifact, load_config(case.config) if case.config else export.config
        if case.rebuild:
            check_rebuildable(export)
        if case.rebuild and not case.config and _points_elsewhere(export, config, suite):
            raise InputError(
                f"{export.folder} is from rkmix 0.1, and names {config.model.path}, which may be "
                "another copy's model. Give the case a 'config', or export it again."
            )
        if stored.rknn.digest != export.manifest.rknn_sha256 and not case.rebuild:
            # It was replaced, so the recipe is another build's.
            stored = Artifact(stored.rknn, tail=stored.tail)
    else:
        assert case.rknn and case.config
        if not case.rknn.is_file():
            raise InputError(f"{case.rknn} is not a file. Give the path of a .rknn.")
        stored, config = Artifact(Blob.of(case.rknn)), load_config(case.config)
    try:
        toolkit = read_rknn_file(stored.rknn.path).toolkit
    except ModelError as error:
        raise InputError(f"{stored.rknn.path}: {error}.") from None
    return Source(case, config, stored, toolkit, export)


def _points_elsewhere(export: Export, config: Config, suite: Path) -> bool:
    """Version 1 holds absolute paths, which do not follow a project that was copied."""
    project = os.path.commonpath([export.folder.resolve(), suite.resolve()])
    model = Path(config.model.path)
    is_outside = model.is_absolute() and not model.is_relative_to(project)
    return export.manifest.version == 1 and is_outside


def data_hash(workload: Workload) -> str:
    """Of the samples, their labels and the metric. A baseline's score holds only for these."""
    labelled = [(x.name, x.inputs.digest, x.truth and x.truth.digest) for x in workload.validation]
    return hashlib.sha256(to_json([labelled, workload.fingerprint["metric"]])).hexdigest()


def prepare(source: Source, scratch: Path, progress: Progress, is_baseline: bool) -> Subject:
    # On later nights, a model whose answers make no sense is a regression, and no bad input.
    workload = (load_checked if is_baseline else load_workload)(source.config, scratch)
    scoring, samples = Scoring.of(workload, scratch), workload.validation
    data = data_hash(workload)
    on_host = scoring.metric.answers if isinstance(scoring.metric, HostMetric) else {}
    lacks_labels = any(scoring.lacks_truth(x) or x.name in on_host for x in samples)
    reference = workload.fingerprint["model"] if lacks_labels else ""
    fp32: Sequence[Array] = ()
    if reference or source.case.rebuild:
        scored = scoring.prepare(samples)
        samples, fp32 = scored.samples, scored.reference if source.case.rebuild else ()

    hashes = {SOURCE: workload.fingerprint["model"]}
    if source.export and source.case.rebuild:
        progress.stage(f"{source.case.name}: calibrating and building")
        settings, bases = source.config.search, BaseStore(scratch / "bases")
        with local_builders(settings, scratch) as builders:
            quantizer = Quantizer(scoring.source, bases, builders, scratch, settings)
            try:
                _, build = build_again(source.export, quantizer, builders, scratch / "build")
            except InputError as error:  # today's model is at fault, and the other cases go on
                raise ToolkitError(f"The rebuild failed. {error}") from error
        artifact = build.artifact
        # Two builds of one variant differ in their bytes, so a rebuild is named by its inputs.
        hashes["variant"] = source.export.manifest.variant.id
        hashes["calibration data"] = workload.fingerprint["calibration data"]
        toolkit = toolkit_version()
    else:
        artifact, toolkit = source.stored, source.toolkit
        hashes["build"] = artifact.rknn.digest
        if artifact.tail:
            hashes["tail"] = artifact.tail.digest
    versions = {name: digest[:SHORT_HASH] for name, digest in hashes.items()}
    if toolkit:
        versions["built by toolkit"] = toolkit
    return Subject(
        source, workload, scratch, artifact, samples, scoring, fp32, data, reference, versions
    )


def lowest_credible_score(subject: Subject) -> tuple[float, str]:
    """Under it, a score is a fault and no baseline. Also says what was expected."""
    export, hashes = subject.source.export, subject.workload.fingerprint
    if export and all(export.manifest.hashes.get(x) == hashes.get(x) for x in _SCORED_PARTS):
        expected, basis = export.manifest.score, "the export's manifest has"
    else:
        fp32 = subject.score(subject.fp32 or subject.scoring.prepare(subject.samples).reference)
        if not export:
            return fp32.points * _SHARE_OF_FP32, f"FP32 scores {fp32.points:.2f}"
        expected = fp32.points - export.manifest.figures.drop
        basis = "FP32's score, less the export's drop, is"
    return expected * _SHARE_OF_EXPECTED, f"{basis} {expected:.2f}"
