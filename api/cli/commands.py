"""The table of subcommands. Only the one that is asked for is imported."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.main import get_command

from trivium.cli.output import Output

COMMANDS = (
    "demo",
    "devices",
    "run",
    "explain",
    "bench",
    "profile",
    "tune",
    "verify",
    "selftest",
    "serve",
    "cache",
)
"""Each is the function of that name in the module of that name in this package. Its docstring is its help."""


def dispatch(arguments: list[str]) -> int:
    app = typer.Typer(add_completion=False, context_settings={"help_option_names": ["-h", "--help"]})
    app.callback()(_trivium)
    first = arguments[0] if arguments else None
    for name in (first,) if first in COMMANDS else () if first == "--version" else COMMANDS:
        app.command(name)(_with_groups(getattr(importlib.import_module(f"trivium.cli.{name}"), name)))
    try:
        # On Windows, a pin's glob must not be matched against files.
        get_command(app).main(arguments or ["--help"], "trivium", windows_expand_args=False)
    except SystemExit as end:
        return int(end.code or 0)
    return 0


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import distributions

        version = next((each.version for each in distributions(name="trivium")), "(not installed)")
        Output().write(f"trivium {version}")
        raise typer.Exit


def _trivium(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """Run one neural network across CPU, GPU and NPU: measured, verified and explained."""


def _with_groups(function: Callable[..., None]) -> Callable[..., None]:
    """Typer's form of a command: each parameter that is a dataclass is replaced by its fields."""
    groups: dict[str, tuple[Any, list[str]]] = {}
    flat: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(function, eval_str=True).parameters.items():
        group: Any = parameter.annotation
        members = [parameter]
        if isinstance(group, type) and dataclasses.is_dataclass(group):
            hints = inspect.get_annotations(group, eval_str=True)
            members = [
                parameter.replace(name=field.name, annotation=hints[field.name], default=field.default)
                for field in dataclasses.fields(group)
            ]
            groups[name] = group, [member.name for member in members]
        flat += [member.replace(kind=inspect.Parameter.KEYWORD_ONLY) for member in members]

    def command(**values: Any) -> None:
        built = {name: group(*map(values.pop, fields)) for name, (group, fields) in groups.items()}
        # Whatever a library prints must not mix with the command's own output.
        with contextlib.redirect_stdout(sys.stderr):
            function(**values, **built)

    command.__doc__ = function.__doc__
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    command.__signature__ = inspect.Signature(flat)  # pyright: ignore[reportFunctionMemberAccess]
    return command
