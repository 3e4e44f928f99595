"""Small aids for tests that drive a bench."""

import time

from rkmix.inputs.workload import HostTally
from rkmix.progress import Progress
from rkmix_agent.deploy_mode import DeployMode
from rkmix_agent.timing import TimingPlan

MODE = DeployMode()
PLAN = TimingPlan(warmup=1, samples_per_round=2, min_rounds=3, max_rounds=3)
FIRST_VALUE = HostTally(lambda name, outputs: outputs[0].flat[0])


def values(bench, model, samples, on_sample=None):
    """For `Lab.samples` on a timed stand-in: 0, 1, 2... times the model's gain."""
    return [int(each) for each in bench.evaluate(model, samples, FIRST_VALUE, MODE, on_sample)]


def until(condition, seconds=60):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, "the condition never came true"
        time.sleep(0.01)


class Notes(Progress):
    def __init__(self):
        self.text = ""

    def note(self, text):
        self.text += text + "\n"
