"""Where to end the NPU's part of a model, and which variants of that part to try."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import coo_array

from rkmix.core.variant import Variant
from rkmix.graph.units import Edge, UnitGraph
from rkmix.search.budget import Budget
from rkmix.search.partition import Lifted, Partitioner
from rkmix.search.problem import Problem, UnitCosts
from rkmix.search.strategies.interface import Result, Rounds

MAX_TRIALS, _USUAL_TRIALS = 5, 3  # the first only while none has passed
# A split makes more work for the application, so it has to save this share and this much time.
_MIN_GAIN, _MIN_GAIN_MS = 0.05, 0.1
_NEXT_GAIN = 0.02  # for a further trial, over a split variant that has passed
_WORTH_A_TRY = 2  # the fastest split comes first if it has up to this many times the allowed loss
_FURTHEST = 20  # how many times a result's loss may be taken to be allowed
_AIM = 0.95  # of the limit on the drop


@dataclass(frozen=True)
class SplitCosts:
    """Modelled milliseconds."""

    npu: UnitCosts  # without any output's transfer
    cpu: Mapping[str, float]  # by unit
    fetch_int8: Mapping[str, float]  # by tensor: as an output, in floats
    fetch_fp16: Mapping[str, float]


@dataclass(frozen=True)
class Cut:
    tensors: tuple[str, ...]
    tail_ms: float
    heads: str = ""


def can_end_at(graph: UnitGraph, edge: Edge) -> bool:
    return edge.tensor in graph.by_name[edge.producer].tensors


def npu_units(graph: UnitGraph, tensors: Collection[str]) -> set[str]:
    """The units that stay on the NPU if it ends at these tensors."""
    kept = {*graph.inputs, *(edge.producer for edge in graph.edges if edge.tensor in tensors)}
    for unit in reversed(graph.units):
        if unit.name in kept:
            kept |= graph.predecessors[unit.name]
    return kept


def unrounded_units(graph: UnitGraph, variant: Variant) -> set[str]:
    """Those that are lifted, or left to the CPU."""
    on_npu = npu_units(graph, variant.split) if variant.split else graph.by_name.keys()
    return {*variant.lifted, *(graph.by_name.keys() - on_npu)}


def cheapest_cut(graph: UnitGraph, costs: SplitCosts, lifted: Collection[str]) -> tuple[str, ...]:
    """The tensors at which the NPU, the transfer and the CPU take least time together, with these
    units lifted. Empty if the NPU had best run everything.

    Variables: whether each unit is on the NPU, and whether all of each tensor's readers are. As
    in the partitioner, each constraint puts one at most at another, so the optimum is whole.
    """
    index = {name: position for position, name in enumerate(graph.by_name)}
    npu = costs.npu
    time = [(npu.fp16 if name in lifted else npu.int8)[name] - costs.cpu[name] for name in index]
    at_most, upper = [], [1] * len(time)
    for edge in graph.cut_edges(lifted):
        for reader in edge.consumers:
            time[index[reader]] += npu.conversion[edge.tensor] / len(edge.consumers)
    for edge in graph.edges:
        producer, all_readers = index[edge.producer], len(time)
        fetch = (costs.fetch_fp16 if edge.producer in lifted else costs.fetch_int8)[edge.tensor]
        at_most.append((all_readers, producer))
        for reader in edge.consumers:
            at_most += [(index[reader], producer), (all_readers, index[reader])]
        if not can_end_at(graph, edge):
            at_most.append((producer, all_readers))
        time[producer] += fetch
        time.append(-fetch)
        upper.append(int(not edge.is_output))
    lower = np.zeros(len(time))
    lower[[index[name] for name in graph.inputs]] = 1
    rows, signs = np.arange(len(at_most)).repeat(2), np.tile([1.0, -1.0], len(at_most))
    matrix = coo_array((signs, (rows, np.ravel(at_most))), shape=(len(at_most), len(time)))
    found = milp(time, constraints=LinearConstraint(matrix, ub=0), bounds=Bounds(lower, upper)).x
    if found is None or found[: len(index)].min() > 0.5:
        return ()
    return tuple(
        edge.tensor
        for edge, all_readers in zip(graph.edges, found[len(index) :], strict=True)
        if found[index[edge.producer]] > 0.5 > all_readers
    )


def npu_problem(problem: Problem, costs: SplitCosts, cut: Cut) -> Problem:
    """The part before the cut, with the ranking that the whole model has. Its times include the
    tail's."""
    kept = npu_units(problem.graph, cut.tensors)

    def within(names: Sequence[str]) -> tuple[str, ...]:
        return tuple(name for name in names if name in kept)

    edges = tuple(
        replace(edge, consumers=within(edge.consumers), is_output=edge.tensor in cut.tensors)
        for edge in problem.graph.edges
        if edge.producer in kept
    )
    graph = UnitGraph(tuple(unit for unit in problem.graph.units if unit.name in kept), edges)
    outputs = [edge for edge in edges if edge.is_output]
    prices = []
    for own, fetch in ((costs.npu.int8, costs.fetch_int8), (costs.npu.fp16, costs.fetch_fp16)):
        ms = {name: own[name] for name in graph.by_name}
        ms[graph.inputs[0]] += cut.tail_ms
        for edge in outputs:
            ms[edge.producer] += fetch[edge.tensor]
        prices.append(ms)
    # The model zoo's C code takes every output to be INT8 if the first is.
    pinned = [edge.producer for edge in outputs if cut.heads or problem.pinned]
    sources = (replace(source, units=within(source.units)) for source in problem.sources)
    return replace(
        problem,
        graph=graph,
        costs=UnitCosts(prices[0], prices[1], costs.npu.conversion),
        sources=tuple(source for source in sources if source.units),
        pinned=graph.in_order([*problem.pinned, *pinned]),
        forced=within(problem.forced),
    )


def nearest_result(results: Sequence[Result], budget: Budget) -> Result:
    """The one that a split has to beat."""
    if not budget.wants_speed:
        assert budget.max_latency is not None
        limit = budget.max_latency
        return min(results, key=lambda r: (max(r.latency_ms, limit), r.drop))
    return min(results, key=lambda r: (0, r.cost_ms) if r.accurate_enough else (1, r.drop))


def search_splits(
    whole: Problem,
    costs: SplitCosts,
    cuts: Sequence[Cut],
    known: Sequence[Result],
    budget: Budget,
    int16: bool = False,
) -> Rounds:
    """Takes the cut that is fastest at the loss which the budget allows, if it clearly beats the
    whole model there. The `known` results say what loss that is, so few trials are needed."""
    if not cuts:
        return
    model = Partitioner(whole)
    options = [_SplitSearch(whole, npu_problem(whole, costs, cut), cut, int16) for cut in cuts]
    loss = model.loss(nearest_result(known, budget).variant.lifted)
    if budget.drop_limit is not None:
        loss = max(loss, options[0].allowed_loss(known, budget))
    times = [each.model.time(_fastest_within(each.model, loss)) for each in options]
    ms = model.time(_fastest_within(model, loss))
    if ms - min(times) < max(_MIN_GAIN * ms, _MIN_GAIN_MS):
        return
    yield from options[times.index(min(times))].rounds(known, budget)


def _fastest_within(model: Partitioner, loss: float) -> Lifted:
    """Pinned outputs leave some loss, and the last of the rest is never worth its time."""
    loss = max(loss, 1.5 * model.loss(model.hull[-1]))
    found = (x for x in (model.fastest_within(loss), *model.hull) if x is not None)
    return min((x for x in found if model.loss(x) <= loss), key=model.time)


class _SplitSearch:
    def __init__(self, whole: Problem, problem: Problem, cut: Cut, int16: bool) -> None:
        self._whole, self.model = Partitioner(whole), Partitioner(problem)
        self._problem, self._cut, self._int16 = problem, cut, int16

    def rounds(self, known: Sequence[Result], budget: Budget) -> Rounds:
        proposed: list[Variant] = []
        for _ in range(MAX_TRIALS):
            own = [result for result in known if result.variant.split]
            is_enough = len(own) >= _USUAL_TRIALS and any(each.accurate_enough for each in own)
            lifted = None if is_enough else self._next(own, known, budget)
            if lifted is None:
                return
            variant = self._problem.variant(lifted, self._int16)
            variant = replace(variant, split=self._cut.tensors, heads=self._cut.heads)
            if variant in proposed or len(own) < len(proposed):  # the latter: one has failed
                return
            proposed.append(variant)
            known = (yield [variant]).results

    def _next(
        self, own: Sequence[Result], known: Sequence[Result], budget: Budget
    ) -> Lifted | None:
        model = self.model
        if not budget.wants_speed:
            assert budget.max_latency is not None
            error = own[-1].latency_ms - model.time(own[-1].variant.lifted) if own else 0
            return model.least_loss_within(0.98 * budget.max_latency - error) or model.hull[0]
        loss = self.allowed_loss(own or known, budget)
        lifted = _fastest_within(model, loss)
        if not own and model.loss(model.hull[0]) <= _WORTH_A_TRY * loss:
            lifted = model.hull[0]
        passed = (r for r in known if r.accurate_enough)
        to_beat = min(map(self._time, passed), default=math.inf)
        return lifted if model.time(lifted) < (1 - _NEXT_GAIN) * to_beat else None

    def allowed_loss(self, evidence: Sequence[Result], budget: Budget) -> float:
        """The drop is taken to grow in step with the loss, from the result nearest the limit."""
        passed = max((self._loss(r) for r in evidence if r.accurate_enough), default=0.0)
        failed = (self._loss(r) for r in evidence if not r.accurate_enough)
        ceiling = min((loss for loss in failed if loss > passed), default=math.inf)
        if budget.drop_limit is None:
            return (passed + ceiling) / 2
        limit = max(budget.drop_limit, 0.1)
        ratios = {self._loss(r): limit / max(r.drop, limit / _FURTHEST) for r in evidence}
        loss = min(ratios, key=lambda loss: abs(math.log(ratios[loss])))
        return max(passed, min(loss * _AIM * ratios[loss], 0.85 * ceiling))

    def _loss(self, result: Result) -> float:
        return (self.model if result.variant.split else self._whole).loss(result.variant.lifted)

    def _time(self, result: Result) -> float:
        return (self.model if result.variant.split else self._whole).time(result.variant.lifted)
