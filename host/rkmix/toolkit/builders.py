"""Runs toolkit jobs in warm worker processes."""

import errno
import os
import queue
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from rkmix.core.files import Blob
from rkmix.core.parallel import CORES
from rkmix.core.settings import SearchSettings
from rkmix.errors import BuildError
from rkmix.inputs.installation import check_installation
from rkmix.toolkit.steps import LOG_FILE, FromOnnx, Job
from rkmix.toolkit.vendor import WORKER_ENVIRONMENT, new_toolkit
from rkmix_agent.worker import KILLED, Worker, WorkerError

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_CRASHED_RULE = re.compile(r"You can add disable_rules=\['(\w+)'\]")
_MACHINE_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EROFS, errno.ENFILE)
_LEAST_FREE_BYTES = 1 << 20


@dataclass(frozen=True)
class JobOutput:
    log: Blob
    products: Mapping[str, Blob]


class Builders(Protocol):
    def submit(self, job: Job, folder: Path) -> Future[JobOutput]:
        """The job's products and its log arrive in `folder`. It may raise `BuildError`."""

    def close(self) -> None:
        """Abandons the jobs under way."""


class _Workbench:
    """The worker process's side."""

    def __init__(self) -> None:
        new_toolkit().release()  # pays for the import before the first job arrives

    def run(self, job: Job, files: Mapping[str, Path], folder: Path) -> OSError | None:
        """Returns the machine's fault, if there was one."""
        home = Path.cwd()
        with tempfile.TemporaryDirectory(dir=home) as workspace:
            os.chdir(workspace)
            try:
                for name, path in files.items():
                    Path(name).symlink_to(path)
                job.run()
                for name in job.products:
                    shutil.move(name, folder / name)
            except Exception as error:
                if fault := _fault_behind(error) or _full_disk(home):
                    return fault
                raise
            finally:
                os.chdir(home)
            return _full_disk(home)


def _fault_behind(error: BaseException | None) -> OSError | None:
    """The toolkit raises errors of its own while it handles others."""
    while error and not (isinstance(error, OSError) and error.errno in _MACHINE_FAULTS):
        error = error.__context__
    return error if isinstance(error, OSError) else None


def _full_disk(folder: Path) -> OSError | None:
    """On one, the toolkit's native code crashes, or cuts its files short and says nothing."""
    if shutil.disk_usage(folder).free >= _LEAST_FREE_BYTES:
        return None
    return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder))


def new_builder(scratch: Path | None = None) -> Worker:
    return Worker(_Workbench, scratch, WORKER_ENVIRONMENT)


def run_job(
    worker: Worker,
    job: Job,
    files: Mapping[str, Path],
    folder: Path,
    timeout: float,
    is_retry: bool = False,
) -> JobOutput:
    """`files` says where on this machine each of the job's files lies. If one of the toolkit's
    optimisation rules crashes, the job runs again without it.

    A fault of the machine says nothing of the job: a full disk raises `OSError`, and a job that
    ran out of memory gets a second try.
    """
    folder.mkdir(parents=True, exist_ok=True)
    absolute = {name: path.absolute() for name, path in files.items()}
    try:
        if fault := worker.call("run", job, absolute, folder.absolute(), timeout=timeout):
            raise fault
    except WorkerError as failure:
        if fault := _full_disk(folder):
            raise fault from None
        if failure.kind in (KILLED, MemoryError.__name__) and not is_retry:
            return run_job(worker, job, files, folder, timeout, is_retry=True)
        crashed = _CRASHED_RULE.search(worker.log)
        if crashed and isinstance(job, FromOnnx) and crashed[1] not in job.disabled_rules:
            job = replace(job, disabled_rules=(*job.disabled_rules, crashed[1]))
            return run_job(worker, job, files, folder, timeout)
        lines = _COLOUR.sub("", str(failure)).strip().splitlines()
        reason = (lines[-1] if lines else failure.kind).rstrip(".!")
        raise BuildError(reason, folder / LOG_FILE) from None
    finally:
        (folder / LOG_FILE).write_text(_COLOUR.sub("", worker.log), encoding="utf-8")
    products = {name: Blob.of(folder / name) for name in job.products}
    return JobOutput(Blob.of(folder / LOG_FILE), products)


class LocalBuilders:
    def __init__(self, count: int = 1, timeout: float = 1800, scratch: Path | None = None) -> None:
        self.timeout = timeout
        self._workers = [new_builder(scratch) for _ in range(count)]
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._executor = ThreadPoolExecutor(count, thread_name_prefix="builder")

    def submit(self, job: Job, folder: Path) -> Future[JobOutput]:
        return self._executor.submit(self._run, job, folder)

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.close()
        self._executor.shutdown()

    def _run(self, job: Job, folder: Path) -> JobOutput:
        worker = self._idle.get()
        try:
            files = {name: blob.path for name, blob in job.files.items()}
            return run_job(worker, job, files, folder, self.timeout)
        finally:
            self._idle.put(worker)


@contextmanager
def scratch_for(out: Path) -> Iterator[Path]:
    """A folder to build in. The log of a failed build outlives it, in `out`."""
    with tempfile.TemporaryDirectory(prefix="rkmix-") as scratch:
        try:
            yield Path(scratch)
        except BuildError as failure:
            raise failure.saved_to(out / "toolkit-failure.log") from None


@contextmanager
def local_builders(settings: SearchSettings, scratch: Path) -> Iterator[Builders]:
    """Most cores go to the simulator and the fake-quant model, which outlast the builds."""
    check_installation()
    count = min(max(CORES // 4, 1), 4)
    with closing(LocalBuilders(count, settings.build_timeout, scratch)) as builders:
        yield builders
