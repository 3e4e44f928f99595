"""The drop that each variant will have on new data, from all of a run's evidence.

An observed drop is noisy, and the fastest variant that passes by it is usually a lucky one. How
far a variant's outputs are from FP32's is measured far more closely. So one rising curve of drop
against output loss is fitted through all the variants, and each may depart from it as far as its
own labels insist. The result is a posterior, which choosing among the variants does not flatter.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_low

import numpy as np
from scipy.special import logsumexp

from rkmix.search.drop import Drop
from rkmix_agent.arrays import Array

# The curve is slope x (error / _UNIT_ERROR) ^ power points, and levels off at FP32's score.
_UNIT_ERROR = 0.01
_LOG_SLOPES, _SLOPE_SPREAD = np.linspace(-7, 7, 85), 1.5  # its prior is centred on 1 point
_POWERS, _POWER, _POWER_SPREAD = np.linspace(0.2, 1.55, 10), 0.95, 0.2
# The variants are scored on the same samples, so this share of their noise is common to all.
_SHARED_NOISE, _LUCK = 0.4, np.linspace(-3, 3, 9)
# A variant lies on the curve, under it or over it: its mean and spread as shares of the curve's
# value. A few lie anywhere, where the outputs hide what matters to the metric.
_DEPARTURES = np.array([(1.0, 0.2), (0.6, 0.15), (1.7, 0.6)])
_DEPARTURE_ODDS = np.array([0.85, 0.07, 0.075, 0.005])
# Of the answers that change, about this share is lost on balance; the spread is of its logarithm.
_LOST_SHARE, _SHARE_SPREAD = 0.4, 0.2
_MARGIN = 0.3  # posterior standard deviations between the expected drop and its bound
_NOISE_POWER, _LEAST_NOISE = 0.4, 1e-3  # a drop's noise grows with this power of the error


@dataclass(frozen=True)
class Estimate:
    """In points. A budget is held against `bound`, which is nearer with more evidence."""

    points: float
    bound: float


def estimate_drops(
    drops: Sequence[Drop], losses: Sequence[float], reference: float
) -> list[Estimate]:
    """`losses` are the variants' output losses, and `reference` is FP32's score."""
    slope, power, luck = (
        axis.ravel() for axis in np.meshgrid(_LOG_SLOPES, _POWERS, _LUCK, indexing="ij")
    )
    log_weights = -((slope / _SLOPE_SPREAD) ** 2 + luck**2) / 2
    # Student's t, since a metric with many near ties loses points to the slightest error.
    log_weights -= 2 * np.log1p(((power - _POWER) / _POWER_SPREAD) ** 2 / 3)
    # A loss levels off at 1, and an error does not.
    errors = np.array([loss / max(1 - loss, _UNIT_ERROR) for loss in losses])
    moments = []
    for drop, error, noise in zip(drops, errors, _noises(drops, errors), strict=True):
        curve = -reference * np.expm1(-np.exp(slope) * (error / _UNIT_ERROR) ** power / reference)
        likelihood, mean, square = _given_curves(drop.points, noise, curve, luck, reference)
        log_weights += likelihood + _given_changes(drop, curve) / len(drops)
        moments.append((mean, square))
    weights = np.exp(log_weights - logsumexp(log_weights))
    estimates = []
    for drop, (mean, square) in zip(drops, moments, strict=True):
        points = float(weights @ mean)
        spread = max(float(weights @ square) - points**2, 0.0) ** 0.5
        points = min(points, max(reference, drop.points))  # few metrics can fall under zero
        estimates.append(Estimate(points, points + _MARGIN * spread))
    return estimates


def _noises(drops: Sequence[Drop], errors: Array) -> Array:
    """A variant that escaped a rare, large mistake by luck also looks too sure of its drop. So it
    is held to be as noisy as the variants with larger errors suggest."""
    own = np.array([max(drop.standard_error, _LEAST_NOISE) for drop in drops])
    scales = np.maximum(errors, np.finfo(float).tiny) ** _NOISE_POWER
    suggested = [scale * median_low((own / scales)[scales >= scale]) for scale in scales]
    noises: Array = np.maximum(own, suggested)
    return noises


def _given_changes(drop: Drop, curve: Array) -> Array:
    """Changed answers lose more often than they win, even where this set's happened to cancel.
    So a curve far under a share of them is unlikely. The drop's noise shows how many there are."""
    least = _LOST_SHARE * drop.changed_points
    if least <= 0:
        return np.zeros_like(curve)
    shortfall = np.log(np.maximum(least / np.maximum(curve, _LEAST_NOISE), 1))
    return np.asarray(-((shortfall / _SHARE_SPREAD) ** 2) / 2)


def _given_curves(
    observed: float, noise: float, curve: Array, luck: Array, reference: float
) -> tuple[Array, Array, Array]:
    """For each curve: the observation's log likelihood, and the true drop's first two moments."""
    own_noise, anywhere = noise**2 * (1 - _SHARED_NOISE), np.full_like(curve, reference / 3)
    centres, spreads = (np.vstack([np.outer(x, curve), anywhere]) for x in _DEPARTURES.T)
    residual = observed - centres - luck * noise * _SHARED_NOISE**0.5
    departure = spreads**2
    variance = departure + own_noise
    logs = np.log(_DEPARTURE_ODDS)[:, None] - (residual**2 / variance + np.log(variance)) / 2
    likelihood = logsumexp(logs, axis=0)
    shares, trust = np.exp(logs - likelihood), departure / variance
    means = centres + trust * residual
    squares = means**2 + trust * own_noise
    return likelihood, (shares * means).sum(axis=0), (shares * squares).sum(axis=0)
