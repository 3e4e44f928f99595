"""The known model as a real recipe, built by any `Builders`."""

import os
import time
from dataclasses import dataclass

from rkmix.bench import known_model
from rkmix.core.files import Artifact, Blob
from rkmix.inputs.workload import HostTally
from rkmix.toolkit.steps import RECIPE_FILES, RKNN_FILE, BuildRecipe, Calibrate

KNOWN_ERROR = HostTally(lambda _, outputs: abs(outputs[0] - known_model.known_output()).max())


def build_known(builders, folder):
    model, sample = Blob.store(known_model.known_onnx(), folder), known_model.known_sample(folder)
    job = Calibrate(model, (known_model.INPUT,), (sample,))
    products = builders.submit(job, folder).result().products
    recipe = {role: products[name] for role, name in RECIPE_FILES.items()}
    built = builders.submit(BuildRecipe(recipe), folder).result()
    return Artifact(built.products[RKNN_FILE], {**recipe, "layers": built.log})


@dataclass(frozen=True)
class StallsOnce(BuildRecipe):
    """Its first attempt hangs, having made a file named by the pid of its builder's parent."""

    markers: object = None

    def run(self):
        if not any(self.markers.iterdir()):
            (self.markers / str(os.getppid())).touch()
            time.sleep(3600)
        super().run()
