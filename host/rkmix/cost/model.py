"""Modelled latency: a compiled layer table, priced by a profile."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rkmix.cost import terms
from rkmix.cost.profile import CostProfile
from rkmix.cost.terms import Amounts, Demand
from rkmix_agent.deploy_mode import DeployMode
from rkmix_agent.layer_table import EDGE_OPS, LayerRow, LayerTable, Shape

RUN_CALL = Demand({"run.call": 1})


@dataclass(frozen=True)
class Prediction:
    input_ms: float
    run_ms: float
    output_ms: float
    total_ms: float
    cpu_layers_ms: float  # the part of `run_ms` in layers on the CPU, with their crossings
    crossing_ms: float  # the part of `run_ms` spent moving tensors on and off the NPU
    layer_ms: tuple[float, ...]  # for each row; one off the NPU includes its crossings
    guessed_ops: tuple[str, ...]  # op types with no measurement behind their price
    calibrated: bool
    tail_ms: float = 0.0  # the CPU's part of a split variant, which `total_ms` includes
    error: float | None = None  # the profile's


def predict(table: LayerTable, profile: CostProfile, mode: DeployMode) -> Prediction:
    crossings = [sum(price_ms(c, profile) for c in row) for row in crossing_demands(table)]
    layers = tuple(
        layer_ms(row, profile, mode) + crossing
        for row, crossing in zip(table.rows, crossings, strict=True)
    )
    setting = sum(price_ms(demand, profile) for demand in input_demands(table, mode))
    getting = sum(price_ms(demand, profile) for demand in output_demands(table, mode))
    running = price_ms(RUN_CALL, profile) + sum(layers)
    labels = {terms.op_label(row) for row in table.rows}
    priced = zip(table.rows, layers, strict=True)
    return Prediction(
        input_ms=setting,
        run_ms=running,
        output_ms=getting,
        total_ms=setting + running + getting,
        cpu_layers_ms=sum(ms for row, ms in priced if row.is_cpu_fallback),
        crossing_ms=sum(crossings),
        layer_ms=layers,
        guessed_ops=tuple(sorted(labels.difference(profile.measured_ops))),
        calibrated=profile.calibrated,
        error=profile.error,
    )


def layer_ms(row: LayerRow, profile: CostProfile, mode: DeployMode) -> float:
    """The layer alone: for one off the NPU, without its crossings."""
    return price_ms(terms.layer_demand(row, mode), profile)


def conversion_ms(shape: Shape, profile: CostProfile, mode: DeployMode) -> float:
    """A change of precision on the NPU, as the mean of the two directions."""
    rows = (
        LayerRow(0, "exDataConvert", dtype, "NPU", (shape,), (shape,), 0, 0, 0, "")
        for dtype in ("INT8", "FLOAT16")
    )
    return sum(layer_ms(row, profile, mode) for row in rows) / 2


def input_ms(shape: Shape, dtype: str, profile: CostProfile, mode: DeployMode) -> float:
    """`dtype` is the compiled model's own, such as `INT8` or `float16`."""
    return price_ms(terms.input_demand(shape, dtype, mode), profile)


def output_ms(shape: Shape, dtype: str, profile: CostProfile, mode: DeployMode) -> float:
    return price_ms(terms.output_demand(shape, dtype, mode), profile)


def price_ms(demand: Demand, profile: CostProfile) -> float:
    return float(price(demand, profile.coefficients, profile.corrections))


def price(demand: Demand, prices: Mapping[str, Any], corrections: Mapping[str, Any]) -> Any:
    """Milliseconds. Fitting passes arrays as prices, to try many profiles at once."""

    def nanoseconds(amounts: Amounts) -> Any:
        return sum(prices[name] * amount for name, amount in amounts.items())

    power = 1 + prices["overlap"]
    overlapped = sum(nanoseconds(unit) ** power for unit in demand.units) ** (1 / power)
    gain = np.maximum(prices[demand.speedup] - 1, 0)  # more cores are never slower
    speedup = 1 + gain * (demand.cores - 1) / 2
    factor = math.prod(corrections.get(name, 1) ** share for name, share in demand.traits.items())
    return factor * (nanoseconds(demand.serial) + overlapped / speedup) / 1e6


def profiled(milliseconds: Any, layers: Any, prices: Mapping[str, Any]) -> Any:
    """What a per-layer table shows for layers that take `milliseconds` in a normal run."""
    return milliseconds * prices["profiling.factor"] + layers * prices["profiling.layer"] / 1e6


def input_demands(table: LayerTable, mode: DeployMode) -> list[Demand]:
    rows = (row for row in table.rows if row.op == "InputOperator")
    return [terms.input_demand(s, row.dtype, mode) for row in rows for s in row.output_shapes]


def output_demands(table: LayerTable, mode: DeployMode) -> list[Demand]:
    rows = (row for row in table.rows if row.op == "OutputOperator")
    return [terms.output_demand(s, row.dtype, mode) for row in rows for s in row.input_shapes]


def crossing_demands(table: LayerTable) -> Iterator[list[Demand]]:
    """For each row. A table has no edges, so a row's neighbours stand for its graph's."""
    inner = [row.target for row in table.rows if row.op not in EDGE_OPS]
    targets = ["CPU", *inner, "CPU"]
    # The CPU hands over once at each end of a run, whichever layers it has there.
    away = [place for place, target in enumerate(targets) if target != "CPU"] or [0]
    place = 0
    for row in table.rows:
        if row.op not in EDGE_OPS:
            place += 1
        if row.op in EDGE_OPS or row.target == "NPU":
            yield []
            continue
        sides = zip(terms.main_shapes(row), (targets[place - 1], targets[place + 1]), strict=True)
        yield [
            terms.crossing_demand(
                terms.native_bytes(shape, terms.row_width(row)),
                interrupts_npu=away[0] <= place <= away[-1],
            )
            for shape, side in sides
            if side != row.target
        ]
