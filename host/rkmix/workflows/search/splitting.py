"""Prices a planned model's units on the CPU, and finds the cuts that are worth a look."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import permutations
from typing import Any

import numpy as np

from rkmix.core.sessions import SESSION_ERRORS, open_session
from rkmix.core.settings import SearchSettings
from rkmix.core.variant import Variant
from rkmix.cost.model import output_ms, price_ms
from rkmix.cost.profile import CostProfile
from rkmix.cost.tail import node_demand, tail_ms, with_shapes
from rkmix.cost.unit_costs import price_units
from rkmix.graph.cutting import last_feature_maps
from rkmix.graph.editor import Shape
from rkmix.graph.fused_model import FusedModel
from rkmix.inputs.yolo_heads import holds_detection_rows
from rkmix.quant.rounding import Rounding
from rkmix.search.budget import Budget
from rkmix.search.split import (
    Cut,
    SplitCosts,
    can_end_at,
    cheapest_cut,
    nearest_result,
    search_splits,
)
from rkmix.search.strategies.interface import Result, Rounds
from rkmix.store.records import Plan
from rkmix.toolkit.bases import BaseStore
from rkmix.toolkit.npu_outputs import npu_outputs
from rkmix.toolkit.splitting import picture_size, tail_bytes, tail_model
from rkmix.toolkit.step_data import has_plain_data
from rkmix_agent.arrays import Array
from rkmix_agent.deploy_mode import DeployMode
from rkmix_agent.metrics.boxes import Detections
from rkmix_agent.metrics.yolo import HEAD_LAYOUTS, Candidates, decode_end_to_end, decode_yolo
from rkmix_agent.tail import before_tail

_MAX_MAPS_PER_SCALE = 3  # boxes, scores and mask coefficients or angles
_TOLERANCE: dict[str, Any] = {"rtol": 1e-4, "atol": 1e-2}


def split_rounds(
    plan: Plan,
    bases: BaseStore,
    known: Sequence[Result],
    profile: CostProfile,
    settings: SearchSettings,
    mode: DeployMode,
    budget: Budget,
) -> Rounds:
    """`known` are the results of the plan's whole variants."""
    problem = plan.problem
    # A tail is part of the fake-quant model, which tunes or ranks only if it is exact in FP32.
    is_exact = problem.base.algorithm == "tuned" or problem.ranked_by != "simulator"
    if not (known and is_exact) or settings.objective == "transfer":
        return
    costs = split_costs(plan, bases.rounding(problem.base), profile, mode)
    lifted = nearest_result(known, budget).variant.lifted
    fused = bases.fused(problem.base)
    heads = None if bases.has_ending else heads_layout(fused)
    if heads and not set(heads.split).isdisjoint(problem.forced):  # they would have to stay INT8
        heads = None
    cuts = candidate_cuts(fused, costs, lifted, profile, heads)
    if problem.pinned:  # then so would the ends of any other cut
        cuts = [cut for cut in cuts if set(cut.tensors).isdisjoint(problem.forced)]
    whole = replace(
        problem, costs=price_units(problem.graph, plan.narrow, plan.wide, profile, mode)
    )
    int16 = "float16" not in settings.precisions
    yield from search_splits(whole, costs, cuts, known, budget, int16)


def split_costs(
    plan: Plan, rounding: Rounding, profile: CostProfile, mode: DeployMode
) -> SplitCosts:
    graph = plan.problem.graph
    endless = replace(graph, edges=tuple(replace(edge, is_output=False) for edge in graph.edges))
    lowered = with_shapes(rounding.graph.to_model())
    cpu = {
        name: sum(price_ms(node_demand(x, lowered), profile) for x in rounding.nodes_of[name])
        for name in graph.by_name
    }
    int8, fp16 = (
        {e.tensor: output_ms(e.shape, dtype, profile, before_tail(mode)) for e in graph.edges}
        for dtype in ("INT8", "FLOAT16")
    )
    return SplitCosts(price_units(endless, plan.narrow, plan.wide, profile, mode), cpu, int8, fp16)


def candidate_cuts(
    fused: FusedModel,
    costs: SplitCosts,
    lifted: Sequence[str],
    profile: CostProfile,
    heads: Variant | None,
) -> list[Cut]:
    """A YOLO's heads, whose decoding is far cheaper than the sum of its layers. For any other
    model, the cheapest cut in INT8 and with these units lifted."""
    if not has_plain_data(fused):
        return []
    variants = [heads] if heads else []
    if not heads:
        cuts = dict.fromkeys(cheapest_cut(fused.units, costs, each) for each in ((), lifted))
        variants = [Variant(split=tensors) for tensors in cuts if tensors]
    return [Cut(v.split, tail_ms(tail_model(fused, v), profile), v.heads) for v in variants]


def heads_layout(fused: FusedModel) -> Variant | None:
    """The last feature maps in the model zoo's order, if its decoder makes of them just what the
    rest of the model does."""
    graph, maps = fused.graph, last_feature_maps(fused.graph)
    ends = {edge.tensor for edge in fused.units.edges if can_end_at(fused.units, edge)}
    shapes = [graph.shapes[name] for name in (graph.inputs[0], *maps)]
    if not ends.issuperset(maps) or any(len(shape) != 4 or shape[0] != 1 for shape in shapes):
        return None
    by_size: dict[Shape, list[str]] = {}
    for name in sorted(maps, key=lambda name: _signature(fused, name)):
        by_size.setdefault(graph.shapes[name][2:], []).append(name)
    scales = [by_size[size] for size in sorted(by_size, reverse=True)]
    prototypes = scales.pop(0) if scales and len(scales[0]) == 1 < len(scales[-1]) else []
    counts = {len(scale) for scale in scales}
    if len(counts) != 1 or max(counts) > _MAX_MAPS_PER_SCALE:
        return None
    for order in permutations(range(max(counts))):
        split = (*(scale[place] for scale in scales for place in order), *prototypes)
        for layout, (_, has_angle) in HEAD_LAYOUTS.items():
            variant = Variant(split=split, heads=layout)
            fits = not has_angle or (len(order) == _MAX_MAPS_PER_SCALE and not prototypes)
            if fits and _decodes_as_its_tail(fused, variant):
                return variant
    return None


def _signature(fused: FusedModel, tensor: str) -> tuple[int, str]:
    """The same for the maps of one kind at every scale."""
    producer = fused.graph.producer(tensor)
    return fused.graph.shapes[tensor][1], producer.op_type if producer else ""


def _decodes_as_its_tail(fused: FusedModel, variant: Variant) -> bool:
    """On random outputs of the NPU. Some places are high in every channel, as an object's are."""
    random, size = np.random.default_rng(0), picture_size(fused)
    heads = {
        name: random.random(end.shape, np.float32) * random.random(end.shape[2:], np.float32)
        for name, end in npu_outputs(fused, variant).items()
    }
    decoder, has_angle = HEAD_LAYOUTS[variant.heads]
    try:
        own = decode_yolo(list(heads.values()), size, decoder, has_angle=has_angle)
        outputs = open_session(tail_bytes(tail_model(fused, variant)), False).run(None, heads)
        if sum(output.ndim == 3 for output in outputs) != 1:  # it may end in its heads already
            return False
        if variant.heads == "yolov8" and any(map(holds_detection_rows, outputs)):
            return _are_best_rows(decode_end_to_end(outputs), own)
        forms = [decoder, *(["yolov8-corners"] if variant.heads == "yolov8" else [])]
        tables = [decode_yolo(outputs, size, form, has_angle=has_angle) for form in forms]
    except (ValueError, *SESSION_ERRORS):
        return False
    return any(all(map(_are_alike, vars(own).values(), vars(x).values())) for x in tables)


def _are_best_rows(rows: Detections, own: Candidates) -> bool:
    """An end-to-end head keeps the best pairs of a place and a class. Like scores may swap."""
    ours, theirs = (
        np.column_stack([each.boxes, each.scores, each.classes, np.asarray(each.extras)])
        for each in (own.every_class(0, len(rows.scores)), rows)
    )
    if ours.shape != theirs.shape or not _are_alike(own.prototypes, rows.prototypes):
        return False
    return all(np.isclose(ours, row, **_TOLERANCE).all(axis=1).any() for row in theirs)


def _are_alike(first: Array | None, second: Array | None) -> bool:
    if first is None or second is None:
        return first is second
    return first.shape == second.shape and np.allclose(first, second, **_TOLERANCE)
