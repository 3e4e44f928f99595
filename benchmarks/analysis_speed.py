"""Times `rkmix analyze` beside the toolkit's `accuracy_analysis`, for each sample.

    python -m benchmarks.analysis_speed CONFIG [--samples FEW MANY]

The toolkit's time is its faster of two calls in a warm process, without its build. rkmix is timed
as a whole command, twice; the difference gives what each further sample costs.
"""

import argparse
import tempfile
import time
from contextlib import closing
from pathlib import Path

from benchmarks.processes import run_rkmix
from rkmix.inputs.config import load_config
from rkmix.inputs.load import load_workload
from rkmix.toolkit.steps import BuildPlain
from rkmix.toolkit.vendor import check
from rkmix_agent.worker import Worker


class _Toolkit:
    """Lives in a worker process, which keeps the toolkit's chatter and files."""

    def analyse(self, config: Path) -> tuple[float, float, int]:
        """Seconds, CPU seconds and bytes written, for one sample."""
        workload = load_workload(load_config(config), Path.cwd() / "scratch")
        job = BuildPlain(workload.model, workload.inputs, workload.calibration[:2])
        for name, blob in job.files.items():
            Path(name).symlink_to(blob.path)
        rknn, dataset = job.load(), job.write_dataset()
        check(rknn.build(do_quantization=True, dataset=dataset), "build")
        calls = []
        for line in Path(dataset).read_text().splitlines():
            start, cpu = time.monotonic(), time.process_time()
            check(rknn.accuracy_analysis(line.split(), "snapshot"), "accuracy analysis")
            calls.append((time.monotonic() - start, time.process_time() - cpu))
        size = sum(path.stat().st_size for path in Path("snapshot").rglob("*"))
        return min(seconds for seconds, _ in calls), min(cpu for _, cpu in calls), size


def run_analyze(config: Path, samples: int) -> tuple[int, float, float]:
    """Samples, seconds and CPU seconds, with every worker's."""
    with tempfile.TemporaryDirectory() as out:
        done = run_rkmix("analyze", config, "--out", out, "--samples", samples)
        size = sum(path.stat().st_size for path in Path(out).iterdir())
    count = len(done.result["analysis"]["samples"])
    print(
        f"rkmix analyze, {count} samples: {done.seconds:.1f} s, {done.cpu_seconds:.1f} CPU s, "
        f"largest process {done.largest_process_mib:.0f} MiB, {size / 1e6:.1f} MB written",
        flush=True,
    )
    return count, done.seconds, done.cpu_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("--samples", type=int, nargs=2, default=(20, 220), metavar=("FEW", "MANY"))
    arguments = parser.parse_args()
    with closing(Worker(_Toolkit, None)) as worker:
        *theirs, size = worker.call("analyse", arguments.config.absolute(), timeout=3600)
    print(
        f"accuracy_analysis, one sample: {theirs[0]:.1f} s, {theirs[1]:.1f} CPU s, "
        f"{size / 1e6:.0f} MB written",
        flush=True,
    )
    (few, *short), (many, *long) = (run_analyze(arguments.config, n) for n in arguments.samples)
    for unit, vendor, first, second in zip(("s", "CPU s"), theirs, short, long, strict=True):
        further, whole = (second - first) / (many - few), second / many
        print(
            f"each further sample: {further:.3f} {unit} ({vendor / further:.0f} times faster); "
            f"with all set-up: {whole:.3f} {unit} ({vendor / whole:.0f} times)"
        )


if __name__ == "__main__":
    # A worker finds `_Toolkit` by its module's name, which must not be `__main__`.
    from benchmarks import analysis_speed

    analysis_speed.main()
