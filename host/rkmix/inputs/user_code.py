"""Python that a config names as `file.py:name`."""

import importlib
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rkmix.core.toml_files import suggest
from rkmix.errors import InputError
from rkmix.inputs.imported_files import imported_files
from rkmix_agent.arrays import READING

_helpers: set[str] = set()  # the modules that only users' code has imported


@dataclass(frozen=True)
class UserCode:
    file: Path
    name: str

    @classmethod
    def parse(cls, reference: str) -> "UserCode":
        file, _, name = reference.rpartition(":")
        if not file.endswith(".py") or not name.isidentifier():
            raise ValueError(f"write 'file.py:name', not '{reference}'.")
        return cls(Path(file), name)

    def load(self) -> Callable[..., Any]:
        if not self.file.is_file():
            raise InputError(f"{self.file} does not exist. Correct its path in [metric].")
        with self.blamed("loading"), self._importing_beside():
            defined = runpy.run_path(str(self.file), run_name="rkmix_user_code")
        callables: dict[str, Callable[..., Any]] = {k: v for k, v in defined.items() if callable(v)}
        if self.name not in callables:
            raise InputError(f"{self.file} has no '{self.name}'. {suggest(self.name, callables)}")
        return callables[self.name]

    @contextmanager
    def _importing_beside(self) -> Iterator[None]:
        """As for a script, its folder comes first. It then goes last, for imports within its
        functions, so that the user's files hide no library from rkmix."""
        folder = str(self.file.parent)
        for name in imported_files(self.file):  # another project's, or as it was before an edit
            if name in _helpers:
                sys.modules.pop(name, None)
            elif name not in sys.modules:
                _helpers.add(name)
        sys.path.insert(0, folder)
        importlib.invalidate_caches()
        try:
            yield
        finally:
            sys.path.remove(folder)
            if folder not in sys.path:
                sys.path.append(folder)

    @contextmanager
    def blamed(self, doing: str) -> Iterator[None]:
        """Turns any failure into a short message that points at the user's line.

        One thread at a time gets in: the code may keep state, or read arrays with NumPy.
        """
        try:
            with READING:
                yield
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [f", line {each.lineno}" for each in frames if each.filename == str(self.file)]
            raise InputError(
                f"{self.file}{lines[-1] if lines else ''}: {type(error).__name__} while {doing}: "
                f"{error}. Correct that code, or the config's [metric]."
            ) from error
