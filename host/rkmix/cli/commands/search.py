from pathlib import Path
from typing import Annotated, Literal

import typer

from rkmix.cli.budget import with_budget
from rkmix.cli.console import JsonFlag, emit, live_progress
from rkmix.search.budget import Budget


def register(app: typer.Typer) -> None:
    @app.command()
    @with_budget
    def search(
        config: Annotated[Path, typer.Argument(help="An rkmix.toml.")],
        out: Annotated[Path, typer.Option(metavar="RUN", help="The run folder.")],
        board: Annotated[
            list[str] | None,
            typer.Option(
                metavar="NAME",
                help="A board or a tag; repeat for more. Default: an emulated board.",
            ),
        ] = None,
        budget: Budget | None = None,
        strategy: Annotated[
            Literal["cut", "optuna", "multilevel"] | None, typer.Option(help="Default: cut.")
        ] = None,
        objective: Annotated[
            Literal["latency", "transfer", "throughput"] | None,
            typer.Option(help="What accuracy is traded against. Default: latency."),
        ] = None,
        trials: Annotated[
            int | None, typer.Option(min=1, max=1000, help="How many variants to try.")
        ] = None,
        time_budget: Annotated[
            float | None,
            typer.Option(metavar="SECONDS", help="Return the best front so far after this long."),
        ] = None,
        profile: Annotated[
            str | None,
            typer.Option(metavar="NAME", help="Model latency with a calibrated board's profile."),
        ] = None,
        scheduler: Annotated[
            str | None,
            typer.Option(metavar="ADDRESS", help="Build and simulate on this Dask cluster."),
        ] = None,
        start_from: Annotated[
            Path | None, typer.Option(metavar="EXPORT", help="Try this export's choices first.")
        ] = None,
        as_json: JsonFlag = False,
    ) -> None:
        """Find the front of accuracy against latency. The same command resumes."""
        with live_progress() as progress:
            from rkmix.api.search import search
            from rkmix.report.front import render_search

            try:
                result = search(
                    config,
                    out,
                    boards=board or (),
                    budget=budget,
                    strategy=strategy,
                    objective=objective,
                    trials=trials,
                    time_budget=time_budget,
                    profile=profile,
                    scheduler=scheduler,
                    start_from=start_from,
                    progress=progress,
                )
            except KeyboardInterrupt:
                progress.note("Interrupted. Finished trials are saved; the same command resumes.")
                raise
        emit(result, as_json, render_search)
        raise typer.Exit(int(bool(result.misses)))
