"""Fits the shipped profiles, and reports their errors leaving out one family at a time.

    python -m benchmarks.fit_cost_profile BOARD_DATA [--onnx NAME=FILE ...] [--write]

BOARD_DATA holds `tables/`, `whole_models.csv` and `transfers.csv`; docs/cost-model.md credits them.
"""

import argparse
import csv
import math
import re
import statistics
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from benchmarks.published_layers import relu_layers
from benchmarks.published_networks import PUBLISHED, TARGETS, UNFITTED, rebuild
from rkmix.cost import terms
from rkmix.cost.fit import Observation, fit, layer_observations, run_observation
from rkmix.cost.model import predict
from rkmix.cost.profile import SHIPPED_TARGET, CostProfile, profile_json
from rkmix_agent.deploy_mode import DeployMode
from rkmix_agent.layer_table import LayerTable, parse_layer_table

ONE_CORE, THREE_CORES = DeployMode(), DeployMode(core_mask="0_1_2")
PRIOR = CostProfile(
    name=SHIPPED_TARGET,
    target=SHIPPED_TARGET,
    calibrated=True,
    source="timings that owners of RK3588 boards published",
    coefficients=terms.PRIORS,
    core_masks=("0", "0_1_2"),
)

LOCKED = 0.1  # clocks locked, as rkmix itself measures
# Each table's relative error for a layer. The others are only checked against: SDK 1.5 counts
# cycles another way, and the rest are noisy or ran at another clock.
SPREADS = {
    "yolov8n-fp16-sdk232": LOCKED,
    "yolov8n-hybrid-sdk232": LOCKED,
    "yolov8n-int8-tail-sdk232": LOCKED,
    "yolov8n-relu-1core": LOCKED,
    "yolov8n-relu-3core": LOCKED,
    "puienet-fp16-sdk230": 0.2,
    "rfdetr-fp16-fragment": 0.2,
    "yolov8n-1920-int8-sdk160": 0.6,
    "damoyolo-int8-fragment": 1.0,
}
WHOLE_RUN = 0.03  # the relative error of a whole run, with that of rebuilding its network
_FAMILIES = {name: each.family for name, each in PUBLISHED.items()} | {
    "yolov10": PUBLISHED["yolov10n"].family
}


@dataclass(frozen=True)
class BoardTable:
    name: str
    table: LayerTable

    @property
    def family(self) -> str:
        network = self.name.split("-")[0]
        return _FAMILIES.get(network, network)

    @property
    def mode(self) -> DeployMode:
        return THREE_CORES if any(row.cores > 1 for row in self.table.rows) else ONE_CORE


def read_rows(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def transfer_observations(path: Path) -> Iterator[Observation]:
    """Rows that state their size and type. This is CPU work, so an RK3576's rows count too."""
    for row in read_rows(path):
        zero_copy = "zero-copy" in row["input"] + row["note"]
        spread = 1.0 if "rough" in row["note"] or "A55" in row["note"] else 0.3
        mode = DeployMode(
            "zero-copy" if zero_copy else "copy",
            "raw" if row["output_mode"] in ("raw", "zero-copy") else "float",
        )
        if row["input_elements"] and row["inputs_set_ms"]:
            image = (1, 3, int(row["input_elements"]) // 3, 1)
            demand = terms.input_demand(image, row["model_input_dtype"], mode)
            yield Observation((demand,), float(row["inputs_set_ms"]), spread)
        dtypes = set(re.findall("int8|fp16", row["outputs"]))
        if row["output_elements"] and len(dtypes) == 1 and "rough" not in row["note"]:
            demand = terms.output_demand((int(row["output_elements"]),), dtypes.pop(), mode)
            yield Observation((demand,), float(row["outputs_get_ms"]), spread)


def whole_runs(path: Path, hybrid: LayerTable) -> Iterator[tuple[LayerTable, DeployMode, float]]:
    """The hybrid YOLOv8n on one core and on three, and its twin with ReLU for SiLU."""
    relu = LayerTable(tuple(replace(r, op=r.op.replace("ExSwish", "Relu")) for r in hybrid.rows))
    tables = {"yolov8n_silu": hybrid, "yolov8n_relu": relu}
    for row in read_rows(path):
        if row["same_model_group"] in tables and "h5 (" in row["precision"] and row["latency_ms"]:
            mode = ONE_CORE if row["core_mask"] == "0" else THREE_CORES
            yield tables[row["same_model_group"]], mode, float(row["latency_ms"])


def run_observations(
    rebuilt: Mapping[str, LayerTable], target: str, left_out: str
) -> list[Observation]:
    return [
        run_observation(table, ONE_CORE, PUBLISHED[name].run_ms(target), WHOLE_RUN)
        for name, table in rebuilt.items()
        if PUBLISHED[name].family != left_out
    ]


def fit_to(
    sources: list[BoardTable], rebuilt: Mapping[str, LayerTable], folder: Path, left_out: str
) -> CostProfile:
    observations = list(transfer_observations(folder / "transfers.csv"))
    observations += run_observations(rebuilt, SHIPPED_TARGET, left_out)
    labels: set[str] = set()
    for source in sources:
        if source.name not in SPREADS or source.family == left_out:
            continue
        # With free clocks, collecting a layer's time adds tens of microseconds to it.
        overhead_ms = 0 if SPREADS[source.name] == LOCKED else 0.03
        observations += [
            replace(seen, spread=seen.spread + overhead_ms / max(seen.measured_ms, 0.001))
            for seen in layer_observations(source.table, source.mode, SPREADS[source.name])
        ]
        labels.update(map(terms.op_label, source.table.rows))
        if "hybrid" in source.name:
            for table, mode, measured in whole_runs(folder / "whole_models.csv", source.table):
                observations.append(run_observation(table, mode, measured, 0.01))
                labels.update(map(terms.op_label, table.rows))
    return replace(fit(PRIOR, observations, one_board=False), measured_ops=tuple(sorted(labels)))


def fit_other_chip(
    rk3588: CostProfile, rebuilt: Mapping[str, LayerTable], target: str, left_out: str
) -> CostProfile:
    """Only whole runs are published, so the RK3588's prices move as little as those allow."""
    fitted = fit(rk3588, run_observations(rebuilt, target, left_out), one_board=False)
    before, after = rk3588.coefficients, dict(fitted.coefficients)
    for name in before:
        if name.startswith(("input.", "output.")):  # no published run includes them
            after[name] = before[name]
        elif name.endswith("_16"):  # nearly all are INT8, so 16 bits keep their relative price
            narrow = name.replace("_16", "_8")
            after[name] = round(before[name] * after[narrow] / before[narrow], 4)
    seen = {terms.op_label(row) for table in rebuilt.values() for row in table.rows}
    return replace(
        fitted,
        name=target,
        target=target,
        source=f"whole runs that Rockchip published for the {target.upper()}",
        coefficients=after,
        measured_ops=tuple(sorted(seen.intersection(rk3588.measured_ops))),
        core_masks=("0",),
    )


def errors(source: BoardTable, profile: CostProfile) -> tuple[float, float]:
    """Of the total, and the median of the layers'."""
    modelled = predict(source.table, profile, source.mode).layer_ms
    measured = [(row.time_us or 0) / 1e3 for row in source.table.rows]
    layers = [abs(a / b - 1) for a, b in zip(modelled, measured, strict=True) if b]
    return math.fsum(modelled) / math.fsum(measured) - 1, statistics.median(layers)


def report_runs(
    rebuilt: Mapping[str, LayerTable], target: str, without: Mapping[str, CostProfile]
) -> float:
    """Returns the error that nine in ten networks keep to, with their family left out."""
    print(f"\n{target:28}{'published':>10}{'fitted':>9}{'left out':>10}")
    misses = []
    for name, table in rebuilt.items():
        published = PUBLISHED[name].run_ms(target)
        fitted, unseen = (
            predict(table, without[family], ONE_CORE).run_ms / published - 1
            for family in ("", PUBLISHED[name].family)
        )
        misses.append(abs(unseen))
        print(f"{name:28}{published:10.2f}{fitted:+9.1%}{unseen:+10.1%}")
    close = sum(miss <= 0.1 for miss in misses)
    print(f"{close} of {len(misses)} within 10%; median {statistics.median(misses):.1%}")
    return math.ceil(100 * np.quantile(misses, 0.9, method="inverted_cdf")) / 100


def report_layers(
    sources: list[BoardTable], folder: Path, without: Mapping[str, CostProfile]
) -> None:
    print(f"\n{'table':28}{'rows':>5}  fitted: total, layer  left out: total, layer")
    for source in sources:
        figures = (*errors(source, without[""]), *errors(source, without[source.family]))
        cells = "{:+15.1%}{:7.0%}{:+17.1%}{:7.0%}".format(*figures)
        print(f"{source.name:28}{len(source.table.rows):5}{cells}")
    hybrid = next(source.table for source in sources if "hybrid" in source.name)
    for table, mode, measured in whole_runs(folder / "whole_models.csv", hybrid):
        modelled = predict(table, without[""], mode).run_ms
        print(f"{table.rows[1].op} on {mode.core_mask}: {measured} ms, modelled {modelled:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("board_data", type=Path)
    parser.add_argument("--write", action="store_true", help="replace the shipped profiles")
    parser.add_argument(
        "--onnx",
        action="append",
        default=[],
        metavar="NAME=FILE",
        help="the model of ppocrv4_det or ppocrv4_rec, which are left out without one",
    )
    parser.add_argument("--builds", type=Path, help="keep the rebuilt networks here, for reuse")
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=TARGETS)
    arguments = parser.parse_args()
    folder = arguments.board_data
    sources = [
        BoardTable(path.stem, parse_layer_table(path.read_text(encoding="utf-8")))
        for path in sorted((folder / "tables").glob("*.txt"))
    ]
    sources += [BoardTable(f"yolov8n-relu-{cores}core", relu_layers(cores)) for cores in (1, 3)]
    files = dict(pair.split("=", 1) for pair in arguments.onnx)
    names = [name for name, network in PUBLISHED.items() if network.graph or name in files]
    with tempfile.TemporaryDirectory() as scratch:
        builds, targets = arguments.builds or Path(scratch), {SHIPPED_TARGET, *arguments.targets}
        rebuilt = {target: rebuild(names, target, files, builds) for target in targets}
        unfitted = {target: rebuild(UNFITTED, target, {}, builds) for target in arguments.targets}
    families = {"", *(PUBLISHED[name].family for name in names)}  # "" leaves out nothing
    rk3588 = {
        family: fit_to(sources, rebuilt[SHIPPED_TARGET], folder, family)
        for family in families.union(source.family for source in sources)
    }
    report_layers(sources, folder, rk3588)
    for target in arguments.targets:
        without = rk3588
        if target != SHIPPED_TARGET:
            without = {f: fit_other_chip(rk3588[f], rebuilt[target], target, f) for f in families}
        shipped = replace(without[""], error=report_runs(rebuilt[target], target, without))
        for name, table in unfitted[target].items():
            published = UNFITTED[name].run_ms(target)
            error = predict(table, shipped, ONE_CORE).run_ms / published - 1
            print(f"{name + ', never fitted':28}{published:10.2f}{error:+9.1%}")
        if arguments.write:
            package = Path(__file__).parents[1] / "host" / "rkmix" / "cost"
            (package / f"{target}.json").write_bytes(profile_json(shipped))


if __name__ == "__main__":
    main()
