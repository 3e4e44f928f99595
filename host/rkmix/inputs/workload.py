"""A user's model and data, checked and made ready for every later stage."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from rkmix.core.files import Blob
from rkmix_agent.arrays import Array
from rkmix_agent.batch import SINGLE, FixedBatch, unpack_sample
from rkmix_agent.metrics.interface import MetricSpec, Score

if TYPE_CHECKING:
    from rkmix.inputs.config import Config


@dataclass(frozen=True)
class InputSpec:
    """One input of the prepared graph. `mean` and `std` are per channel, or empty for none."""

    name: str
    shape: tuple[int, ...]  # NCHW when 4-D
    dtype: str
    is_image: bool = False
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()

    def normalise(self, stored: Array) -> Array:
        """What the graph takes, from what the runtime takes."""
        if self.mean:
            stored = (stored - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)
        if stored.ndim == 4:
            stored = stored.transpose(0, 3, 1, 2)
        return np.ascontiguousarray(stored, dtype=self.dtype)


@dataclass(frozen=True)
class Sample:
    """`inputs` holds what the runtime takes, in the model's order: 4-D arrays are NHWC, and
    images are uint8 in the model's colour order. `truth` holds what the metric compares with."""

    name: str
    inputs: Blob
    truth: Blob | None = None

    def arrays(self) -> list[Array]:
        return unpack_sample(self.inputs.path)[0]

    def feed(self, inputs: Sequence[InputSpec], batch: FixedBatch) -> dict[str, Array]:
        """The sample as the ONNX graph takes it, in every row of its batch."""
        pairs = zip(inputs, batch.join([self.arrays()]), strict=True)
        return {spec.name: spec.normalise(array) for spec, array in pairs}


@dataclass(frozen=True)
class HostTally:
    """Makes a sample's tally on the host, from outputs that the agent streams back."""

    tally: Callable[[str, Sequence[Array]], Array]  # sample name, outputs


@dataclass(frozen=True)
class HostMetric(HostTally):
    """A user's own metric or decoder."""

    summarise: Callable[[Mapping[str, Array]], Score]  # tallies by sample name; any subset
    group_size: int = 1  # how many neighbours are scored together
    scores_one_sample: bool = False  # whether one sample's score means anything
    decoding: MetricSpec | None = None  # the built-in metric that takes a user's decoder
    # The FP32 answers that stand in for labels, by sample name; and this metric with others.
    answers: Mapping[str, Blob] = field(default_factory=dict)
    with_answers: Callable[[Mapping[str, Blob]], HostMetric] | None = None


@dataclass(frozen=True)
class Ending:
    """Last layers that the NPU cannot run. A workload that has them is of the body before them."""

    file: Blob
    whole: Workload


@dataclass(frozen=True)
class Workload:
    config: Config
    model: Blob  # one ONNX file with fixed shapes and named nodes, which the toolkit can load
    inputs: tuple[InputSpec, ...]
    output_names: tuple[str, ...]
    calibration: tuple[Sample, ...]
    validation: tuple[Sample, ...]
    test: tuple[Sample, ...]
    metric: MetricSpec | HostMetric | None  # the config's
    # Content hashes by what a user would call the part: "model", "validation data", "labels"...
    fingerprint: Mapping[str, str]
    notes: tuple[str, ...] = ()
    is_quantized: bool = False  # the model holds its own QuantizeLinear/DequantizeLinear nodes
    batch: FixedBatch = SINGLE
    id_outputs: frozenset[str] = frozenset()  # those that hold class ids
    agreement: MetricSpec | None = None  # without labels it scores, in place of `metric`
    ending: Ending | None = None

    def feed(self, sample: Sample) -> dict[str, Array]:
        return sample.feed(self.inputs, self.batch)
