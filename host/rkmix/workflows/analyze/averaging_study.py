"""What averaging accumulation would cost a model in accuracy. It changes no build."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx
from threadpoolctl import threadpool_limits

from rkmix.core.parallel import parallel_map
from rkmix.errors import InputError
from rkmix.evaluate.scoring import Scoring, jackknife
from rkmix.graph.editor import Graph
from rkmix.inputs.workload import Sample, Workload
from rkmix.progress import SILENT, Progress
from rkmix.quant.averaging import averaged_product, exact_product
from rkmix.quant.fake_quant import FakeQuantModel, Tensors
from rkmix.quant.integer_layers import IntegerLayer, IntegerModel, is_product
from rkmix.quant.ranges import least_error_range
from rkmix.quant.source import spread_groups, spread_sample
from rkmix.quant.statistics import collect_statistics
from rkmix.search.drop import Drop, Group, paired_drop, sample_groups
from rkmix_agent.arrays import Array

# Relative RMSE in percent, by K, as the method's authors report it.
PUBLISHED_ERRORS = {16: 0.010, 128: 0.017, 2048: 0.027}
_SYNTHETIC_MEAN, _SYNTHETIC_SPREAD, _SYNTHETIC_SIDE = 128, 8, 64
_RANGE_SAMPLES = 32
# The emulation makes every product, so a large model gets fewer samples.
_SCORING_PRODUCTS, _MIN_SAMPLES = 3e10, 12
_LAYER_PRODUCTS, _LAYER_SAMPLES = 1e10, (2, 8)


@dataclass(frozen=True)
class AveragedLayer:
    """RMS errors in percent of the RMS of the layer's FP32 output, given FP32 inputs."""

    name: str
    op: str
    depth: int  # K
    int8: float  # exact INT8 against FP32
    averaging: float  # averaged against exact INT8
    unbiased: float  # the same, without each output channel's mean error


@dataclass(frozen=True)
class SyntheticError:
    """Relative RMSE of the raw sums, in percent."""

    depth: int
    emulated: float
    published: float


@dataclass(frozen=True)
class AveragingStudy:
    """Scores are in points, and come from this emulation on the host."""

    metric: str
    samples: int
    validation_samples: int
    fp32_score: float
    exact_score: float  # INT8 products, summed exactly
    averaged_score: float
    drop: Drop  # from the exact score to the averaged one
    isolated_score: float  # FP32, with nothing added but averaging's error
    isolated_drop: Drop  # from FP32's score
    layers: tuple[AveragedLayer, ...]  # in running order
    synthetic: tuple[SyntheticError, ...]


# Samples run side by side, so BLAS's own threads would only spin in each other's way.
@threadpool_limits.wrap(1, "blas")  # type: ignore[untyped-decorator]
def study_averaging(
    workload: Workload, scoring: Scoring, progress: Progress = SILENT
) -> AveragingStudy:
    progress.stage("Preparing the averaging study")
    model = _integer_model(workload)
    layers = _layer_errors(model, workload)
    groups = _affordable_groups(model, len(workload.validation), scoring.group_size)
    indices = [index for group in groups for index in group]
    data = scoring.prepare([workload.validation[index] for index in indices])
    places = itertools.count()
    regrouped = [tuple(next(places) for _ in group) for group in groups]
    scores = partial(jackknife, scoring, data.samples, groups=regrouped)

    def tally(sample: Sample) -> list[Array]:
        feed = workload.feed(sample)
        tallies = [
            scoring.tally(sample, workload.batch.answer(model.run(feed, way))) for way in _WAYS
        ]
        progress.advance()
        return tallies

    progress.stage("Emulating averaged accumulation", len(indices))
    fp32 = scores(data.reference)
    exact, averaged, isolated = map(scores, zip(*parallel_map(tally, data.samples), strict=True))
    return AveragingStudy(
        metric=scoring.name,
        samples=len(indices),
        validation_samples=len(workload.validation),
        fp32_score=fp32[0],
        exact_score=exact[0],
        averaged_score=averaged[0],
        drop=paired_drop(exact, averaged, len(indices)),
        isolated_score=isolated[0],
        isolated_drop=paired_drop(fp32, isolated, len(indices)),
        layers=layers,
        synthetic=synthetic_errors(),
    )


def synthetic_errors() -> tuple[SyntheticError, ...]:
    random, errors = np.random.default_rng(0), []
    for depth, published in PUBLISHED_ERRORS.items():
        values = random.normal(_SYNTHETIC_MEAN, _SYNTHETIC_SPREAD, (2, _SYNTHETIC_SIDE, depth))
        left, right = np.rint(values).astype(np.uint8)
        exact = exact_product(left, right.T)
        error = np.linalg.norm(averaged_product(left, right.T) - exact) / np.linalg.norm(exact)
        errors.append(SyntheticError(depth, 100 * float(error), published))
    return tuple(errors)


def _isolated(layer: IntegerLayer, tensors: Tensors) -> Array:
    """It still says something of a model that INT8 alone already ruins."""
    exact, averaged = layer.in_integers(tensors, exact_product, averaged_product)
    result: Array = layer.in_float(tensors) + (averaged - exact)
    return result


_WAYS: tuple[Callable[[IntegerLayer, Tensors], Array], ...] = (
    lambda layer, tensors: layer.in_integers(tensors, exact_product)[0],
    lambda layer, tensors: layer.in_integers(tensors, averaged_product)[0],
    _isolated,
)


def _integer_model(workload: Workload) -> IntegerModel:
    source = onnx.load(workload.model.path, "protobuf")
    graph = Graph(onnx.shape_inference.infer_shapes(source))
    products = [node for node in graph.nodes if is_product(graph, node)]
    if workload.is_quantized or not products:
        raise InputError(
            "The averaging study needs a float model with a Conv, Gemm or MatMul. "
            "Leave out --accumulator."
        )
    operands = {name for node in products for name in node.input[:2]} - graph.constants.keys()
    feeds = [workload.feed(s) for s in spread_sample(workload.calibration, _RANGE_SAMPLES)]
    ranges = {
        name: least_error_range(seen, np.ones(len(seen.values)))
        for name, seen in collect_statistics(FakeQuantModel(graph), operands, feeds).items()
    }
    return IntegerModel(graph, ranges)


def _affordable_groups(model: IntegerModel, count: int, together: int = 1) -> list[Group]:
    """`together` is how many neighbours the metric scores at a time."""
    affordable = max(_MIN_SAMPLES, int(_SCORING_PRODUCTS / model.products))
    runs = spread_groups(count, max(affordable // together, 1), together)
    return [tuple(i for run in group for i in runs[run]) for group in sample_groups(len(runs))]


def _layer_errors(model: IntegerModel, workload: Workload) -> tuple[AveragedLayer, ...]:
    def measure(sample: Sample) -> list[tuple[Array, Array]]:
        found = []

        def observe(layer: IntegerLayer, tensors: Tensors) -> Array:
            fp32 = layer.in_float(tensors)
            exact, averaged = layer.in_integers(tensors, exact_product, averaged_product)
            error = np.moveaxis(averaged - exact, layer.channel_axis, 0)
            powers = [np.square(x, dtype=np.float64).mean() for x in (fp32, exact - fp32, error)]
            found.append((np.array(powers), error.reshape(len(error), -1).mean(1, np.float64)))
            return fp32

        model.run(workload.feed(sample), observe)
        return found

    count = int(np.clip(_LAYER_PRODUCTS // model.products, *_LAYER_SAMPLES))
    measured = parallel_map(measure, spread_sample(workload.validation, count))
    errors = []
    for layer, samples in zip(model.layers, zip(*measured, strict=True), strict=True):
        (signal, int8, averaging), bias = (np.mean(x, axis=0) for x in zip(*samples, strict=True))
        powers = int8, averaging, max(averaging - np.square(bias).mean(), 0)
        shares = (100 * math.sqrt(power / (signal or 1)) for power in powers)
        errors.append(AveragedLayer(layer.node.name, layer.node.op_type, layer.depth, *shares))
    return tuple(errors)
