"""Modelled time of a split variant's tail, on one big core.

No published measurement bears on onnxruntime on these boards, so a tail is priced like the layers
that the vendor's runtime puts on the CPU.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import onnx

from rkmix.cost.model import Prediction, predict, price_ms
from rkmix.cost.profile import CostProfile
from rkmix.cost.terms import Demand
from rkmix.graph.editor import Graph, Shape
from rkmix_agent.deploy_mode import DeployMode
from rkmix_agent.layer_table import LayerTable
from rkmix_agent.metrics.yolo import BOX_CHANNELS
from rkmix_agent.tail import HEADS_KEY, before_tail

_CALL = Demand({"cpu.layer": 10})
_VIEWS = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Shape", "Constant")
_COPIES = ("Concat", "Split", "Slice", "Gather", "GatherElements", "GatherND", "Expand", "Tile")
_BOXES, _STEPS_PER_MAP = 100, 10  # of a decoder: boxes over the threshold, and calls of NumPy
_PRODUCTS_PER_ELEMENT = 8  # a vector unit does as many in the time that moving an element takes


def predict_build(
    table: LayerTable, tail: Path | None, profile: CostProfile, mode: DeployMode
) -> Prediction:
    if tail is None:
        return predict(table, profile, mode)
    npu = predict(table, profile, before_tail(mode))
    ms = tail_ms(onnx.load_model_from_string(tail.read_bytes()), profile)
    return replace(npu, tail_ms=ms, total_ms=npu.total_ms + ms)


def tail_ms(model: onnx.ModelProto, profile: CostProfile) -> float:
    """Of what an application does: a detector's scans the scores, and decodes only a few boxes."""
    graph = with_shapes(model)
    demands = [node_demand(node, graph) for node in graph.nodes]
    if heads := next((each.value for each in model.metadata_props if each.key == HEADS_KEY), ""):
        demands = [_scan([graph.shapes[name] for name in graph.inputs], json.loads(heads))]
    return sum(price_ms(demand, profile) for demand in (_CALL, *demands))


def with_shapes(model: onnx.ModelProto) -> Graph:
    return Graph(onnx.shape_inference.infer_shapes(model))


def node_demand(node: onnx.NodeProto, graph: Graph) -> Demand:
    """A size that depends on the data counts as nothing."""

    def shape(name: str) -> Shape:
        return (
            graph.constants[name].shape if name in graph.constants else graph.shapes.get(name, ())
        )

    op, written = node.op_type, sum(math.prod(shape(name)) for name in node.output)
    if op in _VIEWS:
        return Demand({})
    if op in _COPIES:
        return Demand({"cpu.layer": 1, "cpu.copy_byte": 4 * written})
    read = math.prod(shape(node.input[0])) if node.input else 0
    products = 0
    if op in ("Conv", "ConvTranspose"):
        products = (written if op == "Conv" else read) * math.prod(shape(node.input[1])[1:])
    elif op in ("MatMul", "Gemm"):
        products = written * math.prod(shape(node.input[0])[-1:])
    elif op in ("LSTM", "GRU", "RNN"):
        weights = sum(math.prod(shape(name)) for name in node.input[1:3])
        products = weights * math.prod(shape(node.input[0])[:2])
    work = read + written + products / _PRODUCTS_PER_ELEMENT
    return Demand({"cpu.layer": 1, "cpu.element": work})


def _scan(maps: list[Shape], heads: Mapping[str, object]) -> Demand:
    """Heads with anchors are read whole, and those of oriented boxes for all their scores. Others
    have a map of each place's summed scores."""
    scanned = maps if heads["decoder"] == "yolov5" else [shape for shape in maps if shape[1] == 1]
    if heads["decoder"] == "yolov8-obb":
        scanned = [(shape[1] - BOX_CHANNELS, *shape[2:]) for shape in maps[:-1]]
    decoded = _BOXES * sum(shape[1] for shape in maps)
    elements = sum(map(math.prod, scanned)) + decoded
    return Demand({"cpu.layer": _STEPS_PER_MAP * len(maps), "cpu.element": elements})
