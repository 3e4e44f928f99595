import numpy as np
import pytest

from rkmix.core.variant import Base, Variant
from rkmix.quant import mean_shift
from rkmix.toolkit.bases import BaseStore
from tests.support import tiny

TUNED = Base(algorithm="tuned")


def shifted_blocks():
    """As in PP-LCNetV3. A constant stands between each activation and a padded convolution, and
    most values are zero before it, so they all get the same rounding error."""
    graph = tiny.Graph()
    x = graph.conv(graph.input("input", (1, 3, tiny.SIZE, tiny.SIZE)), 3, 8)
    for index in range(3):
        x = graph.op("Conv", x, graph.random.normal(0, 0.4, (8, 8, 1, 1)), np.full(8, -0.5))
        x = graph.op("Add", graph.op("Relu", x), np.array(0.31), out=f"shifted{index}")
        x = graph.op(
            "Conv", x, graph.random.uniform(0, 0.2, (8, 8, 3, 3)), np.zeros(8), pads=[1] * 4
        )
    pooled = graph.op("GlobalAveragePool", x)
    return graph.model(graph.op("Conv", pooled, np.eye(8).reshape(8, 8, 1, 1), np.zeros(8)))


@pytest.fixture(scope="module")
def quantizer(quantizer_for):
    quantizer = quantizer_for(shifted_blocks())
    quantizer.bases.save_tuning(TUNED, quantizer.tuner(TUNED).first_tuning(), ())
    return quantizer


def last_layers(quantizer):
    return Variant(TUNED, quantizer.fused(TUNED).units.liftable[-3:])


def test_cancelling_it_lowers_the_simulator_s_error_on_other_samples(quantizer, tmp_path):
    variant, samples = last_layers(quantizer), quantizer.workload.validation
    truth = np.array([quantizer.source.fp32_outputs(sample) for sample in samples])

    def error(folder):
        simulated = quantizer.build(variant, tmp_path / folder, samples).simulated
        return np.square(np.array(simulated) - truth).mean()

    after = error("cancelled")
    shifts = quantizer.bases.variant_tuning(variant).mean_shift
    quantizer.bases.save_mean_shift(variant, {})
    before = error("plain")
    quantizer.bases.save_mean_shift(variant, shifts)
    assert after < before / 2


def test_a_reopened_store_writes_the_same_recipe_and_notices_a_changed_mean_shift(
    quantizer, tmp_path
):
    variant = last_layers(quantizer)
    build = quantizer.build(variant, tmp_path / "build")
    bases = BaseStore(quantizer.scratch / "bases")
    again = bases.write_recipe(variant, tmp_path / "again")
    assert all(file.digest == build.artifact.recipe[role].digest for role, file in again.items())
    digest, shifts = bases.digest(variant), bases.variant_tuning(variant).mean_shift
    bases.save_mean_shift(variant, {name: 2 * shift for name, shift in shifts.items()})
    assert bases.digest(variant) != digest
    bases.save_mean_shift(variant, shifts)
    assert bases.digest(variant) == digest


def test_a_variant_that_rounds_nothing_has_none(quantizer):
    variant = Variant(TUNED, quantizer.fused(TUNED).units.liftable)
    quantizer.cancel_mean_shift(variant)
    assert not quantizer.bases.variant_tuning(variant).mean_shift


def test_a_split_variant_corrects_nothing_that_the_cpu_runs(quantizer):
    variant, graph = Variant(TUNED, split=("shifted1",)), quantizer.bases.rounding(TUNED).graph
    quantizer.cancel_mean_shift(variant)
    [reader] = graph.consumers("shifted1")
    shifts = quantizer.bases.variant_tuning(variant).mean_shift
    assert shifts and reader.input[2] not in shifts


def test_corrections_that_harm_the_outputs_are_dropped(quantizer, monkeypatch):
    source, tuning = quantizer.source, quantizer.bases.tuning(TUNED)
    rounding = quantizer.bases.rounding(TUNED)
    how = rounding, rounding.variant_quantizers((), tuning), (), source.views, source.feeds
    sound = mean_shift.measure_mean_shift(*how)
    monkeypatch.setattr(
        mean_shift, "_shared_error", lambda wanted, *_: np.ones_like(wanted[0, :, 0])
    )
    spoilt = mean_shift.measure_mean_shift(*how)
    assert sound.shifts and not spoilt.shifts and sound.loss < spoilt.loss


def test_only_an_error_that_the_samples_share_is_corrected():
    errors = np.zeros((16, 2, 10), np.float32)
    errors[:, 0], errors[0, 1] = 0.5, 8
    shared, rare = mean_shift._shared_error(errors, 0 * errors, is_rectified=False)
    assert shared == 0.5 and 0 < rare < 0.05
