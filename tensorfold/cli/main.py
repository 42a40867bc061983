"""The tfrank command."""

from importlib import metadata
from typing import Annotated

import typer

from tensorfold.cli.launch import launch

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(launch)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"tfrank {metadata.version('tensorfold')}")
        raise typer.Exit


@app.callback()
def tfrank(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Serve one language model across several ranks, exactly and fast."""


def main() -> None:
    app(prog_name="tfrank")
