"""Baselines and past nights, in one SQLite file. A night is stored whole or not at all."""

import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter

from rkmix.core.files import Blob
from rkmix.core.formats import check_version
from rkmix.errors import InputError
from rkmix.store.nights import STAGES, CaseResult, Outcome, Reading, Setup
from rkmix_agent.arrays import Array, pack_arrays, read_arrays

VERSION = 3
FILE_NAME = "history.sqlite"
FIGURES = ("score", *(f"{stage}_ms" for stage in STAGES), "memory_bytes")
_APPLICATION_ID = int.from_bytes(b"rkmx", "big")
_BUSY_SECONDS = 120
_SETUP, _READING, _VERSIONS = TypeAdapter(Setup), TypeAdapter(Reading), TypeAdapter(dict[str, str])

_FIRST = f"""
CREATE TABLE setups (id INTEGER PRIMARY KEY, setup TEXT NOT NULL UNIQUE);
CREATE TABLE results (
    id INTEGER PRIMARY KEY, started REAL NOT NULL, name TEXT NOT NULL, board TEXT NOT NULL,
    outcome TEXT NOT NULL, reason TEXT NOT NULL, setup INTEGER REFERENCES setups,
    baseline INTEGER REFERENCES results, versions TEXT,
    {", ".join(f"{figure} REAL" for figure in FIGURES)}
);
CREATE INDEX results_by_case ON results (name, board, started);
CREATE TABLE baselines (
    result INTEGER PRIMARY KEY REFERENCES results, reading TEXT NOT NULL, tallies BLOB NOT NULL
);
PRAGMA application_id = {_APPLICATION_ID}
"""
_SECOND = """
CREATE TABLE contents (digest TEXT PRIMARY KEY, content BLOB NOT NULL);
CREATE TABLE files (
    baseline INTEGER NOT NULL REFERENCES baselines, name TEXT NOT NULL,
    digest TEXT NOT NULL REFERENCES contents, PRIMARY KEY (baseline, name)
);
CREATE TABLE retirements (result INTEGER PRIMARY KEY REFERENCES results)
"""
_THIRD = ""  # setups name their suite. An older rkmix would take one suite's baseline for another's
# Each leads from the version that is its index to the next.
_MIGRATIONS = (_FIRST, _SECOND, _THIRD)


@dataclass(frozen=True)
class Baseline:
    id: int
    reading: Reading
    tallies: Sequence[Array]


@dataclass(frozen=True)
class HistoryEntry:
    """A result, with what the history needs beside it."""

    result: CaseResult
    baseline_id: int | None = None
    tallies: Sequence[Array] = ()  # these two are kept only with a baseline
    files: Mapping[str, Blob] = field(default_factory=dict)


class Duty(NamedTuple):
    """A board on which a case has a baseline, as of its latest result there."""

    identity: str
    board: str
    result: int


class PastResult(NamedTuple):
    """One past result. A tuple, since ten years hold tens of thousands."""

    started: float  # seconds since the epoch
    outcome: Outcome
    reason: str
    setup: Setup | None
    versions: Mapping[str, str]
    recorded: bool
    figures: tuple[float | None, ...]  # as in FIGURES
    baseline: tuple[float | None, ...]


class History:
    """Safe in many threads and processes: each call is one transaction on its own connection."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        with self._transaction("IMMEDIATE") as db:
            [owner] = db.execute("PRAGMA application_id").fetchone()
            [version] = db.execute("PRAGMA user_version").fetchone()
            if not owner and not db.execute("SELECT 1 FROM sqlite_master").fetchone():
                version = 0
            elif owner != _APPLICATION_ID:
                raise InputError(f"{path} is another program's database. Use another --history.")
            elif not 1 <= version <= VERSION:
                check_version(path, version, VERSION)
                raise InputError(f"{path} has the unknown version {version}. Restore a copy of it.")
            for migration in _MIGRATIONS[version:]:
                for statement in migration.split(";"):
                    db.execute(statement)
            # Even if it is the same: a file that cannot be written shows before the night's work.
            db.execute(f"PRAGMA user_version = {VERSION}")

    def baseline(self, case: str, setup: Setup) -> Baseline | None:
        """One that names no suite serves each suite until it records its own."""
        with self._transaction() as db:
            row = db.execute(
                "SELECT result, reading, tallies FROM baselines WHERE result = ("
                " SELECT max(r.id) FROM baselines b CROSS JOIN results r ON r.id = b.result"
                " WHERE r.name = ? AND r.setup IN (?, ?))",
                (case, _setup_id(db, setup), _setup_id(db, replace(setup, suite=""))),
            ).fetchone()
        if row is None:
            return None
        return Baseline(row[0], _READING.validate_json(row[1]), list(read_arrays(row[2]).values()))

    def baseline_setups(self, case: str, board: str) -> list[Setup]:
        """Those that have a baseline, oldest first."""
        with self._transaction() as db:
            rows = db.execute(
                "SELECT s.setup FROM baselines b CROSS JOIN results r ON r.id = b.result"
                " JOIN setups s ON s.id = r.setup WHERE r.name = ? AND r.board = ? ORDER BY r.id",
                (case, board),
            )
            return [_SETUP.validate_json(text) for [text] in rows]

    def files(self, baseline: Baseline, folder: Path) -> dict[str, Blob]:
        """Those that were pinned with it, written to `folder`."""
        with self._transaction() as db:
            rows = db.execute(
                "SELECT name, content FROM files JOIN contents USING (digest) WHERE baseline = ?",
                [baseline.id],
            )
            return {name: Blob.store(content, folder) for name, content in rows}

    def duties(self, case: str, suite: str) -> list[Duty]:
        """A retired board has none, until the case runs on it again."""
        with self._transaction() as db:
            setups = _setups(db)
            retired = {id for [id] in db.execute("SELECT result FROM retirements")}
            rows = db.execute(
                "SELECT setup, board, max(id) FROM results"
                " WHERE name = ? AND baseline IS NOT NULL GROUP BY setup ORDER BY 3",
                [case],
            )
            latest = {
                setups[setup].board: (board, id)
                for setup, board, id in rows
                if setups[setup].suite in (suite, "")
            }
        return [Duty(identity, *x) for identity, x in latest.items() if x[1] not in retired]

    def retire(self, duties: Sequence[Duty]) -> None:
        with self._transaction("IMMEDIATE") as db:
            rows = [(duty.result,) for duty in duties]
            db.executemany("INSERT OR IGNORE INTO retirements VALUES (?)", rows)

    def add(self, started: datetime, entries: Sequence[HistoryEntry]) -> None:
        with self._transaction("IMMEDIATE") as db:
            for entry in entries:
                _insert(db, started, entry)

    def series(self) -> list[tuple[str, str]]:
        """Each case and board that has results."""
        with self._transaction() as db:
            return db.execute("SELECT DISTINCT name, board FROM results ORDER BY 1, 2").fetchall()

    def points(self, case: str, board: str) -> list[PastResult]:
        """Oldest first."""
        columns = ", ".join(f"{table}.{figure}" for table in "rb" for figure in FIGURES)
        with self._transaction() as db:
            setups = _setups(db)
            rows = db.execute(
                "SELECT r.started, r.outcome, r.reason, r.setup, r.versions, r.baseline IS r.id,"
                f" {columns} FROM results r LEFT JOIN results b ON b.id = r.baseline"
                " WHERE r.name = ? AND r.board = ? ORDER BY r.started, r.id",
                (case, board),
            ).fetchall()
        versions = {text: _VERSIONS.validate_json(text or "{}") for text in {x[4] for x in rows}}
        end = 6 + len(FIGURES)
        return [
            PastResult._make(
                (*x[:3], setups.get(x[3]), versions[x[4]], bool(x[5]), x[6:end], x[end:])
            )
            for x in rows
        ]

    @contextmanager
    def _transaction(self, kind: str = "DEFERRED") -> Iterator[sqlite3.Connection]:
        # The default journal, unlike WAL, keeps all in one file that can be copied or cached.
        try:
            with closing(sqlite3.connect(self.path, _BUSY_SECONDS, isolation_level=None)) as db:
                db.execute(f"BEGIN {kind}")
                yield db
                db.execute("COMMIT")
        except sqlite3.DatabaseError as error:
            raise InputError(
                f"Cannot use the history {self.path}: {error}. Check its permissions and free "
                "space; if it is damaged, restore a copy, or move it away and record baselines."
            ) from error


def _setups(db: sqlite3.Connection) -> dict[int, Setup]:
    return {id: _SETUP.validate_json(text) for id, text in db.execute("SELECT * FROM setups")}


def _setup_id(db: sqlite3.Connection, setup: Setup) -> int | None:
    """Matched by value and not by text, so a field added since takes its default."""
    return next((id for id, stored in _setups(db).items() if stored == setup), None)


def _insert(db: sqlite3.Connection, started: datetime, entry: HistoryEntry) -> None:
    result, reading = entry.result, entry.result.reading
    row: dict[str, object] = {
        "started": started.timestamp(),
        "name": result.case,
        "board": result.board,
        "outcome": result.outcome,
        "reason": result.reason,
        "baseline": entry.baseline_id,
    }
    if result.setup:
        row["setup"] = _setup_id(db, result.setup)
        if row["setup"] is None:
            text = _SETUP.dump_json(result.setup).decode()
            row["setup"] = db.execute("INSERT INTO setups (setup) VALUES (?)", [text]).lastrowid
    if reading:
        memory = reading.memory.weight_bytes + reading.memory.internal_bytes
        times = (None if reading.disturbed else reading.latency[stage].ms for stage in STAGES)
        row |= zip(FIGURES, (reading.score, *times, memory), strict=True)
        row["versions"] = _VERSIONS.dump_json(dict(reading.versions)).decode()
    marks = ", ".join(f":{column}" for column in row)
    id = db.execute(f"INSERT INTO results ({', '.join(row)}) VALUES ({marks})", row).lastrowid
    if reading and result.recorded:
        tallies = pack_arrays({str(index): tally for index, tally in enumerate(entry.tallies)})
        db.execute("UPDATE results SET baseline = id WHERE id = ?", [id])
        db.execute(
            "INSERT INTO baselines VALUES (?, ?, ?)",
            (id, _READING.dump_json(reading).decode(), tallies),
        )
        _pin_files(db, row | {"id": id}, entry.files)


def _pin_files(db: sqlite3.Connection, row: dict[str, object], files: Mapping[str, Blob]) -> None:
    """Those of the baseline that this one replaces go, so the history does not grow by them."""
    db.execute(
        "DELETE FROM files WHERE baseline IN ("
        " SELECT id FROM results WHERE name = :name AND setup = :setup)",
        row,
    )
    pins = [(row["id"], name, blob.digest) for name, blob in files.items()]
    db.executemany("INSERT INTO files VALUES (?, ?, ?)", pins)
    db.execute("DELETE FROM contents WHERE digest NOT IN (SELECT digest FROM files)")
    contents = ((blob.digest, blob.path.read_bytes()) for blob in files.values())
    db.executemany("INSERT OR IGNORE INTO contents VALUES (?, ?)", contents)
