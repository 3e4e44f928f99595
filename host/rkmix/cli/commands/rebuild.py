"""`rkmix rebuild`"""

from pathlib import Path
from typing import Annotated

import typer

from rkmix.cli.budget import with_budget
from rkmix.cli.commands.init import numbers
from rkmix.cli.console import JsonFlag, emit, live_progress
from rkmix.search.budget import Budget


def register(app: typer.Typer) -> None:
    app.command()(with_budget(rebuild))


def rebuild(
    export: Annotated[Path, typer.Argument(help="A folder that `rkmix export` wrote.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write the new export.")],
    model: Annotated[str | None, typer.Option(metavar="FILE", help="The new weights.")] = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(help="Such as 4,3,320,320, with the batch first; once for each input."),
    ] = None,
    target: Annotated[str | None, typer.Option(metavar="CHIP", help="Another chip.")] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A config in place of the export's own.")
    ] = None,
    board: Annotated[list[str] | None, typer.Option(help="A board's name or tag.")] = None,
    profile: Annotated[
        str | None, typer.Option(metavar="NAME", help="Model latency with this board's costs.")
    ] = None,
    budget: Budget | None = None,
    as_json: JsonFlag = False,
) -> None:
    """Apply an export's choices to new weights, another shape or another chip, with no search.

    With no budget it uses the export's. It exits 1 if the old choices miss it.
    """
    from rkmix.api.rebuild import rebuild as run_rebuild
    from rkmix.report.rebuild import render_rebuild

    with live_progress() as progress:
        result = run_rebuild(
            export,
            out,
            model=model,
            shapes=[numbers(each, int, "--shape") for each in shape or ()],
            target=target,
            config=config,
            boards=board or (),
            budget=budget,
            profile=profile,
            progress=progress,
        )
    emit(result, as_json, render_rebuild)
    raise typer.Exit(int(bool(result.misses)))
