"""Runs this export on the board's NPU, and prints the result as one JSON object a line."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
from PIL import Image

from rkmix.runner.check import check
from rkmix.runner.model import Model
from rkmix.runner.pictures import upright
from rkmix.runner.results import Boxes
from rkmix_agent.runtimes.interface import ModelError


def run(model: Model, options: argparse.Namespace) -> None:
    inputs, placement = model.prepare(options.files)
    outputs = model.infer(inputs)
    answer = model.decode(outputs, placement, options.min_score)
    if options.masks:
        if not (isinstance(answer, Boxes) and answer.detector.masks):
            raise ValueError("--masks needs a model that was scored by its detections' masks")
        Image.fromarray(answer.mask_numbers()).save(options.masks, "PNG")
    for row in answer.rows():
        print(json.dumps(row))
    if options.save:
        with options.save.open("wb") as file:
            np.savez(file, **model.finish(outputs))
    if options.draw:
        if placement is None:
            raise ValueError("--draw needs a picture as an input")
        with Image.open(next(f for f in options.files if f.suffix.lower() != ".npy")) as image:
            picture = upright(image, "RGB")
        answer.draw(picture)
        picture.save(options.draw)


def main(arguments: Sequence[str], folder: Path) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("files", nargs="*", type=Path, help="a picture or a .npy array for each input")
    add("--check", action="store_true", help="run the export's sample, and compare its outputs")
    add("--draw", type=Path, metavar="PICTURE", help="write the picture with the result on it")
    add("--masks", type=Path, metavar="PNG", help="write each pixel's detection, by its line")
    add("--save", type=Path, metavar="NPZ", help="write the outputs")
    add("--min-score", type=float, help="of a detection; usually 0.25")
    options = parser.parse_args(arguments)
    if bool(options.files) == options.check:
        parser.error("give either the input files or --check")
    written = {path.resolve() for path in (options.draw, options.masks, options.save) if path}
    if written.intersection(path.resolve() for path in options.files):
        parser.error("an input would be overwritten. Give the result another name")
    try:
        with closing(Model(folder)) as model:
            if options.check:
                return 0 if check(model) else 1
            run(model, options)
    except (OSError, ValueError, EOFError, Image.DecompressionBombError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except (ModelError, ImportError) as error:
        print(f"error: {error}\nREADME.md says what this export needs.", file=sys.stderr)
        return 3
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:], Path(__file__).resolve().parent))
