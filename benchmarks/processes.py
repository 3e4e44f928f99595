"""Times rkmix as a user runs it: a whole command, with its start-up and its workers."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Finished:
    result: Any  # what `--json` printed
    seconds: float
    cpu_seconds: float
    largest_process_mib: float


def run_rkmix(*arguments: object) -> Finished:
    command = [sys.executable, "-m", "rkmix", *map(str, arguments), "--json"]
    with tempfile.TemporaryFile() as printed:
        start = time.monotonic()
        process = subprocess.Popen(command, stdout=printed)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.monotonic() - start, os.waitstatus_to_exitcode(status)
        if process.returncode:
            sys.exit(f"rkmix {arguments[0]} ended with {process.returncode}")
        printed.seek(0)
        cpu_seconds = usage.ru_utime + usage.ru_stime
        return Finished(json.load(printed), seconds, cpu_seconds, usage.ru_maxrss / 1024)
