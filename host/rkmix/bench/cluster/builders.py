"""A Dask cluster in the two roles that a search knows: builders, and a bench."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

from rkmix.bench.client import build_files, key_of
from rkmix.bench.cluster.dispatch import Dispatcher
from rkmix.bench.cluster.plugin import RkmixPlugin
from rkmix.bench.interface import Bench
from rkmix.bench.uploads import sample_blobs
from rkmix.core.files import Artifact, Blob
from rkmix.errors import BenchError, BuildError, ToolkitError
from rkmix.inputs.workload import HostTally, Sample
from rkmix.toolkit.builders import JobOutput
from rkmix.toolkit.steps import LOG_FILE, Job
from rkmix_agent.arrays import Array
from rkmix_agent.cancellation import Cancellation
from rkmix_agent.deploy_mode import DeployMode
from rkmix_agent.metrics.interface import MetricSpec

OUTPUTS_PER_TASK = 32  # a host metric needs whole outputs, which can be megabytes each


class Cluster:
    """Implements `Builders`. A future raises `ToolkitError` if the cluster itself fails."""

    def __init__(self, dispatcher: Dispatcher, build_timeout: float) -> None:
        self.threads, self.build_timeout = dispatcher.threads, build_timeout
        self._dispatcher = dispatcher
        self._work = Cancellation()
        self._executor = ThreadPoolExecutor(2 * self.threads, thread_name_prefix="cluster")

    def submit(self, job: Job, folder: Path) -> Future[JobOutput]:
        return self._executor.submit(self._build, job, folder)

    def simulating(self, bench: Bench) -> Bench:
        """An emulated bench with its simulator runs moved to the cluster; a real one as it is."""
        emulated = bench.info.runtime.accuracy_source == "simulator"
        return _ClusterBench(bench, self._dispatcher) if emulated else bench

    def close(self) -> None:
        self._work.cancel()
        self._executor.shutdown(cancel_futures=True)
        self._dispatcher.close()

    def _build(self, job: Job, folder: Path) -> JobOutput:
        arguments = job, self.build_timeout
        reply = self._dispatcher.call(RkmixPlugin.build, arguments, job.files.values(), self._work)
        error, log, products = reply.result
        folder.mkdir(parents=True, exist_ok=True)

        def keep(name: str, content: bytes) -> Blob:
            (folder / name).write_bytes(content)
            return Blob.of(folder / name)

        kept_log = keep(LOG_FILE, log)
        if error:
            raise BuildError(error, kept_log.path)
        return JobOutput(kept_log, {name: keep(name, products[name]) for name in job.products})


class _ClusterBench:
    def __init__(self, local: Bench, dispatcher: Dispatcher) -> None:
        self.info = replace(local.info, slots=dispatcher.threads)
        self.time, self.sustain = local.time, local.sustain  # modelled, and so instant
        self._local, self._dispatcher = local, dispatcher
        self._work = Cancellation()
        self._loaded_on: dict[str, str] = {}

    def evaluate(
        self,
        artifact: Artifact,
        samples: Sequence[Sample],
        metric: MetricSpec | HostTally,
        mode: DeployMode,
        on_sample: Callable[[], None] | None = None,
    ) -> list[Array]:
        spec = metric if isinstance(metric, MetricSpec) else None
        step = max(1, len(samples)) if spec else OUTPUTS_PER_TASK
        work, tallies = self._work, []
        for start in range(0, len(samples), step):
            part = list(samples[start : start + step])
            results = self._simulate(artifact, part, spec, mode, work)
            for sample, arrays in zip(part, results, strict=True):
                if isinstance(metric, HostTally):
                    arrays = [np.asarray(metric.tally(sample.name, arrays))]
                tallies.append(arrays[0])
                if on_sample:
                    on_sample()
        return tallies

    def cancel(self) -> None:
        work, self._work = self._work, Cancellation()
        work.cancel()
        self._local.cancel()

    def _simulate(
        self,
        artifact: Artifact,
        samples: Sequence[Sample],
        spec: MetricSpec | None,
        mode: DeployMode,
        work: Cancellation,
    ) -> list[Sequence[Array]]:
        key = key_of([artifact], self.info.runtime)
        blobs = [*build_files(artifact, self.info.runtime).values(), *sample_blobs(samples)]
        arguments = (artifact, samples, spec, mode)
        try:
            reply = self._dispatcher.call(
                RkmixPlugin.simulate, arguments, blobs, work, self._loaded_on.get(key, "")
            )
        except ToolkitError as error:
            raise BenchError(str(error)) from None
        self._loaded_on[key] = reply.worker
        return list(reply.result)
