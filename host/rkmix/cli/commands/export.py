from pathlib import Path
from typing import Annotated

import typer

from rkmix.cli.budget import Split, with_budget
from rkmix.cli.console import JsonFlag, emit
from rkmix.search.budget import Budget


def register(app: typer.Typer) -> None:
    @app.command()
    @with_budget
    def export(
        run: Annotated[Path, typer.Argument(help="A folder that `rkmix search` wrote.")],
        out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write the model.")],
        budget: Budget | None = None,
        variant: Annotated[
            str | None, typer.Option(metavar="ID", help="Export this variant, or int8 or fp16.")
        ] = None,
        split: Split = False,
        as_json: JsonFlag = False,
    ) -> None:
        """Pick a variant, and write its .rknn, recipe and manifest. With no budget it uses the
        search's."""
        from rkmix.api.export import export
        from rkmix.report.front import render_export

        result = export(run, out, budget=budget, variant=variant, split=split)
        emit(result, as_json, render_export)
        raise typer.Exit(int(bool(result.misses)))
