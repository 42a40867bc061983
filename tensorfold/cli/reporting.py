"""How commands print results and errors."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

import typer

from tensorfold.errors import SettingsError, TensorFoldError

EXIT_FAILED, EXIT_BAD_USAGE = 1, 2
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # the reader has had enough, and typer leaves quietly
        raise
    except (TensorFoldError, OSError) as error:
        typer.echo(printable(f"Error: {error}"), err=True)
        raise typer.Exit(EXIT_BAD_USAGE if isinstance(error, SettingsError) else EXIT_FAILED) from None


def print_json(report: dict[str, Any]) -> None:
    typer.echo(json.dumps(report, indent=2))


def printable(text: str) -> str:
    """Text from a model or a server, with nothing that a terminal would obey."""
    return _CONTROL_CHARACTERS.sub("", text)


def size_text(size_bytes: int) -> str:
    """In the hub's decimal units."""
    return f"{size_bytes / 1e9:,.1f} GB" if size_bytes >= 1e9 else f"{size_bytes / 1e6:.1f} MB"
