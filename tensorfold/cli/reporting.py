"""How commands print results and errors."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import typer

from tensorfold.errors import SettingsError, TensorFoldError

EXIT_FAILED, EXIT_BAD_USAGE = 1, 2


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except (TensorFoldError, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(EXIT_BAD_USAGE if isinstance(error, SettingsError) else EXIT_FAILED) from None


def print_json(report: dict[str, Any]) -> None:
    typer.echo(json.dumps(report, indent=2))
