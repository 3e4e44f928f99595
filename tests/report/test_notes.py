from dataclasses import replace

import pytest

from rkmix.search.budget import Budget
from rkmix.store.notes import run_notes
from rkmix.store.results import Results
from tests.support.made_up_run import write_run


@pytest.mark.parametrize("simulator_loses_too", [True, False])
def test_fp16_is_blamed_only_for_a_loss_that_the_simulator_shares(tmp_path, simulator_loses_too):
    run, _ = write_run(tmp_path, list("abcdefg"), measured=True)
    int8, fp16 = (Results(run.info(), run.trials()).baseline(role) for role in ("int8", "fp16"))
    simulated = int8.accuracy if simulator_loses_too else fp16.accuracy
    fp16 = replace(fp16, accuracy=int8.accuracy, simulated=simulated)
    results, budget = Results(run.info(), [int8, fp16]), Budget()
    notes = " ".join(run_notes(results, results.pick(budget), budget))
    assert ("overflow FP16" in notes) == simulator_loses_too
    assert ("The board decides" in notes) != simulator_loses_too
