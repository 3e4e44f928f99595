"""What the compiler really made of a variant, read back from its log."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

from rkmix.core.variant import Variant, short_hash
from rkmix.graph.fused_model import CONVERSION_OP, FusedModel, Range
from rkmix.quant.grid import Grid
from rkmix.toolkit.npu_outputs import npu_outputs
from rkmix_agent.layer_table import EDGE_OPS, LayerTable


@dataclass(frozen=True)
class TensorFormat:
    """An input or output as raw buffers hold it: real value = (raw - zero_point) x scale."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    layout: str
    native_shape: tuple[int, ...]
    scale: float | None = None
    zero_point: int | None = None


@dataclass(frozen=True)
class Compiled:
    signature: str  # equal for variants that compiled alike
    layers: int
    layers_16_bit: int
    subgraphs: int  # connected regions that were lifted
    conversions: int
    cut_bytes: int  # what the conversions read
    off_npu: tuple[str, ...]  # the layers that run on the CPU or GPU
    weight_bytes: int
    internal_bytes: int
    inputs: tuple[TensorFormat, ...]
    outputs: tuple[TensorFormat, ...]

    @property
    def io_dtypes(self) -> dict[str, str]:
        return {tensor.name: tensor.dtype for tensor in (*self.inputs, *self.outputs)}


def read_compiled(
    log: str, table: LayerTable, fused: FusedModel, variant: Variant, ranges: Mapping[str, Range]
) -> Compiled:
    conversions = [row for row in table.rows if row.op == CONVERSION_OP]
    layers = [row for row in table.rows if row.op not in (*EDGE_OPS, CONVERSION_OP)]
    graph = fused.graph

    def span(tensor: str) -> Range | None:
        return ranges.get(tensor) or fused.ranges.get(tensor)

    inputs = (_tensor_format(log, table, x, graph.shapes[x], span(x)) for x in graph.inputs)
    outputs = (
        _tensor_format(log, table, name, end.shape, end.span(span))
        for name, end in npu_outputs(fused, variant).items()
    )

    rows = [(row.op, row.dtype, row.is_16_bit, row.target, row.name) for row in table.rows]
    return Compiled(
        signature=short_hash([variant.base, rows]),
        layers=len(layers),
        layers_16_bit=sum(row.is_16_bit for row in layers),
        subgraphs=len(fused.units.regions(variant.lifted)),
        conversions=len(conversions),
        cut_bytes=sum(
            math.prod(x.input_shapes[0]) * (2 if x.is_16_bit else 1) for x in conversions
        ),
        off_npu=tuple(
            f"{row.name or row.op} on the {row.target}" for row in layers if row.target != "NPU"
        ),
        weight_bytes=table.weight_bytes,
        internal_bytes=table.internal_bytes,
        inputs=tuple(inputs),
        outputs=tuple(outputs),
    )


def _tensor_format(
    log: str, table: LayerTable, name: str, shape: tuple[int, ...], span: Range | None
) -> TensorFormat:
    line = re.search(rf" {re.escape(name)} +([A-Z]+\d*) +(\w+) +\([\d,]*\) *\(([\d,]*)\) *\|", log)
    if line:
        dtype, layout = line[1].lower(), line[2]
        native = tuple(int(size) for size in line[3].split(",") if size)
    else:  # an input that nothing reads has no line among the feature tensors
        rows = (row for row in table.rows if row.op in EDGE_OPS and row.name.endswith(f":{name}"))
        dtype, layout, native = (
            next((row.dtype.lower() for row in rows), "unknown"),
            "UNDEFINED",
            shape,
        )
    if span is None or dtype not in ("int8", "int16"):
        return TensorFormat(name, shape, dtype, layout, native)
    grid = Grid.spanning(*span, bits=int(dtype[3:]))
    return TensorFormat(name, shape, dtype, layout, native, grid.scale, grid.zero_point)
