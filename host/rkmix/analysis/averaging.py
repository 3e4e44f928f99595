"""Unsigned 8-bit matrix products that average in a 16-bit tree instead of summing in 32 bits."""

from itertools import product

import numpy as np

from rkmix_agent.arrays import Array

_PRODUCTS_AT_ONCE = 1 << 18  # so that a tree stays in the CPU's cache


def tree_sizes(depth: int) -> list[int]:
    """The powers of two that add up to `depth`, largest first."""
    return [1 << bit for bit in reversed(range(depth.bit_length())) if depth >> bit & 1]


def exact_product(left: Array, right: Array) -> Array:
    """In floats, which hold these sums exactly and are far faster than numpy's integers."""
    result: Array = left.astype(np.float64) @ right.astype(np.float64)
    return result


def averaged_product(left: Array, right: Array) -> Array:
    """Bit for bit. Both are uint8, shaped (..., M, K) and (..., K, N).

    Neighbours along K are averaged, rounding down, until one value is left; it stands for all.
    """
    if left.shape[-2] > right.shape[-1]:  # numpy is fastest along a long last axis
        return averaged_product(right.swapaxes(-1, -2), left.swapaxes(-1, -2)).swapaxes(-1, -2)
    stack = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    rows, columns = (_depth_first(x, stack) for x in (left.swapaxes(-1, -2), right))
    result = np.empty((*rows.shape[1:], columns.shape[2]), np.int64)
    room, cuts = max(_PRODUCTS_AT_ONCE // len(rows), 1), []
    for length in reversed(result.shape):
        step = min(room, length)
        cuts.append([slice(start, start + step) for start in range(0, length, step)])
        room //= step
    for s, m, n in product(*reversed(cuts)):
        result[s, m, n] = _averaged_sum(rows[:, s, m, None] * columns[:, s, None, n])
    return result.reshape(*stack, *result.shape[1:])


def _depth_first(matrices: Array, stack: tuple[int, ...]) -> Array:
    whole = np.broadcast_to(matrices, (*stack, *matrices.shape[-2:]))
    return np.ascontiguousarray(whole.reshape(-1, *whole.shape[-2:]).swapaxes(0, 1), np.uint16)


def _averaged_sum(products: Array) -> Array:
    total = np.zeros(products.shape[1:], np.int64)
    for size in tree_sizes(len(products)):
        level, products = products[:size], products[size:]
        while len(level) > 1:
            even, odd = level[0::2], level[1::2]
            level = even ^ odd  # (a & b) + ((a ^ b) >> 1) halves a sum that would overflow
            level >>= 1
            level += even & odd
        total += level[0].astype(np.int64) * size
    return total
