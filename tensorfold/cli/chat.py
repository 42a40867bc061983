"""tfrank chat."""

import contextlib
import io
import math
import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from tensorfold.cli import flags
from tensorfold.cli.flags import option
from tensorfold.cli.reporting import EXIT_FAILED, plain_errors

FENCE = '"""'


def chat(
    url: flags.Url = flags.DEFAULT_URL,
    api_key: flags.ClientKey = None,
    system: Annotated[str | None, option("TEXT", "A system prompt.")] = None,
    model: Annotated[str | None, option("ID", "The model to ask for.  [default: the first listed]")] = None,
    temperature: Annotated[float | None, option("T", "0 is greedy.  [default: the server's]", min=0)] = None,
    max_tokens: Annotated[int | None, option("N", "The longest reply.  [default: the server's]", min=1)] = None,
) -> None:
    """Chat with a running server. Ctrl-C stops a reply, Ctrl-D leaves, and /help lists the rest.

    \b
    Examples:
      tfrank chat
      tfrank chat http://spark-a:8080 --system "Answer in one sentence."
      echo "Name three rivers." | tfrank chat --temperature 0
    """
    from tensorfold.cli.conversation import Conversation
    from tensorfold.probe.client import Client

    if temperature is not None and not math.isfinite(temperature):
        raise typer.BadParameter("it must be a finite number", param_hint="--temperature")
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    is_typed = sys.stdin.isatty()
    with plain_errors():
        client = Client(url, api_key, model)
        fields = {"temperature": temperature, "max_tokens": max_tokens}
        conversation = Conversation(client, system, {key: value for key, value in fields.items() if value is not None})
        if is_typed:
            with contextlib.suppress(ImportError):
                import readline  # noqa: F401  (which gives input() editing and recall)
            conversation.greet()
        while not conversation.has_ended:
            try:
                conversation.take(*_next_entry(_typed_lines() if is_typed else iter(sys.stdin)))
            except EOFError:
                break
            except KeyboardInterrupt:
                if not is_typed:
                    raise
                typer.echo(err=True)
            if conversation.has_failed and not is_typed:  # the lines that follow count on the one that failed
                raise typer.Exit(EXIT_FAILED)


def _typed_lines() -> Iterator[str]:
    prompt = ">>> "
    while True:
        try:
            if sys.stdout.isatty():
                yield input(prompt)
            else:
                typer.echo(prompt, nl=False, err=True)
                yield input()
        except EOFError:
            typer.echo(err=True)
            return
        prompt = "... "


def _next_entry(lines: Iterator[str]) -> tuple[str, bool]:
    """One line, or all up to a closing fence or the end, and whether it was fenced."""
    first = next(lines, None)
    if first is None:
        raise EOFError
    if first.strip() != FENCE:
        return first.strip(), False
    fenced = []
    for line in lines:
        if line.strip() == FENCE:
            break
        fenced.append(line.rstrip("\r\n"))
    return "\n".join(fenced), True
