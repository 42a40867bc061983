"""tfrank launch."""

import gc
import logging
import os
import signal
import sys
import time
from typing import Annotated, Any, NoReturn

import typer

from tensorfold.cli import flags
from tensorfold.cli.flags import option
from tensorfold.cli.reporting import EXIT_FAILED, plain_errors
from tensorfold.engine.settings import DEFAULT_LANES, DEFAULT_MODEL, DEFAULT_PROMPT_SHARE, Settings
from tensorfold.errors import SettingsError, StartError

EXIT_STOPPED, EXIT_GAVE_UP = 0, 69
STOP_SIGNALS = signal.SIGINT, signal.SIGTERM

log = logging.getLogger("tensorfold")


def launch(
    invocation: typer.Context,
    model: flags.Model = DEFAULT_MODEL,
    revision: flags.Revision = None,
    chat_template: Annotated[str | None, option("FILE", "A Jinja template to use in place of the model's.")] = None,
    name: Annotated[str | None, option("ID", "The model id that clients see.  [default: --model]")] = None,
    tp: flags.Ranks = None,
    shares: flags.Shares = None,
    device: Annotated[str, option("auto|cpu|cuda", "The backend; auto takes the GPUs if there are any.")] = "auto",
    threads: Annotated[int | None, option("N", "CPU threads a rank.  [default: cores / ranks]")] = None,
    transport: Annotated[str, option("auto|shm|nccl|gloo", "How activations cross between ranks.")] = "auto",
    host: Annotated[str, option("ADDRESS", "Where to listen.")] = "127.0.0.1",
    port: Annotated[int, option("N", "The port; 0 takes any that is free.", min=0, max=65535)] = 8080,
    api_key: Annotated[str | None, option("KEY", "A key that clients must send.", envvar="TFRANK_API_KEY")] = None,
    context: flags.Context = None,
    parallel: flags.Parallel = DEFAULT_LANES,
    memory_gib: flags.MemoryGib = None,
    prompt_cache_gib: flags.PromptCacheGib = None,
    drafter: flags.Drafter = None,
    no_drafts: Annotated[bool, typer.Option("--no-drafts", help="No drafts of any kind.")] = False,
    prompt_share: Annotated[
        float, option("P", "The share of the time that a long prompt gets beside streams.")
    ] = DEFAULT_PROMPT_SHARE,
    chunk: Annotated[int | None, option("ROWS", "Prompt rows in a step.  [default: from the measured pace]")] = None,
    chunk_solo: Annotated[int | None, option("ROWS", "The same while nothing decodes.  [default: 2 chunks]")] = None,
    max_tokens: Annotated[int | None, option("N", "The default for requests.")] = None,
    temperature: Annotated[float | None, option("T", "The default for requests.")] = None,
    top_p: Annotated[float | None, option("P", "The default for requests.")] = None,
    top_k: Annotated[int | None, option("K", "The default for requests.")] = None,
) -> None:
    """Serve a model over an OpenAI-compatible API, until Ctrl-C.

    \b
    Examples:
      tfrank launch --tp 2
      tfrank launch --model HuggingFaceTB/SmolLM2-360M-Instruct --shares 2,1,1
    """
    _log_progress()
    with plain_errors():
        settings = flags.settings_of(invocation)
        if not (api_key or "").strip() and (api_key is not None or "TFRANK_API_KEY" in os.environ):
            raise SettingsError("--api-key or TFRANK_API_KEY is empty. Give a key, or leave both out.")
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
        gc.freeze()  # so that full collections don't stall a round walking all that start-up imported
        print(f"Ready in {time.monotonic() - started_s:.1f} s at {url} | {plan.describe()}", flush=True)
        leader.ended.wait()
        status, failure = EXIT_GAVE_UP, leader.failure
    except KeyboardInterrupt:
        status = EXIT_STOPPED
    except (StartError, OSError) as error:
        status, failure = EXIT_FAILED, str(error)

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


def _exit(status: int, failure: str | None) -> NoReturn:
    if failure is not None:
        log.error("Error: %s", failure)
    sys.stderr.flush()
    os._exit(status)  # a normal exit would wait for a download's threads
