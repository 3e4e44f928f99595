"""One night: prepares each case, measures it on its boards, and stores the results."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime, timezone
from functools import cache, partial
from pathlib import Path

from rkmix.bench.connect import open_bench
from rkmix.bench.registry import load_bench
from rkmix.core.toml_files import suggest
from rkmix.errors import BuildError, InputError
from rkmix.progress import Progress
from rkmix.store.history import History, HistoryEntry
from rkmix.store.nights import EXIT_CODES, CaseResult, Night
from rkmix.toolkit.emulated import NAME as EMULATED
from rkmix.toolkit.emulated import doomed_folder
from rkmix.workflows.nightly.case_run import CaseRun
from rkmix.workflows.nightly.place import suite_place
from rkmix.workflows.nightly.runner import OpenBench, reason_for, run_cases
from rkmix.workflows.nightly.subject import open_source, prepare
from rkmix.workflows.nightly.suite import Case, load_suite


def run_night(
    suite: Path,
    out: Path,
    boards: Sequence[str],
    emulated: bool,
    record_baseline: bool,
    cases: Sequence[str],
    retire: Sequence[str],
    history: Path,
    wait: float,
    bench_file: Path | None,
    progress: Progress,
) -> tuple[Night, History]:
    started = datetime.now(timezone.utc)
    if emulated and boards:
        raise InputError("--emulated and --board exclude each other. Give one of them.")
    if retire and (emulated or boards):
        raise InputError("--retire goes with the suite's own boards. Drop --board and --emulated.")
    plans = []
    for case in _pick(load_suite(Path(suite)), cases):
        with _naming(case):
            identities = {EMULATED: EMULATED} if emulated else _boards(case, boards, bench_file)
            plans.append((identities, source := open_source(case, Path(suite))))
            if emulated and not source.stored.recipe:
                raise InputError(
                    f"{source.stored.rknn.path} has no recipe of its own, and the simulator cannot "
                    "run a .rknn. Name a real board, or pick the other cases with --case."
                )
    out.mkdir(parents=True, exist_ok=True)
    store, place = History(history), suite_place(Path(suite), history)
    present = {source.case.name: identities for identities, source in plans}
    missed = [] if emulated or boards else _missed(present, retire, place, store)

    @cache
    def lease(board: str, target: str) -> OpenBench:
        names = [] if emulated else [board]
        return partial(
            open_bench, names, target=target, progress=progress, wait=wait, bench_file=bench_file
        )

    work: dict[OpenBench, list[CaseRun]] = defaultdict(list)
    rows: list[CaseRun | HistoryEntry] = []
    with doomed_folder() as scratch:
        for number, (identities, source) in enumerate(plans, 1):
            case, folder = source.case, scratch / str(number)
            progress.stage(f"{case.name}: reading the model and its data")
            try:
                with _naming(case):
                    subject = prepare(source, folder, progress, record_baseline)
            except InputError:
                raise
            except Exception as error:  # noqa: BLE001
                kept = out / "logs" / f"case-{number}.log"
                saved = error.saved_to(kept) if isinstance(error, BuildError) else error
                reason = reason_for(saved, progress)
                rows += [
                    HistoryEntry(CaseResult(case.name, x, "bench failure", reason))
                    for x in identities
                ]
                continue
            for board, identity in identities.items():
                rows.append(run := CaseRun(subject, board, identity, place, store, record_baseline))
                work[lease(board, source.config.model.target if emulated else "")].append(run)
        run_cases(work, progress)
        entries = [entry for x in rows if (entry := x.entry if isinstance(x, CaseRun) else x)]
        entries += map(HistoryEntry, missed)
        store.add(started, entries)

    results = tuple(entry.result for entry in entries)
    outcome = next(x for x in EXIT_CODES if any(result.outcome == x for result in results))
    return Night(started, outcome, results, out), store


def _missed(
    present: Mapping[str, Mapping[str, str]], retire: Sequence[str], suite: str, store: History
) -> list[CaseResult]:
    """A result for each board that has a case's baseline, and on which the case does not run.
    `present` has the identities of each case's boards, by their names."""
    absent = [
        (case, duty)
        for case, boards in present.items()
        for duty in store.duties(case, suite)
        if duty.board not in boards and duty.identity not in (EMULATED, *boards.values())
    ]
    leaving = {name.casefold() for name in retire}
    if unknown := leaving - {duty.board.casefold() for _, duty in absent}:
        raise InputError(
            f"No case misses a board named {min(unknown)!r}. Check the name, and take the board "
            "out of the suite or remove its tag before you retire it."
        )
    store.retire([duty for _, duty in absent if duty.board.casefold() in leaving])
    reason = (
        "The case has a baseline on this board, but no longer runs on it. Give the board its tag "
        "or its place in the suite again, or retire it with --retire {}."
    )
    return [
        CaseResult(case, board, "inconclusive", reason.format(shlex.quote(board)))
        for case, board in dict.fromkeys((case, duty.board) for case, duty in absent)
        if board.casefold() not in leaving
    ]


def _pick(suite: Sequence[Case], names: Sequence[str]) -> list[Case]:
    known = {case.name.casefold(): case for case in suite}
    for name in names:
        if name.casefold() not in known:
            remedy = suggest(name, (case.name for case in suite))
            raise InputError(f"The suite has no case named {name!r}. {remedy}")
    wanted = {name.casefold() for name in names}
    return [case for name, case in known.items() if not wanted or name in wanted]


def _boards(case: Case, override: Sequence[str], bench_file: Path | None) -> dict[str, str]:
    """Each board's identity, by its name."""
    if not (selectors := override or case.boards):
        raise InputError(
            "no board is named. Add `boards` to the suite, or give --board NAME; "
            "or --emulated, for simulated accuracy and modelled latency."
        )
    return {x.name: x.identity or x.name for x in load_bench(bench_file).resolve(selectors)}


@contextmanager
def _naming(case: Case) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"case {case.name!r}: {error}") from error
