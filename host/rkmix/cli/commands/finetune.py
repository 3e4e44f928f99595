from pathlib import Path
from typing import Annotated, Literal

import typer

from rkmix.cli.budget import Split, with_budget
from rkmix.cli.console import JsonFlag, emit, live_progress
from rkmix.search.budget import Budget


def register(app: typer.Typer) -> None:
    @app.command()
    @with_budget
    def finetune(
        run: Annotated[Path, typer.Argument(help="A folder that `rkmix search` wrote.")],
        out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write the export.")],
        budget: Budget | None = None,
        variant: Annotated[
            str | None, typer.Option(metavar="ID", help="Tune this variant, or int8.")
        ] = None,
        split: Split = False,
        board: Annotated[
            list[str] | None,
            typer.Option(metavar="NAME", help="A board or a tag, if the search used boards."),
        ] = None,
        data: Annotated[
            Path | None,
            typer.Option(metavar="DIR", help="Samples to train on. Default: the calibration set."),
        ] = None,
        loss: Annotated[
            Literal["distil", "cross-entropy"] | None,
            typer.Option(help="Default: distil from the FP32 model, which needs no labels."),
        ] = None,
        labels: Annotated[
            Path | None,
            typer.Option(metavar="FILE", help="The training samples' classes, for cross-entropy."),
        ] = None,
        target_drop: Annotated[
            float | None,
            typer.Option(metavar="POINTS", help="Stop once held-out samples lose no more."),
        ] = None,
        time_limit: Annotated[
            float, typer.Option(metavar="SECONDS", help="Train this long, over all resumptions.")
        ] = 600,
        steps: Annotated[
            int | None, typer.Option(help="Train this many steps, for a result that repeats.")
        ] = None,
        as_json: JsonFlag = False,
    ) -> None:
        """Train a variant under INT8 rounding, and export it. The same command resumes."""
        with live_progress() as progress:
            from rkmix.api.finetune import finetune
            from rkmix.report.finetune import render_finetune

            try:
                result = finetune(
                    run,
                    out,
                    budget=budget,
                    variant=variant,
                    split=split,
                    boards=board or (),
                    data=data,
                    loss=loss,
                    labels=labels,
                    target_drop=target_drop,
                    time_limit=time_limit,
                    steps=steps,
                    progress=progress,
                )
            except KeyboardInterrupt:
                progress.note("Interrupted. Any training is saved; the same command resumes.")
                raise
        emit(result, as_json, render_finetune)
        raise typer.Exit(int(bool(result.misses)))
