"""Boards that work as one bench. A single board is a pool of one, and recovers the same way."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

from rkmix.bench.channel import BoardLost
from rkmix.bench.client import BoardClient, key_of
from rkmix.bench.interface import BenchInfo
from rkmix.bench.member import Member, PoolContext
from rkmix.bench.registry import Board
from rkmix.bench.scheduler import BenchJob, Place, assign, shards, slots_taken
from rkmix.core.files import Artifact
from rkmix.errors import BenchError, ModelFailure
from rkmix.inputs.workload import HostTally, Sample
from rkmix_agent.arrays import Array
from rkmix_agent.cancellation import Cancellation, Cancelled
from rkmix_agent.deploy_mode import DeployMode
from rkmix_agent.metrics.interface import MetricSpec
from rkmix_agent.timing import Sustained, Timing, TimingPlan

STRIKES = 2  # outages that a build may cause before it is quarantined
Result = TypeVar("Result")


class Pool:
    """Starts with whichever board is granted first, so two pools cannot deadlock."""

    def __init__(
        self, boards: Sequence[Board], info: BenchInfo, context: PoolContext, shard_slots: bool
    ) -> None:
        self.info, self._shard_slots = info, shard_slots
        self._context, self._changed = context, context.changed
        self._waiting: list[BenchJob] = []
        self._timer = ""
        self._calls = Cancellation()
        self._strikes: defaultdict[str, dict[tuple[str, int], str]] = defaultdict(dict)
        self._members = {board.name: Member(board, context) for board in boards}

    def wait_for_a_board(self) -> None:
        with self._place(BenchJob("", "model"), self._calls) as (_, client, _):
            self.info = replace(self.info, clocks_locked=client.info.clocks_locked)

    def evaluate(
        self,
        artifact: Artifact,
        samples: Sequence[Sample],
        metric: MetricSpec | HostTally,
        mode: DeployMode,
        on_sample: Callable[[], None] | None = None,
    ) -> list[Array]:
        job, work = BenchJob(key_of([artifact], self.info.runtime), "accuracy"), Cancellation()

        def evaluate_part(part: slice) -> list[Array]:
            done: list[Array] = []
            arguments = (artifact, samples[part], metric, mode, on_sample, work, done)
            return self._run(job, [artifact], lambda client: client.evaluate(*arguments), work)

        with self._changed:
            parts = shards(len(samples), self._places(), len(self._waiting), self._shard_slots)
        with self._joined(work):
            if len(parts) == 1:
                return evaluate_part(parts[0])
            with ThreadPoolExecutor(len(parts)) as threads:
                futures = [threads.submit(evaluate_part, part) for part in parts]
                try:
                    for future in as_completed(futures):
                        future.result()
                finally:
                    work.cancel()
            return [tally for future in futures for tally in future.result()]

    def time(
        self,
        artifacts: Sequence[Artifact],
        sample: Sample | None,
        mode: DeployMode,
        plan: TimingPlan,
    ) -> list[Timing]:
        if not artifacts:
            return []
        return self._timed(
            artifacts, lambda client, work: client.time(artifacts, sample, mode, plan, work)
        )

    def sustain(self, artifact: Artifact, mode: DeployMode, seconds: float) -> Sustained:
        return self._timed(
            [artifact], lambda client, work: client.sustain(artifact, mode, seconds, work)
        )

    def cancel(self) -> None:
        calls, self._calls = self._calls, Cancellation()
        calls.cancel()
        with self._changed:
            self._changed.notify_all()

    def close(self) -> None:
        self._calls.cancel()
        for member in self._members.values():
            member.stop()
        for member in self._members.values():
            member.close()

    @contextmanager
    def _joined(self, work: Cancellation) -> Iterator[None]:
        """Cancelling the pool's calls cancels `work`."""
        try:
            with self._calls.interrupting(work.cancel):
                yield
        except Cancelled:
            raise BenchError("the work was cancelled") from None

    def _timed(
        self, artifacts: Sequence[Artifact], call: Callable[[BoardClient, Cancellation], Result]
    ) -> Result:
        work, measured = self._calls, self.info.runtime.latency_source == "measured"
        job = BenchJob(key_of(artifacts, self.info.runtime), "measure" if measured else "model")
        return self._run(job, artifacts, lambda client: call(client, work), work)

    def _run(
        self,
        job: BenchJob,
        artifacts: Sequence[Artifact],
        call: Callable[[BoardClient], Result],
        work: Cancellation,
    ) -> Result:
        """Calls again, elsewhere or later, until there is a result or someone to blame."""
        keys = {job.build, *(key_of([artifact], self.info.runtime) for artifact in artifacts)}
        refusal = None
        while True:
            with self._place(replace(job), work, refusal) as (member, client, outage):
                # Only now, with a healthy board at hand, is it fair to blame the build.
                self._refuse_if_quarantined(keys)
                name = member.board.name
                try:
                    return self._checked(call, client)
                except BoardLost as error:
                    if error.suspect:
                        self._strikes[error.suspect][name, outage] = str(error)
                    member.set_aside(error, outage)
                    job = replace(job, avoid=job.avoid | {name})
                except BenchError as error:
                    job, refusal = replace(job, barred=job.barred | {name}), error

    def _checked(self, call: Callable[[BoardClient], Result], client: BoardClient) -> Result:
        """A wedged NPU fails every build, so a build is blamed only if a known model runs."""
        try:
            return call(client)
        except ModelFailure:
            try:
                self._context.check(client, True)
            except BenchError as error:
                raise BoardLost(str(error)) from None
            raise

    def _refuse_if_quarantined(self, keys: set[str]) -> None:
        for key in keys:
            if len(strikes := list(self._strikes.get(key, {}).values())) >= STRIKES:
                raise ModelFailure(
                    f"this build is quarantined after {len(strikes)} hangs or crashes: "
                    + "; ".join(dict.fromkeys(strikes))
                )

    @contextmanager
    def _place(
        self, job: BenchJob, work: Cancellation, refusal: BenchError | None = None
    ) -> Iterator[tuple[Member, BoardClient, int]]:
        with self._changed:
            self._waiting.append(job)
            try:
                place = self._wait_for_turn(job, work, refusal)
            finally:
                self._waiting.remove(job)
                self._changed.notify_all()
            member, taken = self._members[place.name], slots_taken(job, place)
            client, outage = member.client, member.outages
            member.taken += taken
            if taken:
                member.last_build = job.build
            if job.kind != "accuracy":
                self._time_on(place.name)
        assert client
        try:
            yield member, client, outage
        finally:
            with self._changed:
                member.taken -= taken
                self._changed.notify_all()

    def _wait_for_turn(
        self, job: BenchJob, work: Cancellation, refusal: BenchError | None
    ) -> Place:
        timeouts = self._context.timeouts
        last_ready = last_alive = time.monotonic()
        while not work.cancelled:
            places = self._places()
            if name := assign(self._waiting, places, self._timer).get(job):
                return next(place for place in places if place.name == name)
            members = [member for name, member in self._members.items() if name not in job.barred]
            states, now = {member.state for member in members}, time.monotonic()
            if "ready" in states:
                last_ready = now
            if states & {"ready", "queued"}:
                last_alive = now
            deadlines = {
                "ready": math.inf,
                "queued": last_ready + timeouts.wait,
                "joining": last_alive + timeouts.joining,
                "away": last_alive + timeouts.recovery,
                "broken": now,
            }
            if all(deadlines[state] <= now for state in states):
                reasons = "; ".join(member.reason for member in members)
                waited = f"gave up waiting after {now - last_ready:.0f} s: "
                raise refusal or BenchError(reasons if states == {"broken"} else waited + reasons)
            self._changed.wait(0.2)
        raise BenchError("the work was cancelled")

    def _time_on(self, name: str) -> None:
        if self._timer not in ("", name):
            self._context.progress.note(
                f"Timing moves from board {self._timer} to {name}; their latencies may differ."
            )
        self._timer = name

    def _places(self) -> list[Place]:
        return [
            Place(name, slots := member.client.info.slots, slots - member.taken, member.last_build)
            for name, member in self._members.items()
            if member.state == "ready" and member.client
        ]
