"""A server stops with status 0, whatever the order and timing of its signals."""

import itertools
import os
import signal
import subprocess
import sys
import time
import tomllib

import psutil
import pytest

from tests.support.checkpoints import ROOT
from tests.support.server import Server, is_gone, wait_for


def both_at_once(server):
    for number in (signal.SIGSTOP, signal.SIGINT, signal.SIGTERM, signal.SIGCONT):  # both are pending when it wakes
        server.process.send_signal(number)


def to_another_thread(server):
    """Where the kernel sends a signal while the main thread has one pending."""
    os.kill(max(thread.id for thread in psutil.Process(server.process.pid).threads()), signal.SIGINT)


def without_pause(server):
    deadline_s = time.monotonic() + 30
    for number in itertools.cycle((signal.SIGTERM, signal.SIGINT)):
        server.process.send_signal(number)
        if server.process.poll() is not None or time.monotonic() > deadline_s:
            return
        time.sleep(0.0005)


def assert_stops(server, send, ranks):
    send(server)
    assert server.process.wait(30) == 0, server.log
    assert "Traceback" not in server.log
    wait_for(lambda: all(map(is_gone, ranks)), timeout_s=30)


def test_while_the_command_is_being_imported(tiny_model):
    entry_point = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]["tfrank"]
    program = f"""
import os, pkgutil, signal, sys
def on_event(event, details):
    if event == "import" and details[0] == "typer":
        os.kill(os.getpid(), signal.SIGINT)
        os.kill(os.getpid(), signal.SIGTERM)
sys.addaudithook(on_event)
pkgutil.resolve_name({entry_point!r})()
"""
    command = [sys.executable, "-c", program, "launch", "--port", "0", "--model", tiny_model]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, "Traceback" in result.stderr) == (0, False), result.stderr


@pytest.mark.parametrize("send", [both_at_once, to_another_thread, without_pause])
def test_during_a_start(tiny_model, send):
    with Server("--model", tiny_model) as server:
        [rank] = wait_for(psutil.Process(server.process.pid).children)
        rank.suspend()  # so that the start can't finish
        assert_stops(server, send, [rank])


@pytest.mark.parametrize("send", [both_at_once, pytest.param(without_pause, marks=pytest.mark.thorough)])
def test_just_after_a_request(tiny_model, send):
    with Server("--model", tiny_model) as server:
        assert server.ready().http.post("/v1/completions", json={"prompt": "a", "max_tokens": 2}).is_success
        assert_stops(server, send, server.ranks)


@pytest.mark.thorough
def test_a_second_signal_ends_a_drain(tiny_model):
    with Server("--model", tiny_model, "--drain-s", 600) as server:
        server.ready().ranks[0].suspend()
        with server.http.stream("POST", "/v1/completions", json={"prompt": "a", "stream": True}):
            server.process.terminate()
            wait_for(lambda: server.http.get("/health").status_code == 503)
            assert_stops(server, to_another_thread, server.ranks)
