"""Arrays as they are stored and sent: npz files with no pickles."""

from __future__ import annotations

import io
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]

# NumPy parses a header with `ast`, which is not safe in threads before Python 3.11.8.
READING = threading.RLock()


def pack_arrays(arrays: Mapping[str, Array]) -> bytes:
    """Equal arrays give equal bytes, so the result can be content-addressed."""
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()


def read_arrays(source: Path | bytes) -> dict[str, Array]:
    """In the order in which they were packed. The one array of an .npy file has the empty name."""
    with READING, io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as stream:
        stored = np.load(stream)
        return {"": stored} if isinstance(stored, np.ndarray) else dict(stored)
