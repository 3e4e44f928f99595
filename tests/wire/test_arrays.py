import ast
import gc
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

from rkmix.inputs.samples import read_arrays_file
from rkmix_agent.arrays import pack_arrays, read_arrays


@pytest.mark.parametrize("read", [read_arrays, read_arrays_file])
def test_arrays_are_read_while_another_thread_reads_some(tmp_path, read):
    """A finalizer can let another thread in while a header is parsed. Here one always gets in."""
    array, path, others = np.arange(24).reshape(2, 3, 4), tmp_path / "arrays.npz", []
    path.write_bytes(pack_arrays({"x": array}))
    thresholds = gc.get_threshold()

    with ThreadPoolExecutor(1) as other:

        def let_in(phase, info):
            if sys._getframe(1).f_code is ast.parse.__code__ and len(others) < 20:
                others.append(other.submit(read_arrays, path))
                wait(others, timeout=0.01)

        gc.callbacks.append(let_in)
        gc.set_threshold(1, 10**6, 10**6)
        try:
            mine = read(path)
        finally:
            gc.set_threshold(*thresholds)
            gc.callbacks.remove(let_in)
        wait(others)

    assert others or sys.version_info >= (3, 12)  # which collects no garbage while it parses
    for found in (mine, *(future.result() for future in others)):
        assert np.array_equal(found["x"], array)
