"""A quantizer for a test's workload, and builds of its variants."""

from rkmix.quant.source import SourceModel
from rkmix.toolkit.bases import BaseStore
from rkmix.toolkit.building import build_variant
from rkmix.toolkit.quantizer import Quantizer


class WorkloadQuantizer(Quantizer):
    def __init__(self, workload, builders, folder, bases=None):
        bases = bases or BaseStore(folder / "bases")
        super().__init__(SourceModel.of(workload), bases, builders, folder, workload.config.search)
        self.workload, self.scratch = workload, folder

    def build(self, variant, folder, samples=()):
        self.fused(variant.base)
        return build_variant(variant, self, self._builders, folder, samples)
