"""The fake-quant model and the trained model against the real simulator, operator by operator."""

import numpy as np
import pytest
import torch

from rkmix.core.variant import Base, Variant
from rkmix.quant.grid import Grid, round_bias
from rkmix.quant.qat.student import Student
from rkmix.quant.rounding import Tuning
from tests.support import operator_zoo as zoo

SOURCES = ("x", "y", "tap_int8")
# The units in 16 bits, whether they are INT16, and the share of each operator's outputs that must
# be equal. Lifted layers count as exact, so a value that FP16 moves across a step differs later.
MIXES = {
    "INT8": (lambda units: (), False, 0.995),
    "INT8 to FP16": (lambda units: [u for u in units[1:] if u not in SOURCES], False, 0.97),
    "INT16 to INT8": (lambda units: [u for u in units if u in SOURCES], True, 0.95),
    "FP16 to INT8": (lambda units: [u for u in units if u in SOURCES], False, 0.88),
    "every other unit": (
        lambda units: [u for i, u in enumerate(units) if i % 2 or u in SOURCES],
        False,
        0.85,
    ),
}


@pytest.fixture(scope="module", params=["FUSED", "OTHERS"])
def quantizer(request, quantizer_for):
    return quantizer_for(zoo.model(getattr(zoo, request.param)))


def unequal(quantizer, found, variant, least):
    """By the operator. `found` has a list of outputs for each sample."""
    samples = quantizer.source.tuning_samples[: len(found)]
    simulated = quantizer.build(variant, quantizer.scratch / variant.id, samples).simulated
    shares = map(zoo.share_equal, zip(*found, strict=True), zip(*simulated, strict=True))
    named = zip(quantizer.workload.output_names, shares, strict=True)
    return {name: share for name, share in named if share < least}


def test_the_toolkit_fuses_the_operators_that_are_meant_to_be_tested(quantizer):
    found = {node.op_type for node in quantizer.fused(Base()).graph.nodes}
    activations = {"exSwish", "exGelu", "exMish"}
    assert activations <= found or {"exSoftmax13", "exNorm", "exMatMul", "exSDPAttention"} <= found


@pytest.mark.parametrize("mix", MIXES)
def test_the_fake_quant_model_gives_the_simulator_s_outputs(quantizer, mix):
    (choose, is_int16, least), tuner = MIXES[mix], quantizer.tuner(Base())
    lifted = tuple(choose(tuner.rounding.units.liftable))
    variant = Variant(Base(), lifted, lifted if is_int16 else ())
    probe = tuner.fake_quant.probe(tuner.rounding.variant_quantizers(lifted, Tuning()))
    found = [probe(tuner.fake_quant.checkpoint(feed)) for feed in quantizer.source.feeds]
    # Not understood: among this many mixed readers, the FP16 Softmax gets `x` unrounded.
    known = {"Softmax"} if mix == "every other unit" else set()
    assert unequal(quantizer, found, variant, least).keys() <= known


def test_with_tuned_ranges_and_biases_both_models_give_the_simulator_s_outputs(quantizer):
    """Not quite all: the simulator passes over a tiny edit of a range, and Resize makes ties."""
    base = Base(algorithm="tuned")
    tuner = quantizer.tuner(base)
    rounding, tuning = tuner.rounding, tuner.first_tuning()
    quantizer.bases.save_tuning(base, tuning, ())
    quantizer.cancel_mean_shift(Variant(base))
    tuning = quantizer.bases.variant_tuning(Variant(base))
    probe = tuner.fake_quant.probe(rounding.variant_quantizers((), tuning))
    found = [probe(tuner.fake_quant.checkpoint(feed)) for feed in quantizer.source.feeds]
    assert unequal(quantizer, found, Variant(base), 0.98) == {}

    corrected = rounding.with_constants(rounding.variant_constants((), tuning))
    student = Student(corrected, (), tuning.ranges, tuner.statistics, torch.device("cpu"))
    with torch.no_grad():
        outputs, _ = student(
            {"input": torch.tensor(np.stack([x["input"] for x in quantizer.source.feeds]))}
        )
    trained = list(zip(*(output.numpy() for output in outputs), strict=True))
    assert unequal(quantizer, trained, Variant(base), 0.98) == {}


@pytest.mark.parametrize("xp", [np, torch])
def test_a_dead_channel_keeps_its_bias(xp):
    weights, bias = xp.asarray([[0.0, 0.0], [-1.0, 1.55]]), xp.asarray([0.123, 0.123])
    rounded = round_bias(bias, Grid(1.0, 0), Grid.of_weights(weights, (1,), xp))
    assert rounded.tolist() == pytest.approx([0.123, 0.12])
