"""What runs on a Dask worker: its own store of files, warm builders and an emulated board."""

import pickle
import tempfile
import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import version
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np
from distributed import WorkerPlugin, get_worker

from rkmix.bench.connect import open_bench
from rkmix.bench.interface import Bench
from rkmix.core.files import Artifact, Blob
from rkmix.errors import BuildError, ToolkitError
from rkmix.inputs.workload import HostTally, Sample
from rkmix.toolkit.builders import new_builder, run_job
from rkmix.toolkit.steps import Job
from rkmix_agent.arrays import Array
from rkmix_agent.blobs import BlobMissing, BlobStore
from rkmix_agent.deploy_mode import DeployMode
from rkmix_agent.metrics.interface import MetricSpec
from rkmix_agent.worker import Worker

PLUGIN = "rkmix"
QUOTA_BYTES = 16 << 30


@cache
def software() -> str:
    return f"rkmix {version('rkmix')} with toolkit {version('rknn-toolkit2')}"


class RkmixPlugin(WorkerPlugin):  # type: ignore[misc]
    """Lasts as long as its Dask worker, so a later run finds its files and processes there."""

    name = PLUGIN
    idempotent = True

    def setup(self, worker: Any) -> None:
        self._resources = ExitStack()
        folder = tempfile.TemporaryDirectory(prefix="rkmix-", dir=worker.local_directory)
        self._folder = Path(self._resources.enter_context(folder))
        self.store = BlobStore(self._folder / "blobs", QUOTA_BYTES)
        self._threads = worker.state.nthreads
        self._builders: SimpleQueue[Worker] = SimpleQueue()
        self._bench: Bench | None = None
        self._lock = threading.Lock()

    def teardown(self, worker: Any) -> None:
        self._resources.close()

    def build(self, job: Job, timeout: float) -> tuple[str, bytes, dict[str, bytes]]:
        """The job's error, its log and its products."""
        with self._lock:
            if self._builders.empty():
                self._builders.put(
                    self._resources.enter_context(closing(new_builder(self._folder)))
                )
            builder = self._builders.get()
        try:
            with tempfile.TemporaryDirectory(dir=self._folder) as folder:
                files = {name: self._here(blob).path for name, blob in job.files.items()}
                try:
                    outcome = run_job(builder, job, files, Path(folder), timeout)
                except BuildError as error:
                    return error.reason, error.log.read_bytes(), {}
                products = {name: blob.path.read_bytes() for name, blob in outcome.products.items()}
                return "", outcome.log.path.read_bytes(), products
        finally:
            self._builders.put(builder)

    def simulate(
        self,
        artifact: Artifact,
        samples: Sequence[Sample],
        metric: MetricSpec | None,
        mode: DeployMode,
    ) -> list[Sequence[Array]]:
        """Each sample's tally, or without a metric its outputs."""
        with self._lock:
            if self._bench is None:
                board = open_bench(scratch=self._folder, slots=self._threads)
                self._bench = self._resources.enter_context(board)
        recipe = {role: self._here(blob) for role, blob in artifact.recipe.items()}
        artifact = replace(
            artifact, recipe=recipe, tail=artifact.tail and self._here(artifact.tail)
        )
        samples = [
            Sample(each.name, self._here(each.inputs), each.truth and self._here(each.truth))
            for each in samples
        ]
        if metric:
            return [[tally] for tally in self._bench.evaluate(artifact, samples, metric, mode)]
        results = []

        def keep(name: str, outputs: Sequence[Array]) -> Array:
            results.append(outputs)
            return np.empty(0)

        self._bench.evaluate(artifact, samples, HostTally(keep), mode)
        return results

    def _here(self, blob: Blob) -> Blob:
        return Blob(self.store.path(blob.digest), blob.digest)


@dataclass(frozen=True)
class Reply:
    worker: str
    has_files: bool
    result: Any = None


def perform(call: bytes) -> Reply:
    """The Dask task. A worker that lacks a file says so, and the host sends it.

    The call comes pickled, or Dask would search every sample in it for keys to substitute.
    """
    expected, digests, method, arguments = pickle.loads(call)
    worker = get_worker()
    if software() != expected:
        raise ToolkitError(
            f"Dask worker {worker.address} has {software()}, and this host has {expected}. "
            "Install the same versions on both"
        )
    plugin = worker.plugins[PLUGIN]
    try:
        with plugin.store.holding(digests):
            return Reply(worker.address, True, method(plugin, *arguments))
    except BlobMissing:
        return Reply(worker.address, False)


def find_missing(digests: Iterable[str], dask_worker: Any) -> list[str]:
    return list(dask_worker.plugins[PLUGIN].store.missing(digests))


def receive(files: Mapping[str, bytes], dask_worker: Any) -> None:
    for digest, content in files.items():
        dask_worker.plugins[PLUGIN].store.add(digest, len(content), [content])
