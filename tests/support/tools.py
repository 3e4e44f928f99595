import os
import shutil

import pytest


def require(*programs):
    """Skips where a system tool is missing, except in CI, which must run everything."""
    search_path = os.environ["PATH"] + ":/usr/sbin"
    missing = [name for name in programs if shutil.which(name, path=search_path) is None]
    if missing:
        stop_without(*missing)


def stop_without(*missing):
    stop = pytest.fail if os.environ.get("CI") else pytest.skip
    stop(f"needs {', '.join(missing)}; .ci/run shows how to install them")
