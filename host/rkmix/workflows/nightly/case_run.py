"""One case on one board, from its first attempt to its result."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

from rkmix.bench.interface import Bench
from rkmix.bench.known_model import check_bench
from rkmix.core.files import Artifact, Blob
from rkmix.errors import ModelFailure
from rkmix.store.history import Baseline, History, HistoryEntry
from rkmix.store.nights import CaseResult, GateCheck, Outcome, Reading, Setup
from rkmix.workflows.nightly import gate
from rkmix.workflows.nightly.changes import differences, news, what_changed
from rkmix.workflows.nightly.classes import class_check
from rkmix.workflows.nightly.latency import Drift, time_against, time_baseline, too_loose
from rkmix.workflows.nightly.measuring import take_reading
from rkmix.workflows.nightly.pinning import control_for, pinned_files, with_pinned_truth
from rkmix.workflows.nightly.subject import SOURCE, Subject, lowest_credible_score
from rkmix_agent.arrays import Array

BASELINE_TIME_FACTOR = 2


class CaseRun:
    """`entry` is None until the run is over."""

    def __init__(
        self,
        subject: Subject,
        board: str,
        identity: str,
        suite: str,
        history: History,
        record: bool,
    ) -> None:
        self.case, self.board = subject.source.case, board
        self.entry: HistoryEntry | None = None
        self._prepared, self._identity, self._suite = subject, identity, suite
        self._subject = subject  # with the baseline's truth, once that is known
        self._control: Artifact | None = None
        self._reading: Reading | None = None
        self._history, self._record = history, record
        self._setup: Setup | None = None
        self._baseline: Baseline | None = None
        self._attempts: list[list[GateCheck]] = []
        self._start, self._seconds = time.monotonic(), 0.0
        self._runtime_versions: Mapping[str, str] = {}

    def attempt(self, bench: Bench) -> None:
        """What it raises is the bench's fault, or a failure with no baseline to judge it by."""
        self._start = time.monotonic()
        self._find_baseline(bench)
        if self._record:
            self._record_baseline(bench)
        elif self._baseline:
            self._compare(bench, self._baseline)
        else:
            self._measure_without_baseline(bench)
        self._seconds += time.monotonic() - self._start

    def fail(self, reason: str) -> None:
        """What an earlier attempt found is kept."""
        if not self._attempts:
            result = CaseResult(self.case.name, self.board, "bench failure", reason)
            self.entry = HistoryEntry(result)
            return
        self._start = time.monotonic()
        found = gate.explain("inconclusive", self._attempts)
        self._end("bench failure", f"{reason.rstrip('.')}. Before that: {found}", self._reading)

    def _find_baseline(self, bench: Bench) -> None:
        runtime = bench.info.runtime
        self._runtime_versions = runtime.versions
        setup = Setup(
            self._identity,
            runtime.soc,
            runtime.accuracy_source,
            runtime.latency_source,
            bench.info.clocks_locked,
            self._subject.source.config.deploy.mode,
            self._suite,
        )
        if setup != self._setup:  # also between attempts, if the clock helper came or went
            self._setup, self._attempts = setup, []
            self._baseline = self._history.baseline(self.case.name, setup)
            self._subject, self._control = self._prepared, None
            if self._baseline and not self._record:
                self._take_pinned(self._baseline)

    def _take_pinned(self, baseline: Baseline) -> None:
        subject = self._prepared
        files = self._history.files(baseline, subject.scratch / "pinned")
        self._subject = with_pinned_truth(subject, baseline.reading, files)
        self._control = control_for(subject, baseline.reading, files)

    def _drift(self, versions: Mapping[str, str]) -> Drift:
        assert self._setup
        if self._setup.latency_source == "modelled" or not self._baseline:
            return Drift.NONE
        # A control accounts for the build, and a stored build does not follow its source model.
        ignored = self._subject.versions if self._control else () if self.case.rebuild else [SOURCE]
        now = {name: version for name, version in versions.items() if name not in ignored}
        before = self._baseline.reading.versions
        is_same = all(before.get(name) == version for name, version in now.items())
        return Drift.LIKELY if is_same else Drift.UNCLEAR

    def _record_baseline(self, bench: Bench) -> None:
        tolerances = self.case.tolerances
        reading, tallies = take_reading(
            bench,
            self._subject,
            lambda take: time_baseline(take, tolerances),
            BASELINE_TIME_FACTOR * self.case.timing_seconds,
        )
        check_bench(bench)
        lowest, expected = lowest_credible_score(self._subject)
        if reading.score <= max(lowest, 0):
            reason = (
                f"No baseline was recorded: the build scores {reading.score:.2f}, and {expected}. "
                "Mend the model or the board, or export the model again if the loss is wanted."
            )
            self._end("inconclusive", reason, reading)
        elif reading.disturbed:
            self._end("inconclusive", f"No baseline was recorded: {gate.DISTURBED}.", reading)
        elif loose := too_loose(reading.latency, tolerances):
            reason = (
                f"No baseline was recorded: {' and '.join(loose)} time varied by more than the "
                "tolerance. Lock the board's clocks, or raise timing_seconds or the tolerance."
            )
            self._end("inconclusive", reason, reading)
        else:
            is_measured = bench.info.runtime.latency_source == "measured"
            files = pinned_files(self._subject, keeps_build=is_measured)
            self._end("pass", "Baseline recorded.", reading, tallies, files)

    def _measure_without_baseline(self, bench: Bench) -> None:
        reading, _ = self._read(bench)
        reason = "No baseline."
        if others := self._history.baseline_setups(self.case.name, self.board):
            assert self._setup
            last = replace(others[-1], suite=others[-1].suite or self._suite)
            changes = "; ".join(differences(_facts(last), _facts(self._setup)))
            reason = f"No baseline for this setup, which differs from the last ({changes})."
        self._end("inconclusive", f"{reason} Record one with --record-baseline.", reading)

    def _compare(self, bench: Bench, baseline: Baseline) -> None:
        reading = None
        try:
            reading, tallies = self._read(bench)
        except ModelFailure as failure:  # the pool has seen the board run a known model since
            self._attempts.append([GateCheck("running", "worse", str(failure))])
        else:
            tolerances, self._reading = self.case.tolerances, reading
            drift = self._drift(reading.versions)
            accuracy, *others = gate.compare(baseline.reading, reading, tolerances, drift)
            self._attempts.append([accuracy, *self._classes(baseline, reading, tallies), *others])
        if any(check.verdict == "worse" for check in self._attempts[-1]):
            check_bench(bench)  # a sick board's wrong outputs are no regression
        if outcome := gate.decide(self._attempts):
            disturbed = reading is not None and reading.disturbed
            self._end(outcome, gate.explain(outcome, self._attempts, disturbed), reading)

    def _read(self, bench: Bench) -> tuple[Reading, list[Array]]:
        levels = self._baseline.reading.latency if self._baseline else None
        tolerances = self.case.tolerances
        drift = self._drift({**self._runtime_versions, **self._subject.versions})
        try:
            return take_reading(
                bench,
                self._subject,
                lambda take: time_against(levels, take, tolerances, drift),
                self.case.timing_seconds,
                self._control,
            )
        except ModelFailure:
            if not self._control:
                raise
            self._control = None  # a new runtime may refuse the old build, or both may not fit
            return self._read(bench)

    def _classes(
        self, baseline: Baseline, reading: Reading, tallies: list[Array]
    ) -> list[GateCheck]:
        old = baseline.reading
        if not old.per_class or (old.data, old.reference) != (reading.data, reading.reference):
            return []
        allowed, score = self.case.tolerances.class_points, self._subject.score
        return [class_check(baseline.tallies, tallies, lambda x: score(x).per_class, allowed)]

    def _end(
        self,
        outcome: Outcome,
        reason: str,
        reading: Reading | None,
        pinned: Sequence[Array] = (),
        files: Mapping[str, Blob] | None = None,
    ) -> None:
        baseline = self._baseline.reading if self._baseline else None
        changes: tuple[str, ...] = ()
        if baseline and reading and outcome != "pass":
            changes = what_changed(baseline, reading)
        elif baseline and reading:  # clocks and layer times flicker, so they are left out
            changes = news(baseline, reading)
        elif baseline:
            now = {**baseline.versions, **self._runtime_versions, **self._subject.versions}
            changes = tuple(differences(baseline.versions, now))
        result = CaseResult(
            self.case.name,
            self.board,
            outcome,
            reason,
            self._setup,
            reading,
            baseline,
            recorded=bool(pinned),
            checks=tuple(self._attempts[-1]) if self._attempts else (),
            changes=changes,
            attempts=len(self._attempts) or 1,
            seconds=self._seconds + time.monotonic() - self._start,
        )
        baseline_id = self._baseline.id if self._baseline else None
        self.entry = HistoryEntry(result, baseline_id, pinned, files or {})


def _facts(setup: Setup) -> dict[str, str]:
    return {
        "suite": setup.suite,
        "board": setup.board,
        "chip": setup.soc,
        "accuracy": setup.accuracy_source,
        "latency": setup.timing,
        **{f"deploy.{key}": value for key, value in vars(setup.mode).items()},
    }
