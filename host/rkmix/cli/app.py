"""The `rkmix` command."""

import importlib
import io
import pkgutil
import sys
from typing import Annotated

import typer

from rkmix.cli import commands
from rkmix.errors import RkmixError


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"rkmix {version('rkmix')}")
        raise typer.Exit


Version = Annotated[
    bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
]


def build_app() -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)

    @app.callback()
    def rkmix(version: Version = False) -> None:
        """Find the INT8/FP16 mix that keeps a model accurate and fast on a Rockchip NPU."""

    for module in pkgutil.iter_modules(commands.__path__):
        importlib.import_module(f"{commands.__name__}.{module.name}").register(app)
    return app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        build_app()(prog_name="rkmix")
    except RkmixError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    except OSError as error:
        print(f"error: {error}. Check the path, its permissions and free space.", file=sys.stderr)
        sys.exit(2)
