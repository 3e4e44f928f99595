"""One lease of one board. It reports failures; recovering from them is the pool's job."""

import getpass
import os
import platform
import shlex
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from rkmix.bench.channel import BoardLost, Unreachable, explain, open_stub
from rkmix.bench.interface import BenchInfo
from rkmix.bench.registry import Board
from rkmix.bench.uploads import Uploads, portions, sample_blobs
from rkmix.core.files import Artifact, Blob
from rkmix.errors import BenchError, InputError, ModelFailure
from rkmix.inputs.workload import HostTally, Sample
from rkmix_agent.arrays import Array
from rkmix_agent.cancellation import Cancellation, Cancelled
from rkmix_agent.deploy_mode import DeployMode
from rkmix_agent.metrics.interface import MetricSpec
from rkmix_agent.runtimes.interface import RuntimeInfo
from rkmix_agent.tail import TAIL_ROLE
from rkmix_agent.timing import Sustained, Timing, TimingPlan
from rkmix_agent.wire import agent_pb2 as pb
from rkmix_agent.wire import codec, grpc
from rkmix_agent.wire.codec import PROTOCOL, ROLES, build_key, decode, encode

UPLOAD_ATTEMPTS = 4


@dataclass(frozen=True)
class BoardStatus:
    name: str  # as the agent calls itself
    agent_version: str
    runtime: RuntimeInfo
    slots: int
    holder: str  # empty when the board is free
    held_seconds: float
    waiting: tuple[str, ...]
    store_bytes: int
    quota_bytes: int
    measures_energy: bool = False


def board_status(board: Board, bench_path: Path | None = None, timeout: float = 5) -> BoardStatus:
    """Needs no lease. An agent of another protocol is described as one that cannot run models."""
    with open_stub(board, bench_path) as stub:
        try:
            reply = stub.Describe(pb.DescribeRequest(protocol=PROTOCOL), timeout=timeout)
        except grpc.RpcError as error:
            raise explain(error, board) from None
    if reply.protocol != PROTOCOL:
        problem = f"Its agent, version {reply.agent_version}, is too "
        if reply.protocol < PROTOCOL:
            problem += f"old for this rkmix. Run `rkmix board deploy {shlex.quote(board.name)}`."
        else:
            problem += "new for this rkmix. Upgrade rkmix on this host."
        unusable = RuntimeInfo("rknn", "board", "measured", "", problems=(problem,))
        reply.runtime.CopyFrom(pb.RuntimeInfo(**encode(unusable)))
    return decode(BoardStatus, reply)


def build_files(artifact: Artifact, runtime: RuntimeInfo) -> Mapping[str, Blob]:
    """The form of the build that the runtime takes."""
    files, roles = {**artifact.recipe, "rknn": artifact.rknn}, ROLES[runtime.artifact_kind]
    if not files.keys() >= set(roles):
        raise InputError(
            "An emulated board cannot run a .rknn file, only the recipe that it was built from. "
            "Name a real board."
        )
    tail = {TAIL_ROLE: artifact.tail} if artifact.tail else {}
    return {role: files[role] for role in roles} | tail


def key_of(artifacts: Sequence[Artifact], runtime: RuntimeInfo) -> str:
    files = [build_files(artifact, runtime) for artifact in artifacts]
    return build_key(blob.digest for each in files for blob in each.values())


class BoardClient:
    """A `Bench` once `acquire` has returned. A method's `work` cancels that call alone."""

    def __init__(self, board: Board, status: BoardStatus, bench_file: Path | None) -> None:
        self.info = BenchInfo(board.name, status.runtime, status.slots)
        self.lost: BenchError | None = None
        self._board, self._quota_bytes = board, status.quota_bytes
        self._resources = ExitStack()
        self._stub = self._resources.enter_context(open_stub(board, bench_file))
        self._calls = Cancellation()
        self._closed, self._closing = threading.Event(), threading.Lock()

    def acquire(self, seconds: float, on_wait: Callable[[str], None], work: Cancellation) -> None:
        """Waits in turn. The lease lapses `seconds` after this process or the agent freezes."""
        events = self._stub.Acquire(pb.LeaseRequest(holder=_holder(), seconds=seconds))
        with self._watching(events, work):
            for event in events:
                if not event.HasField("lease"):
                    on_wait(event.holder)
        self._lease = event.lease
        self._uploads = Uploads(self._stub, self._lease)
        self.info = replace(self.info, clocks_locked=event.clocks_locked)
        keeper = threading.Thread(target=self._keep_alive, args=(seconds,), daemon=True)
        keeper.start()
        self._resources.callback(self._release)

    def close(self) -> None:
        self._closed.set()
        self.cancel()
        with self._closing:  # a second thread must not close the channel under the release
            self._resources.close()

    def cancel(self) -> None:
        """For good: the pool does this only when the lease is lost or given back."""
        self._calls.cancel()

    def evaluate(
        self,
        artifact: Artifact,
        samples: Sequence[Sample],
        metric: MetricSpec | HostTally,
        mode: DeployMode,
        on_sample: Callable[[], None] | None = None,
        work: Cancellation | None = None,
        done: list[Array] | None = None,
    ) -> list[Array]:
        """Carries on after the tallies in `done`, and adds to it, so a failure loses none."""
        tallies = [] if done is None else done
        files = build_files(artifact, self.info.runtime)
        room = self._quota_bytes // self.info.slots // 4
        remaining, spec = samples[len(tallies) :], None
        if isinstance(metric, MetricSpec):
            spec = pb.MetricSpec(kind=metric.kind, options=codec.encode_options(metric.options))
        else:
            remaining = [replace(sample, truth=None) for sample in remaining]
        for portion in portions(remaining, room):
            request = pb.EvaluateRequest(
                lease=self._lease,
                build=_build(files),
                samples=map(_sample, portion),
                mode=encode(mode),
                metric=spec,
            )
            blobs = sample_blobs(portion)
            events = self._events(self._stub.Evaluate, request, [files], blobs, work)
            with closing(events):
                for result in (result for event in events for result in event.samples):
                    arrays = list(map(codec.decode_array, result.arrays))
                    if isinstance(metric, HostTally):
                        arrays = [np.asarray(metric.tally(samples[len(tallies)].name, arrays))]
                    tallies.append(arrays[0])
                    if on_sample:
                        on_sample()
        return tallies

    def time(
        self,
        artifacts: Sequence[Artifact],
        sample: Sample | None,
        mode: DeployMode,
        plan: TimingPlan,
        work: Cancellation | None = None,
    ) -> list[Timing]:
        builds = [build_files(artifact, self.info.runtime) for artifact in artifacts]
        if self.info.runtime.latency_source == "modelled":
            sample = None
        request = pb.TimeRequest(
            lease=self._lease,
            builds=map(_build, builds),
            sample=pb.Sample(inputs=sample.inputs.digest) if sample else None,
            mode=encode(mode),
            plan=encode(plan),
        )
        inputs = [sample.inputs] if sample else []
        *_, last = self._events(self._stub.Time, request, builds, inputs, work)
        return [replace(decode(Timing, each), board=self._board.name) for each in last.timings]

    def sustain(
        self, artifact: Artifact, mode: DeployMode, seconds: float, work: Cancellation | None = None
    ) -> Sustained:
        files = build_files(artifact, self.info.runtime)
        request = pb.SustainRequest(
            lease=self._lease, build=_build(files), mode=encode(mode), seconds=seconds
        )
        *_, last = self._events(self._stub.Sustain, request, [files], [], work)
        return decode(Sustained, last.sustained)

    def _events(
        self,
        method: Callable[[Any], Any],
        request: object,
        builds: Sequence[Mapping[str, Blob]],
        data: Sequence[Blob],
        cancellation: Cancellation | None,
    ) -> Generator[pb.Event, None, None]:
        work = cancellation or Cancellation()

        def finish(future: Any) -> Any:
            with self._watching(future, work):
                return future.result()

        files = [blob for build in builds for blob in build.values()]
        running = ""
        for _ in range(UPLOAD_ATTEMPTS):
            try:
                self._uploads.ensure([*files, *data], finish)
                with self._watching(events := method(request), work):
                    for event in events:
                        running = build_key(blob.digest for blob in files)
                        if event.HasField("failure"):
                            raise self._failure(event.failure)
                        yield event
                return
            except _Evicted:
                self._uploads.forget()
            except Unreachable as error:
                raise Unreachable(str(error), running) from None
        raise BenchError(
            f"board {self._board.name}: the build and its data do not fit in the agent's store "
            "together. Free some disk space, or start the agent with a larger --quota-mb"
        )

    def _failure(self, failure: pb.Failure) -> Exception:
        message = f"board {self._board.name}: {failure.message}"
        return BoardLost(message, failure.build) if failure.worker_lost else ModelFailure(message)

    @contextmanager
    def _watching(self, call: Any, work: Cancellation) -> Iterator[None]:
        """Ends the gRPC call when it is no longer wanted, and translates its errors."""
        try:
            with self._calls.interrupting(call.cancel), work.interrupting(call.cancel):
                yield
        except (grpc.RpcError, grpc.FutureCancelledError, Cancelled) as error:
            if self.lost and not work.cancelled:
                raise self.lost from None
            if self._calls.cancelled or work.cancelled or not isinstance(error, grpc.RpcError):
                raise BenchError("the work was cancelled") from None
            if error.code() is grpc.StatusCode.NOT_FOUND:
                raise _Evicted from None
            raise explain(error, self._board) from None
        finally:
            call.cancel()

    def _keep_alive(self, seconds: float) -> None:
        """Also how a frozen agent is noticed, since a long call may rightly be silent."""
        while not self._closed.wait(seconds / 6):
            try:
                self._stub.Renew(self._lease, timeout=seconds * 2 / 3)
            except grpc.RpcError as error:
                self.lost = explain(error, self._board)
                self.cancel()
                return
            except ValueError:  # the channel was closed just now
                return

    def _release(self) -> None:
        if not self.lost:
            with suppress(grpc.RpcError):  # then it expires
                self._stub.Release(self._lease, timeout=5)


class _Evicted(Exception):
    pass


def _build(files: Mapping[str, Blob]) -> pb.Build:
    return pb.Build(files={role: blob.digest for role, blob in files.items()})


def _sample(sample: Sample) -> pb.Sample:
    return pb.Sample(inputs=sample.inputs.digest, truth=sample.truth.digest if sample.truth else "")


def _holder() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        user = str(os.getuid())
    return f"{user}@{platform.node()} (pid {os.getpid()})"
