"""The default strategy: solve for the front, then build, measure, refit and repeat.

The partitioner orders variants by fake-quant loss, but only measurements can say how much loss
costs how many points. So each round narrows the gap between the fastest variant that was accurate
enough and the slowest that was not. Where the user asks for more trials than that needs, they
are spread along the whole front.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice

import numpy as np

from rkmix.core.settings import SearchSettings
from rkmix.core.variant import Variant
from rkmix.search.budget import DEFAULT_DROP, Budget
from rkmix.search.partition import Lifted, Partitioner
from rkmix.search.problem import Problem
from rkmix.search.strategies.interface import ROUND_SIZE, Ledger, Result, Rounds

DEFAULT_TRIALS = 8
# Points of drop for each unit of fake-quant loss, until a measurement says otherwise.
_PRIOR_POINTS_PER_LOSS = 60.0
_HOPELESS = 20  # a variant that would lose this many times the limit is not worth a trial
# A gap of less than this share of the latency is within the error of any model or board.
_CLOSE_ENOUGH = 0.04
_AIMS = (0.95, 0.75, 0.85, 0.65)  # of the limit on the drop; the last two stand in for repeats


def search_by_cuts(problem: Problem, settings: SearchSettings, budget: Budget) -> Rounds:
    return _CutSearch(problem, settings, budget).rounds()


class _CutSearch:
    def __init__(self, problem: Problem, settings: SearchSettings, budget: Budget) -> None:
        self._problem, self._settings, self._budget = problem, settings, budget
        self._ledger = Ledger(problem, settings.trials or DEFAULT_TRIALS)
        limit = budget.drop_limit
        self._drop_limit = DEFAULT_DROP if limit is None else max(limit, 0.1)
        self._model = Partitioner(problem)

    def rounds(self) -> Rounds:
        ledger = self._ledger
        fastest = self._model.hull[0]
        if self._budget.max_latency is None:
            fastest = self._fastest_with_loss(_HOPELESS * self._drop_limit / _PRIOR_POINTS_PER_LOSS)
        loss = min(self._drop_limit / _PRIOR_POINTS_PER_LOSS, self._model.loss(fastest) / 2)
        options = [fastest, self._fastest_with_loss(loss)]
        if self._budget.max_latency is not None:
            options[1:] = self._within_latency()
        while (yield from ledger.measure([self._variant(lifted) for lifted in options])):
            if ledger.costs != self._problem.costs:
                self._problem = replace(self._problem, costs=ledger.costs)
                self._model = Partitioner(self._problem)
            options = self._near_drop_limit() if self._budget.wants_speed else []
            options += self._within_latency() if self._budget.max_latency is not None else []
            options = [x for x in options if self._variant(x) not in ledger.proposed][:ROUND_SIZE]

        best = self._fastest_accurate()
        if best and best.variant.lifted and len(self._settings.precisions) > 1:
            yield from ledger.measure([self._problem.variant(best.variant.lifted, int16=True)])
        if self._settings.trials:
            yield from self._fill_front(self._settings.trials)

    def _variant(self, lifted: Lifted) -> Variant:
        return self._problem.variant(lifted, int16="float16" not in self._settings.precisions)

    def _time(self, result: Result) -> float:
        return self._model.time(result.variant.lifted)

    def _fastest_accurate(self) -> Result | None:
        passed = (result for result in self._ledger.results.values() if result.accurate_enough)
        return min(passed, key=lambda result: result.cost_ms, default=None)

    def _fastest_with_loss(self, loss: float) -> Lifted:
        """The hull's corners can be far apart, so the integer program looks between them."""
        model = self._model
        options = [x for x in (model.fastest_within(loss), *self._model.hull) if x is not None]
        return min(
            (x for x in options if model.loss(x) <= loss),
            key=model.time,
            default=self._model.hull[-1],
        )

    def _near_drop_limit(self) -> list[Lifted]:
        model, results = self._model, list(self._ledger.results.values())
        best = self._fastest_accurate()
        if not results:  # nothing was built, so try what differs most
            return [self._model.hull[len(self._model.hull) // 2], self._model.hull[-1]]
        if best is None:
            closest = min(results, key=lambda result: model.loss(result.variant.lifted))
            share = min(0.5, 0.8 * self._drop_limit / max(closest.drop, 1e-9))
            loss = model.loss(closest.variant.lifted) * share
            return [self._fastest_with_loss(loss), self._fastest_with_loss(loss / 2)]
        slow = self._time(best)
        faster, limit = [r for r in results if self._time(r) < slow], self._drop_limit
        # One that fails only by its observed drop was unlucky, and says nothing of its neighbours.
        failed = max([r for r in faster if r.drop > limit] or faster, key=self._time, default=None)
        if failed is None or slow - self._time(failed) <= _CLOSE_ENOUGH * slow:
            return []
        fast = self._time(failed)
        losses = [model.loss(result.variant.lifted) for result in (best, failed)]
        found: Iterable[Lifted | None]
        if 0 < best.drop <= limit < failed.drop and 0 < losses[0] < losses[1]:
            drops, logs = np.log([best.drop, failed.drop]), np.log(losses)
            aims = np.exp(np.interp(np.log(np.multiply(_AIMS, limit)), drops, logs))
            found = map(self._fastest_with_loss, aims)
        else:  # something other than the drop decides, so only time can be divided
            found = (model.least_loss_within(fast + s * (slow - fast)) for s in (1 / 3, 2 / 3))
        worthwhile = slow * (1 - _CLOSE_ENOUGH / 2)
        fresh = dict.fromkeys(x for x in found if x is not None)
        return [x for x in fresh if fast < model.time(x) < worthwhile]

    def _within_latency(self) -> list[Lifted]:
        """Corrected by how the measured latency nearest to the limit differed from the model's."""
        limit = self._budget.max_latency or math.inf
        results = self._ledger.results.values()
        nearest = min(results, key=lambda result: abs(result.latency_ms - limit), default=None)
        limit -= nearest.latency_ms - self._time(nearest) if nearest else 0
        found = (self._model.least_loss_within(limit * share) for share in (0.995, 0.97))
        return [lifted for lifted in found if lifted is not None]

    def _fill_front(self, trials: int) -> Rounds:
        """Halves the times between the fastest and the most accurate variant, again and again."""
        model, ledger = self._model, self._ledger
        low, high = model.time(model.hull[0]), model.time(model.hull[-1])
        levels = (2**level for level in range(1, trials.bit_length() + 2))
        shares = (part / parts for parts in levels for part in range(1, parts, 2))
        found = (model.least_loss_within(low + share * (high - low)) for share in shares)
        variants = (self._variant(lifted) for lifted in found if lifted is not None)
        fresh = (variant for variant in variants if variant not in ledger.proposed)
        while ledger.left and (options := list(islice(fresh, ROUND_SIZE))):
            yield from ledger.measure(options)
