"""The options by which commands pick a variant."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

import typer

from rkmix.search.budget import Budget


def _limit(flag: str, unit: str, text: str) -> object:
    return typer.Option(flag, metavar=unit, help=text, rich_help_panel="Budget", show_default=False)


MaxLatency = Annotated[
    float | None,
    _limit("--max-latency", "MS", "Pick the most accurate variant under this, end to end."),
]
MaxDrop = Annotated[
    float | None,
    _limit(
        "--max-drop",
        "POINTS",
        "Pick the fastest variant within this of FP32. With no budget it is 1.",
    ),
]
Split = Annotated[
    bool, typer.Option("--split", help="Allow a variant whose last part runs on the CPU.")
]


def _budget(
    max_latency: MaxLatency = None,
    min_fps: Annotated[
        float | None,
        _limit("--min-fps", "N", "Frames a second to reach, with one context on each NPU core."),
    ] = None,
    max_drop: MaxDrop = None,
    max_class_drop: Annotated[
        float | None, _limit("--max-class-drop", "POINTS", "No class may lose more than this.")
    ] = None,
    max_memory: Annotated[
        float | None, _limit("--max-memory", "MB", "Weights and working memory.")
    ] = None,
    max_energy: Annotated[
        float | None,
        _limit("--max-energy", "MJ", "Millijoules an inference; needs a power sensor."),
    ] = None,
    confident: Annotated[
        bool, _limit("--confident", "", "Judge a drop by its interval's upper end.")
    ] = False,
) -> Budget | None:
    budget = Budget(
        max_latency, max_drop, max_class_drop, max_memory, max_energy, confident, min_fps
    )
    return None if budget == Budget() else budget


def with_budget(command: Callable[..., None]) -> Callable[..., None]:
    """Offers an option for each limit, and passes them as `budget`: None if none is given."""
    limits = inspect.signature(_budget).parameters
    own = [each for each in inspect.signature(command).parameters.values() if each.name != "budget"]

    @wraps(command)
    def run(**options: Any) -> None:
        budget = _budget(**{name: options.pop(name) for name in limits})
        command(budget=budget, **options)

    # Typer reads a command's options from these two.
    parameters = [*own, *limits.values()]
    run.__dict__["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run
