"""The two parts of a split variant: step 1's files cut short, and the tail for the CPU.

Both come from the base that whole variants use, so a split needs no calibration or tuning of its
own.
"""

import json
from collections.abc import Iterator, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import onnx
from onnx import compose, helper, numpy_helper, version_converter

from rkmix.core.variant import Variant
from rkmix.graph.cutting import nodes_behind
from rkmix.graph.editor import Graph
from rkmix.graph.fused_model import CONVERSION_OP, FusedModel
from rkmix.graph.vendor_ops import lower_vendor_ops
from rkmix.toolkit.npu_outputs import EndTensor, npu_outputs
from rkmix_agent.tail import HEADS_KEY, SCORED_KEY
from rkmix_agent.wire import agent_pb2

TAIL_FILE = "tail.onnx"
_FLOAT = onnx.TensorProto.FLOAT
_SUREST = 1 - 1e-7  # of probabilities, since a tail's sums would make NaN of an infinite logit
_POINTWISE: dict[str, Any] = {
    "kernel_shape": [1, 1],
    "strides": [1, 1],
    "dilations": [1, 1],
    "pads": [0] * 4,
    "group": 1,
}


def can_split(fused: FusedModel, variant: Variant) -> bool:
    """Whether its tensors are the model's, and all that the rest of the model reads."""
    rest = nodes_behind(fused.graph.nodes, fused.graph.outputs, variant.split)
    read = {name for node in rest for name in node.input}
    return fused.int8_names.issuperset(variant.split) and read.isdisjoint(fused.graph.inputs)


def cut_model(model: onnx.ModelProto, fused: FusedModel, variant: Variant) -> None:
    """Ends step 1's model at the split, in the way in which step 1 itself ends one."""
    graph = model.graph
    kept = nodes_behind(graph.node, variant.split)
    used = {name for node in kept for name in (*node.input, *node.output)}
    for position in reversed(range(len(graph.node))):
        if used.isdisjoint(graph.node[position].output):
            del graph.node[position]
    for values in (graph.initializer, graph.value_info):
        for position in reversed(range(len(values))):
            if values[position].name not in used:
                del values[position]
    del graph.output[:]
    types: dict[str, Any] = {"i_dtype": "int8", "o_dtype": "float32"}
    for name, end in npu_outputs(fused, variant).items():
        for added in end.added():
            _add_layer(graph, added)
        graph.node.append(
            helper.make_node(CONVERSION_OP, [end.name], [name], f"{name}_cvt", **types)
        )
        graph.output.append(helper.make_tensor_value_info(name, _FLOAT, end.shape))


def _add_layer(graph: onnx.GraphProto, end: EndTensor) -> None:
    name, inputs = _layer_name(end), [each.name for each in end.inputs]
    settings: dict[str, Any] = {"axis": end.axis} if end.op == "Concat" else {}
    if end.op == "Conv":
        settings, ones = _POINTWISE, np.ones(_ones_shape(end), np.float32)
        inputs.append(f"{name}_ones")
        graph.initializer.append(numpy_helper.from_array(ones, inputs[-1]))
    elif end.op == "Reshape":
        inputs.append(f"{name}_shape")
        graph.initializer.append(numpy_helper.from_array(np.array(end.shape), inputs[-1]))
    graph.node.append(helper.make_node(end.op, inputs, [end.name], name, **settings))
    graph.value_info.append(helper.make_tensor_value_info(end.name, _FLOAT, end.shape))


def _layer_name(end: EndTensor) -> str:
    return end.name.removesuffix("_int8")


def _ones_shape(total: EndTensor) -> list[int]:
    return [1, total.inputs[0].shape[1], 1, 1]


def output_parameters(table: dict[str, Any], fused: FusedModel, variant: Variant) -> dict[str, Any]:
    """The entries that the new outputs need in the cfg. Step 2 gives a tensor a new scale only
    where its range there differs from the pickle's."""
    entries = _new_entries(table, fused, variant)
    for end in npu_outputs(fused, variant).values():
        if end.op and (span := end.span(lambda x: (table[x]["min"][0], table[x]["max"][0]))):
            entries[end.name] |= {"min": [span[0]], "max": [span[1]]}
    return entries


def _new_entries(table: dict[str, Any], fused: FusedModel, variant: Variant) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for name, end in npu_outputs(fused, variant).items():
        entry = _unit_range() if end.op else deepcopy(table[end.name])
        entries[name] = entry | {"dtype": "float32", "scale": [], "zero_point": []}
        entries |= {added.name: _unit_range() for added in end.added()}
    return entries


def _unit_range() -> dict[str, Any]:
    kind = {"qtype": "asym", "qmethod": "layer", "dtype": "int8"}
    ends = {"min": [0.0], "max": [1.0], "ori_min": [0.0], "ori_max": [1.0]}
    return kind | ends | {"scale": [1 / 255], "zero_point": [-128]}


def cut_data(data: Any, fused: FusedModel, variant: Variant) -> None:
    """Step 1's pickle lists the outputs once more."""
    ends = data["inputs_meta"]["attrs"]
    for name in fused.output_names:
        del ends[name]
    entries = _new_entries(data["quant_tab"], fused, variant)
    for index, (name, end) in enumerate(npu_outputs(fused, variant).items()):
        form = {"shape": list(end.shape), "dtype": "float32", "layout": "nchw"}
        ends[name] = {"is_output": True, "idx": index} | form
        if end.op == "Conv":
            weights = {"qmethod": "channel", "shape": _ones_shape(end)}
            entries[f"{_layer_name(end)}_ones"] = _unit_range() | weights
    for name, entry in entries.items():
        data["quant_tab"][name] = entry | {"name": name}


def tail_model(fused: FusedModel, variant: Variant) -> onnx.ModelProto:
    """From the `.rknn`'s float outputs to the fused model's, in standard ONNX."""
    graph = fused.editable_graph()
    lower_vendor_ops(graph)
    outputs = npu_outputs(fused, variant)
    nodes = [node for name, end in outputs.items() for node in _undo(fused, graph, name, end)]
    nodes += nodes_behind(graph.nodes, graph.outputs, set(map(fused.source_name, variant.split)))
    graph.shapes |= {name: end.shape for name, end in outputs.items()}
    model = graph.extract(nodes, outputs, graph.outputs)
    for node in model.graph.node:
        node.ClearField("name")  # a lowered operator's nodes share one
    if variant.heads:
        heads = {"decoder": variant.heads, "size": picture_size(fused)}
        helper.set_model_props(model, {HEADS_KEY: json.dumps(heads)})
    return model


def _undo(fused: FusedModel, graph: Graph, given: str, end: EndTensor) -> Iterator[onnx.NodeProto]:
    """From `given`, which holds `end`, back to the tensors of the fused graph."""

    def constant(value: Any, dtype: type = np.int64) -> str:
        return graph.add_constant(f"{given}_c", np.array(value, dtype))

    if not end.op:
        yield helper.make_node("Identity", [given], [fused.source_name(end.name)])
    start = 0
    for index, source in enumerate(end.inputs if end.op != "Conv" else ()):
        part = f"{given}_{index}"
        if end.op == "Sigmoid":
            one, limits = constant(1, np.float32), (1e-30, _SUREST)
            share, rest, odds = (f"{part}_{step}" for step in ("share", "rest", "odds"))
            yield helper.make_node(
                "Clip", [given, *(constant(x, np.float32) for x in limits)], [share]
            )
            yield helper.make_node("Sub", [one, share], [rest])
            yield helper.make_node("Div", [share, rest], [odds])
            yield helper.make_node("Log", [odds], [part])
        elif end.op == "Reshape":
            yield helper.make_node("Reshape", [given, constant(source.shape)], [part])
        else:
            stop = start + source.shape[end.axis]
            bounds = (constant([each]) for each in (start, stop, end.axis))
            yield helper.make_node("Slice", [given, *bounds], [part])
            start = stop
        yield from _undo(fused, graph, part, source)


def with_ending(tail: onnx.ModelProto | None, ending: onnx.ModelProto) -> onnx.ModelProto:
    """The tail, if there is one, and then the layers that the NPU cannot run. The host scores what
    lies between them."""
    between = [each.name for each in ending.graph.input]
    if tail is not None:
        version = next(each.version for each in tail.opset_import if not each.domain)
        ending = version_converter.convert_version(ending, version)
        front = compose.add_prefix(tail, "tail/").graph  # both have names of the source model's
        joints = (helper.make_node("Identity", [f"tail/{name}"], [name]) for name in between)
        graph = helper.make_graph(
            [*front.node, *joints, *ending.graph.node],
            front.name,
            front.input,
            ending.graph.output,
            [*front.initializer, *ending.graph.initializer],
            value_info=[*front.value_info, *front.output, *ending.graph.value_info],
        )
        ending = helper.make_model(
            graph, opset_imports=ending.opset_import, ir_version=tail.ir_version
        )
    helper.set_model_props(ending, {SCORED_KEY: json.dumps(between)})
    return ending


def picture_size(fused: FusedModel) -> Sequence[int]:
    """The first input's width and height."""
    return fused.graph.shapes[fused.graph.inputs[0]][:1:-1]


def tail_bytes(model: onnx.ModelProto) -> bytes:
    """Without the fields that an agent refuses, such as descriptions."""
    tail = agent_pb2.Tail.FromString(model.SerializeToString())
    tail.DiscardUnknownFields()
    del tail.opset_import[:]
    tail.opset_import.add(version=next(x.version for x in model.opset_import if not x.domain))
    content: bytes = tail.SerializeToString()
    return content
