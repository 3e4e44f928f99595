"""What a user should know about a picked variant."""

from collections.abc import Iterator

from rkmix.cost import throughput
from rkmix.search.budget import Budget
from rkmix.search.front import Pick
from rkmix.store.records import OwnBuild, Trial
from rkmix.store.results import Figures, Results, precision_of
from rkmix_agent.deploy_mode import ALL_CORES
from rkmix_agent.layer_table import LayerTable
from rkmix_agent.tail import TIMED_MIN_SCORE

_NOTABLE_GAP = 1.0
_NAMES_SHOWN = 3
_MORE_SAMPLES, _NOTABLE_SAVING = (2, 5, 20, 100), 0.01
# A layer stands out with this share of the time, if that is also this many times an even share.
_SLOW_SHARE, _SLOW_FACTOR = 0.05, 6
_NOTABLE_SHARE = 0.2


def run_notes(results: Results, pick: Pick, budget: Budget) -> Iterator[str]:
    if not results.info.finished:
        yield "The search has not finished, so its best variant may be missing."
    if own := results.info.own_build:
        yield _own_build_note(own, results.figures(results.trials[pick.point.id]))
    yield from pick_notes(results, results.trials[pick.point.id], budget)
    for trial in results.requested():
        if trial.error:
            yield f"{trial.id} ({precision_of(trial)}) failed: {trial.error}."
    fp16 = results.baseline("fp16")
    # A loss that the simulator does not share is the board's, and has its own note below.
    seen = fp16 and (fp16.simulated or fp16.accuracy)
    if pick.misses and seen and seen.drop.low > _NOTABLE_GAP:
        yield (
            f"Plain FP16 loses {seen.drop.points:.2f} points too, so INT8 is not the only "
            "cause: either values overflow FP16, which `rkmix analyze` shows, or the toolkit "
            "mistranslates a layer, which ending the model earlier with model.outputs can find."
        )
    if pick.misses:
        yield from barred_notes(results, budget)
    for trial in () if pick.misses else results.front():
        if objection := results.objection(trial):
            yield f"{trial.id} is never picked by default: {objection}."
    for trial in results.complete:
        assert trial.accuracy
        if trial.simulated and abs(trial.accuracy.score - trial.simulated.score) > _NOTABLE_GAP:
            yield (
                f"{trial.id} scores {trial.accuracy.score:.2f} on the board and "
                f"{trial.simulated.score:.2f} in the simulator. The board decides."
            )


def _own_build_note(own: OwnBuild, pick: Figures) -> str:
    if not (own.accuracy and own.timing):
        return f"Your build {own.name} could not be measured: {own.error.rstrip('.')}."
    ms, lead = pick.latency_ms, pick.score - own.accuracy.score
    low, high, interval = lead, lead, ""
    if own.timed_with == pick.id and own.rival_timing:
        ms = own.rival_timing.total.p50
        if paired := own.rival_lead:
            low, high = paired.low, paired.high
            interval = f" [{low:+.2f}, {high:+.2f}]"
    change = ms / own.timing.total.p50 - 1
    gains = change < -_NOTABLE_SAVING or low > 0
    loses = change > _NOTABLE_SAVING or high < 0
    verdict = "beats" if gains else "does not beat"
    if gains and loses:
        verdict = "trades accuracy against time with"
    return " ".join(
        [
            f"{pick.id} {verdict} your build {own.name}: {change:+.0%} in time ({ms:.2f} against "
            f"{own.timing.total.p50:.2f} ms, {own.timing.source}), and {lead:+.2f} points"
            f"{interval} ({own.accuracy.source}).",
            *own.timing.warnings,
        ]
    )


def barred_notes(results: Results, budget: Budget) -> Iterator[str]:
    """Names each setting without which a variant would meet the budget."""
    barred: dict[str, str] = {}
    for trial in sorted(results.eligible, key=lambda trial: results.point(trial).cost_ms):
        judged = results.unless_ruined(results.judge(trial, budget), budget)
        if (objection := results.objection(trial)) and not judged.misses:
            barred.setdefault(objection, trial.id)
    for objection, name in barred.items():
        yield f"{name} would meet the budget, but {objection}."


def pick_notes(results: Results, trial: Trial, budget: Budget) -> Iterator[str]:
    assert trial.accuracy and trial.compiled and trial.prediction and trial.best_timing
    if results.info.batch > 1:
        yield f"Each latency is for a batch of {results.info.batch} samples."
    limit = budget.drop_limit
    yield from _evidence_notes(results, trial, budget)
    yield from _split_notes(results, trial, budget)
    if worst := ", ".join(trial.accuracy.worst_samples):
        how = (
            "It loses most"
            if trial.accuracy.worst_drops
            else "Its outputs are furthest from FP32's"
        )
        yield f"{how} on: {worst}."
    if test := trial.test:
        verdict = "" if limit is None or test.drop.points <= limit else " That is over the limit."
        yield (
            f"On the test set it scores {test.score:.2f} ({test.source}): a drop of "
            f"{test.drop.points:.2f} [{test.drop.low:.2f}, {test.drop.high:.2f}].{verdict}"
        )
    for name, (plain, own) in results.changed_dtypes(trial).items():
        yield (
            f"'{name}' is natively {own}, where plain INT8 has {plain}. Code that reads or writes "
            "raw buffers must follow; deploy.keep_io_dtypes = true forbids such variants."
        )
    if off_npu := trial.compiled.off_npu:
        more = f" and {len(off_npu) - _NAMES_SHOWN} more" if len(off_npu) > _NAMES_SHOWN else ""
        timing = trial.best_timing
        spent = (
            timing.cpu_layers_ms if timing.source == "measured" else trial.prediction.cpu_layers_ms
        )
        if spent > 0.02 * timing.total.p50 or trial.variant.base.placed:
            names = ", ".join(off_npu[:_NAMES_SHOWN]) + more
            price = f"; {spent:.2f} ms on the CPU ({timing.source})" if spent else ""
            yield f"Off the NPU: {names}{price}."
    if results.info.latency_source == "modelled" and not trial.prediction.calibrated:
        yield (
            f"Latencies are uncalibrated: there is no cost profile for {results.info.target}. "
            "`rkmix board calibrate` makes one."
        )
    yield from _throughput_notes(results, trial)
    yield from trial.best_timing.warnings
    yield from trial.sustained.warnings if trial.sustained else ()


def _throughput_notes(results: Results, trial: Trial) -> Iterator[str]:
    """Which core mask serves each aim."""
    row, cores = results.figures(trial), results.npu_cores
    if cores == 1 or not row.fps or ALL_CORES[cores] not in trial.mask_ms:
        return
    doubt = "" if trial.sustained else f", within {throughput.ERROR:.0%} given the latency"
    saved = 1 - trial.mask_ms[ALL_CORES[cores]] / trial.mask_ms["0"]
    yield (
        f"For throughput, give each of the {cores} cores a context: {row.fps:.0f} frames a second "
        f"({row.fps_source}{doubt}). For latency, core mask {ALL_CORES[cores]} takes {saved:.0%} "
        "less time than core mask 0 (modelled)."
    )


def _split_notes(results: Results, trial: Trial, budget: Budget) -> Iterator[str]:
    """How a split variant's time was counted, or what one would save beside a whole pick."""
    own = results.figures(trial)
    if trial.variant.heads:
        yield (
            f"Its outputs have the model zoo's layout. The latency counts {own.tail_ms:.2f} ms "
            f"({own.latency_source}) for decoding the boxes that score over {TIMED_MIN_SCORE}; "
            "tail.onnx decodes every box, and takes longer."
        )
    elif own.split:
        yield f"The latency counts {own.tail_ms:.2f} ms ({own.latency_source}) for tail.onnx."
    if results.split or trial.id != results.pick(budget).point.id:
        return
    if split := results.split_pick(budget):
        row = results.figures(split)
        saved = own.latency_ms - row.latency_ms
        gain = f"saves {saved:.2f} ms ({saved / own.latency_ms:.0%})"
        yield (
            f"Finishing on the CPU {gain if saved > 0 else 'is more accurate'}: {row.id} scores "
            f"{row.score:.2f} at {row.latency_ms:.2f} ms ({row.latency_source}), of which the CPU "
            f"takes {row.tail_ms:.2f}. `rkmix export --split` picks it."
        )


def _evidence_notes(results: Results, trial: Trial, budget: Budget) -> Iterator[str]:
    """What more samples would buy, if they bore out today's estimates."""
    if budget.drop_limit is None or trial.id != results.pick(budget).point.id:
        return
    own = results.point(trial)
    for factor in _MORE_SAMPLES:
        hoped = results.with_more_samples(factor).pick(budget)
        if not hoped.misses and hoped.point.cost_ms < own.cost_ms * (1 - _NOTABLE_SAVING):
            yield (
                f"{results.info.samples:,} samples call for a margin. About "
                f"{factor * results.info.samples:,} could confirm {hoped.point.id}, which takes "
                f"{1 - hoped.point.cost_ms / own.cost_ms:.0%} less time."
            )
            return


def slow_layer_notes(trial: Trial, compiled: LayerTable) -> Iterator[str]:
    """Names the few layers that take much of a variant's time, if there are such."""
    table, layer_ms, source = trial.layer_times(compiled)
    times, total = list(zip(table.rows, layer_ms, strict=True)), sum(layer_ms)
    least = total * max(_SLOW_SHARE, _SLOW_FACTOR / len(times))
    slow = sorted((each for each in times if each[1] > least), key=lambda each: -each[1])
    slow = slow[:_NAMES_SHOWN]
    if (spent := sum(ms for _, ms in slow)) > _NOTABLE_SHARE * total:
        names = ", ".join(f"{row.name or row.op} ({row.dtype}, {ms:.2f} ms)" for row, ms in slow)
        yield f"{spent / total:.0%} of the pick's time in layers ({source}) is spent in: {names}."
