"""The toolkit's integer grid. `xp` is numpy or torch, so that training rounds by the same code."""

from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

Values = TypeVar("Values", bound=Any)


@dataclass(frozen=True)
class Grid:
    """Signed integers. The scale and zero point are numbers, or arrays with one for each slice."""

    scale: Any
    zero_point: Any
    bits: int = 8

    @classmethod
    def between(cls, lows: Any, highs: Any, bits: int = 8, xp: Any = np) -> "Grid":
        """Asymmetric, and widened to hold zero."""
        lows, highs = lows.clip(max=0), highs.clip(min=0)
        scale = (highs - lows) / (2**bits - 1)
        scale = xp.where(scale > 0, scale, xp.ones_like(scale))
        return cls(scale, (-lows / scale).round() - 2 ** (bits - 1), bits)

    @classmethod
    def spanning(cls, low: float, high: float, bits: int = 8) -> "Grid":
        """One for a whole tensor, in plain numbers."""
        grid = cls.between(np.float64(low), np.float64(high), bits)
        return cls(float(grid.scale), int(grid.zero_point), bits)

    @classmethod
    def of_weights(
        cls, weights: Any, axes: tuple[int, ...], xp: Any = np, dead_scale: float = 1e-7
    ) -> "Grid":
        """The values along `axes` share a scale. The toolkit gives a channel of zeros a tiny one,
        which leaves its bias all but exact."""
        lows, highs = (end(weights, axes, keepdims=True) for end in (xp.amin, xp.amax))
        is_dead = (lows == 0) & (highs == 0)
        return cls.between(lows, xp.where(is_dead, highs + 255 * dead_scale, highs), xp=xp)

    @property
    def limits(self) -> tuple[Any, Any]:
        """In steps from zero."""
        lowest = -(2 ** (self.bits - 1)) - self.zero_point
        return lowest, lowest + 2**self.bits - 1

    def steps(self, values: Any, xp: Any = np) -> Any:
        steps = xp.asarray(values / self.scale)  # the only copy: a table can be hundreds of MB
        return xp.clip(xp.round(steps, out=steps), *self.limits, out=steps)

    def round(self, values: Values, xp: Any = np) -> Values:
        rounded: Values = self.steps(values, xp)
        rounded *= self.scale
        return rounded


def round_bias(bias: Values, inputs: Grid, weights: Grid) -> Values:
    """A bias joins the sum of products, so it takes their scale. The simulator never clips it."""
    scale = (inputs.scale * weights.scale.flatten()).clip(min=1e-20)  # for a dead channel
    rounded: Values = (bias / scale).round() * scale if len(scale) in (1, len(bias)) else bias
    return rounded
