"""An export's programs for any workload, over the stand-in runtime and with no toolkit."""

import json
import os
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from pydantic_core import to_json

from rkmix.core.files import Blob, write_atomically
from rkmix.core.sessions import open_session
from rkmix.inputs.usage import describe_usage
from rkmix.runner.run import main
from rkmix.store.export import make_manifest
from rkmix.store.programs import program_files
from rkmix.store.results import Results
from rkmix.store.samples import Example
from rkmix.toolkit.compiled import TensorFormat
from tests.support.made_up_run import write_run
from tests.support.standin.board import CACHE, fake_rknn
from tests.support.tools import require, stop_without

_STRICT = "-O0 -Wall -Werror -fsanitize=undefined,bounds-strict -fno-sanitize-recover=all"


class Programs:
    """The NPU answers with the FP32 model's outputs for the first sample, or with `outputs`."""

    def __init__(self, workload, board, outputs=None, dtype="float16", **changes):
        self.workload, self.board, self.folder = workload, board, board.folder / "export"
        sample = workload.validation[0]
        if outputs is None:
            outputs = open_session(workload.model.path).run(None, workload.feed(sample))
        self.outputs = [each.astype(np.float32) for each in outputs]
        board.answer(self.outputs)
        self.folder.mkdir()
        kinds = [("int8" if x.dtype == "float32" else x.dtype, *x.shape) for x in workload.inputs]
        rknn = fake_rknn(self.folder / "model.rknn", kinds, [(dtype, *x.shape) for x in outputs])
        run, pick = write_run(board.folder / "run", list("abcdef"))
        results = Results(replace(run.info(), usage=describe_usage(workload)), run.trials())
        formats = tuple(
            TensorFormat(f"t{i}", x.shape, dtype, "", ()) for i, x in enumerate(outputs)
        )
        manifest = make_manifest(results, results.trials[pick], Blob.of(rknn))
        manifest = replace(manifest, outputs=formats, deploy=workload.config.deploy.mode, **changes)
        has_sample = workload.batch.size == 1 or not manifest.split
        example = Example(sample.arrays(), workload.batch.answer(outputs)) if has_sample else None
        files = program_files(manifest, example)
        for name, content in {**files, "manifest.json": to_json(manifest)}.items():
            write_atomically(self.folder / name, content)

    def python(self, capsys, *arguments):
        """In this process. Gives the exit code, stdout and stderr."""
        with pytest.MonkeyPatch.context() as patch:
            self.board.runtime(patch)  # puts the stand-in in place
            code = main([*map(str, arguments)], self.folder)
        return code, *capsys.readouterr()

    def c(self, *arguments):
        require("make", "gcc")
        library = self.board.library.parent
        options = [f"CFLAGS={_STRICT}", f"LDFLAGS=-L{library} -Wl,-rpath,{library}"]
        if (self.folder / "c/tail.c").exists():
            options.append(f"ONNXRUNTIME={CACHE / 'onnxruntime'}")
            if not (CACHE / "onnxruntime").exists():
                stop_without("onnxruntime's C library")
        subprocess.run(["make", "-s", "-C", self.folder / "c", *options], check=True)
        return self.command(self.folder / "c/run", *arguments)

    def command(self, *words):
        environment = {**os.environ, **self.board.environment, "PYTHONPATH": ""}
        done = subprocess.run(words, env=environment, cwd="/", capture_output=True, text=True)
        return done.returncode, done.stdout, done.stderr

    def rows(self, capsys, *arguments):
        """What the script prints, once the C program has printed the same."""
        printed = []
        for code, out, errors in (self.python(capsys, *arguments), self.c(*arguments)):
            assert code == 0, errors
            printed.append([json.loads(line) for line in out.splitlines()])
        for ours, theirs in zip(*printed, strict=True):
            assert list(ours) == list(theirs)
            for key, value in ours.items():
                if key in ("name", "output"):
                    assert value == theirs[key] or key == "output"
                else:
                    np.testing.assert_allclose(theirs[key], value, rtol=1e-4, atol=1e-3)
        return printed[0]
