"""tfrank launch."""

import logging
import os
import signal
import sys
import time
from typing import Annotated, Any, NoReturn

import typer

from tensorfold.engine.settings import DEFAULT_LANES, DEFAULT_MODEL, Settings
from tensorfold.errors import SettingsError, StartError

EXIT_STOPPED, EXIT_FAILED_START, EXIT_BAD_USAGE, EXIT_GAVE_UP = 0, 1, 2, 69
STOP_SIGNALS = signal.SIGINT, signal.SIGTERM

log = logging.getLogger("tensorfold")


def _option(metavar: str, description: str, **more: Any) -> Any:
    return typer.Option(metavar=metavar, help=description, **more)


def launch(
    invocation: typer.Context,
    model: Annotated[str, _option("ID|FOLDER", "A hub id, or a folder with safetensors weights.")] = DEFAULT_MODEL,
    revision: Annotated[str | None, _option("REV", "The hub branch, tag or commit.")] = None,
    chat_template: Annotated[str | None, _option("FILE", "A Jinja template to use in place of the model's.")] = None,
    name: Annotated[str | None, _option("ID", "The model id that clients see.  [default: --model]")] = None,
    tp: Annotated[int | None, _option("N", "Ranks to split the model across.  [default: 1]")] = None,
    shares: Annotated[str | None, _option("2,1,1", "The ranks' relative sizes.  [default: even]")] = None,
    device: Annotated[str, _option("auto|cpu", "The backend.")] = "auto",
    threads: Annotated[int | None, _option("N", "CPU threads a rank.  [default: cores / ranks]")] = None,
    transport: Annotated[str, _option("auto|shm", "How activations cross between ranks.")] = "auto",
    host: Annotated[str, _option("ADDRESS", "Where to listen.")] = "127.0.0.1",
    port: Annotated[int, _option("N", "The port; 0 takes any that is free.", min=0, max=65535)] = 8080,
    api_key: Annotated[str | None, _option("KEY", "A key that clients must send.", envvar="TFRANK_API_KEY")] = None,
    context: Annotated[int | None, _option("N", "The window in tokens.  [default: the model's, cut to fit]")] = None,
    parallel: Annotated[int, _option("N", "Lanes: requests that run at once.")] = DEFAULT_LANES,
    memory_gib: Annotated[float | None, _option("G", "Room for pages on each rank.  [default: measured]")] = None,
    chunk: Annotated[int | None, _option("ROWS", "Prompt rows in a step.  [default: from the measured pace]")] = None,
    chunk_solo: Annotated[int | None, _option("ROWS", "The same while nothing decodes.  [default: 2 chunks]")] = None,
    max_tokens: Annotated[int | None, _option("N", "The default for requests.")] = None,
    temperature: Annotated[float | None, _option("T", "The default for requests.")] = None,
    top_p: Annotated[float | None, _option("P", "The default for requests.")] = None,
    top_k: Annotated[int | None, _option("K", "The default for requests.")] = None,
) -> None:
    """Serve a model over an OpenAI-compatible API, until Ctrl-C.

    \b
    Examples:
      tfrank launch --tp 2
      tfrank launch --model HuggingFaceTB/SmolLM2-360M-Instruct --shares 2,1,1
    """
    _log_progress()
    try:
        settings = Settings.read({field: invocation.params[field] for field in Settings.__struct_fields__})
        if api_key is not None and not api_key.strip():
            raise SettingsError("--api-key is empty. Give a key, or leave the flag out.")
    except SettingsError as error:
        _exit(EXIT_BAD_USAGE, str(error))
    _serve(settings, host, port, api_key and api_key.strip())


def _serve(settings: Settings, host: str, port: int, api_key: str | None) -> NoReturn:
    started_s = time.monotonic()
    leader = server = failure = None
    try:
        _on_stop_signals(signal.default_int_handler)
        # Imported late, so that --help is quick and Ctrl-C is already ours.
        from tensorfold.api.app import build_app
        from tensorfold.api.server import HttpServer, listen, url_of
        from tensorfold.engine.leader import Leader

        listener = listen(host, port)
        url = url_of(listener)
        leader = Leader(settings)
        server = HttpServer(build_app(leader, api_key), listener)  # /health says 503 until the model is ready
        plan = leader.wait_until_ready().plan
        print(f"Ready in {time.monotonic() - started_s:.1f} s at {url} | {plan.describe()}", flush=True)
        leader.ended.wait()
        status, failure = EXIT_GAVE_UP, leader.failure
    except KeyboardInterrupt:
        status = EXIT_STOPPED
    except (StartError, OSError) as error:
        status, failure = EXIT_FAILED_START, str(error)

    _on_stop_signals(signal.SIG_IGN)  # what is left takes a few seconds at most
    if leader is not None:
        leader.close()
    if server is not None:
        server.stop()
    _exit(status, failure)


def _on_stop_signals(handler: Any) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, handler)


def _log_progress() -> None:
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")


def _exit(status: int, failure: str | None) -> NoReturn:
    if failure is not None:
        log.error("Error: %s", failure)
    sys.stderr.flush()
    os._exit(status)  # a normal exit would wait for a download's threads
