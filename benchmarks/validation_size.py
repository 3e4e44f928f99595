"""A search's time and memory as its validation set grows: python -m benchmarks.validation_size"""

import argparse
import importlib
import tempfile
from pathlib import Path

from benchmarks.processes import run_rkmix
from benchmarks.tables import print_table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", type=int, nargs="*", default=[500, 5000])
    tiny, rows = importlib.import_module("tests.support.tiny"), []  # which has no types
    for count in parser.parse_args().counts:
        with tempfile.TemporaryDirectory() as folder:
            model = tiny.classifier_model(shape=(1, 3, 224, 224))
            config = tiny.project(Path(folder), model, count)
            done = run_rkmix("search", config, "--out", Path(folder, "run"))
        figures = done.result["trials"], done.cpu_seconds, done.largest_process_mib
        rows.append([f"{count:,}", *(f"{x:.0f}" for x in figures)])
    print_table(["Pictures", "Variants", "CPU seconds", "Largest process, MiB"], rows)


if __name__ == "__main__":
    main()
