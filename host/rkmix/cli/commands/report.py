from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text

from rkmix.cli.budget import with_budget
from rkmix.cli.console import JsonFlag, emit
from rkmix.search.budget import Budget


def register(app: typer.Typer) -> None:
    @app.command()
    @with_budget
    def report(
        run: Annotated[
            Path, typer.Argument(help="A folder that `rkmix search` or `rkmix analyze` wrote.")
        ],
        out: Annotated[
            Path | None,
            typer.Option(metavar="PATH", help="An .html file, or a folder. Default: in RUN."),
        ] = None,
        analysis: Annotated[
            Path | None, typer.Option(metavar="DIR", help="Also show this `rkmix analyze` result.")
        ] = None,
        budget: Budget | None = None,
        as_json: JsonFlag = False,
    ) -> None:
        """Write one offline HTML page, and the trials as CSV and JSON. With no budget it uses the
        search's."""
        from rkmix.api.report import report

        result = report(run, out, budget=budget, analysis=analysis)
        written = filter(None, (result.path, result.trials_csv, result.trials_json))
        emit(result, as_json, lambda _: Text("\n".join(f"Wrote {path}" for path in written)))
