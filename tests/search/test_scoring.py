import numpy as np
import pytest

from rkmix.evaluate.scoring import Scoring, jackknife
from rkmix.search.drop import paired_drop
from rkmix_agent.metrics.classification import TopK
from rkmix_agent.metrics.interface import Score
from tests.support import tiny


@pytest.mark.parametrize("overflowed", [np.nan, np.inf, -np.inf])
def test_a_score_that_is_not_finite_counts_as_none_in_an_interval(
    tmp_path, monkeypatch, overflowed
):
    workload = tiny.workload(tiny.classifier(tmp_path, samples=4))
    scoring, samples = Scoring.of(workload, tmp_path), workload.validation
    monkeypatch.setattr(TopK, "summarise", lambda _, tallies: Score(float(np.mean(tallies))))
    sound, broken = (jackknife(scoring, samples, [x, 80, 80, 80]) for x in (80, overflowed))
    assert broken == [0, 80, 0, 0, 0]
    drop = paired_drop(sound, broken, 4)
    assert drop.points == 80 and np.isfinite([drop.low, drop.high]).all()
