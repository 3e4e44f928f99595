"""Chooses PyTorch's number of threads by what they achieve.

Its threads spin while they wait for each other. So where other programs hold some of the cores,
a step can take twenty times as long on all of them as on one.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import cycle

import torch

_PATIENCE = 20  # trying another number costs at most about one part in this of the time
_WARM_UP_STEPS = 12


class ThreadChooser:
    """Now and then runs one step on another number of threads, and keeps it if it was faster."""

    def __init__(self, most: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._counts = cycle(most >> halvings for halvings in reversed(range(most.bit_length())))
        self._clock, self._count = clock, next(self._counts)
        self.forget_times()

    def forget_times(self) -> None:
        """For when the steps are about to be of another size."""
        self._usual: float | None = None
        self._until_next_try = 0.0

    @contextmanager
    def step(self) -> Iterator[None]:
        count, usual = self._count, self._usual
        if usual is not None and self._until_next_try <= 0:
            count = next(self._counts)
        torch.set_num_threads(count)
        start = self._clock()
        yield
        seconds = self._clock() - start
        if count == self._count or usual is None:
            self._usual = (seconds + (usual or seconds)) / 2
            self._until_next_try -= seconds
        elif seconds < usual:
            self._count, self._usual = count, seconds
        else:
            self._until_next_try = _PATIENCE * max(seconds - usual, usual / 2)
            torch.set_num_threads(self._count)


@contextmanager
def one_thread() -> Iterator[int]:
    """Within a search the toolkit has the other cores, and results have to be repeatable.
    Yields PyTorch's own number of threads, and gives it back afterwards."""
    own = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield own
    finally:
        torch.set_num_threads(own)


@contextmanager
def choosing_threads() -> Iterator[ThreadChooser]:
    """Starts from what suits a few small layers."""
    with one_thread() as most:
        chooser = ThreadChooser(most)
        x, weights = torch.ones(4, 32, 56, 56), torch.ones(32, 32, 1, 1)
        for _ in range(_WARM_UP_STEPS):
            with chooser.step():
                for _ in range(10):
                    torch.conv2d(x, weights).relu()
        chooser.forget_times()
        yield chooser
