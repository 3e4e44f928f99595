"""A run folder: the whole state of a search."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from rkmix.core.files import Artifact, Blob
from rkmix.core.formats import check_fingerprint, load_record, save_record
from rkmix.core.locks import LOCK_FILE, claim_folder
from rkmix.errors import InputError
from rkmix.store.records import Plan, RunInfo, Trial
from rkmix.toolkit.bases import BaseStore
from rkmix.toolkit.steps import LOG_FILE, RKNN_FILE
from rkmix_agent.layer_table import LayerTable, parse_layer_table
from rkmix_agent.runtimes.interface import ModelError
from rkmix_agent.runtimes.rknn_file import read_rknn_file

CONFIG_FILE = "rkmix.toml"
PROFILE_FILE = "cost-profile.json"
REPORT_FILE = "report.html"
_BASES_FOLDER = "bases"
_INFO_FILE = "run.json"
_PLAN_FILE = "plan.json"
_TRIAL_FILE = "trial.json"


class RunFolder:
    """Each record is written whole or not at all, after the files that it speaks of."""

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path).absolute()
        self.bases = BaseStore(self.path / _BASES_FOLDER)

    @property
    def exists(self) -> bool:
        return (self.path / _INFO_FILE).exists()

    @property
    def has_plan(self) -> bool:
        return (self.path / _PLAN_FILE).exists()

    @contextmanager
    def claim(self) -> Iterator[Path]:
        """Keeps other searches out, and yields an empty folder for files that need not last."""
        # Without run.json, nothing says which model and data any trials are of.
        barely_begun = (self.path / LOCK_FILE).exists() and not self.has_plan and not self.trials()
        is_ours = self.exists or barely_begun
        if self.path.exists() and not is_ours and (self.path.is_file() or any(self.path.iterdir())):
            raise InputError(
                f"{self.path} is not a run folder, and not empty. Choose another --out."
            )
        with claim_folder(self.path) as scratch:
            self._discard_orphaned_bases()
            try:
                yield scratch
            finally:
                self._discard_orphaned_bases()

    def _discard_orphaned_bases(self) -> None:
        if not self.exists:
            shutil.rmtree(self.path / _BASES_FOLDER, ignore_errors=True)

    def info(self) -> RunInfo:
        if not self.exists:
            raise InputError(
                f"{self.path} is not a run folder. Give the one that `rkmix search --out` wrote."
            )
        return load_record(self.path / _INFO_FILE, RunInfo)

    def save_info(self, info: RunInfo) -> None:
        save_record(self.path / _INFO_FILE, info)

    def check_unchanged(self, fingerprint: Mapping[str, str]) -> None:
        if self.exists:
            remedy = "Results are never mixed: choose another --out, or undo the change to resume."
            check_fingerprint(
                self.info().fingerprint, fingerprint, f"{self.path} holds a search", remedy
            )

    def plan(self) -> Plan | None:
        return load_record(self.path / _PLAN_FILE, Plan) if self.has_plan else None

    def save_plan(self, plan: Plan) -> None:
        save_record(self.path / _PLAN_FILE, plan)

    def trials(self) -> list[Trial]:
        found = (load_record(path, Trial) for path in self.path.glob(f"trials/*/{_TRIAL_FILE}"))
        return sorted(found, key=lambda trial: (trial.number, trial.id))

    def save_trial(self, trial: Trial) -> None:
        save_record(self.trial_folder(trial.id) / _TRIAL_FILE, trial)

    def trial_folder(self, trial_id: str) -> Path:
        return self.path / "trials" / trial_id

    def artifact(self, trial: Trial, scratch: Path) -> Artifact:
        """The very file that was measured, and its recipe, which is written again to `scratch`."""
        if changed := self.changed_part(trial):
            raise InputError(
                f"Variant {trial.id}'s {changed} in {self.path} is not the one that was measured. "
                "Run the search's command again, which builds and measures it anew."
            )
        recipe = self.bases.write_recipe(trial.variant, scratch)
        recipe["layers"] = Blob.of(self.log(trial.id))
        return Artifact(self.rknn(trial.id), recipe, self.bases.write_tail(trial.variant, scratch))

    def digests(self, trial: Trial) -> dict[str, str]:
        """Of the trial's files as they now are, and of what its recipe is written from."""
        files = (self.trial_folder(trial.id) / name for name in (RKNN_FILE, LOG_FILE))
        digests = {file.name: Blob.of(file).digest for file in files if file.exists()}
        return digests | {"recipe": self.bases.digest(trial.variant)}

    def changed_part(self, trial: Trial) -> str | None:
        """What of a measured trial is missing, or no longer what it was."""
        if trial.digests:
            now = self.digests(trial)
            return next((part for part, was in trial.digests.items() if now.get(part) != was), None)
        # Version 1 stored no hashes, but a whole file ends with its description.
        with suppress(ModelError, FileNotFoundError):
            if read_rknn_file(self.trial_folder(trial.id) / RKNN_FILE).targets:
                return None
        return RKNN_FILE

    def rknn(self, trial_id: str) -> Blob:
        return Blob.of(self.trial_folder(trial_id) / RKNN_FILE)

    def log(self, trial_id: str) -> Path:
        return self.trial_folder(trial_id) / LOG_FILE

    def table(self, trial_id: str) -> LayerTable:
        """The compiler's."""
        return parse_layer_table(self.log(trial_id).read_text("utf-8"))
