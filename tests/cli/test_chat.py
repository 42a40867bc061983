"""tfrank chat: against a scripted server for what a model can't be made to say, and against a real one."""

import json
import os
import pty
import select
import signal
import subprocess
import threading
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from tensorfold.cli.main import app
from tensorfold.cli.reporting import printable
from tests.support.hub import serving
from tests.support.server import TFRANK, Server, free_port, wait_for

CONTROLS = "a\x1b]0;title\x07\x9b2J\r\x08\x85\u2028b\tc"


@pytest.fixture
def scripted():
    """It replies "re: QUESTION", but for the questions that it knows."""
    heard, hung_up = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def start(self, status, body=None):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode() if body else b"")

        def send(self, finish_reason=None, **delta):
            chunk = {"choices": [{"delta": delta, "finish_reason": finish_reason}]}
            self.wfile.write(f"data: {json.dumps(chunk, ensure_ascii=False)}\n\n".encode())

        def do_GET(self):
            self.start(200, {"data": [{"id": "scripted"}]})

        def do_POST(self):
            messages = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"]
            heard.append([message["content"] for message in messages])
            question = heard[-1][-1]
            if question == "refuse":
                return self.start(400, {"error": {"message": "Too\x07 long.", "code": "context_length_exceeded"}})
            self.start(200)
            if question == "think":
                self.send(reasoning_content="hm\x07m")
            self.send(content=CONTROLS if question == "controls" else f"re: {question}")
            if question == "hang":
                self.rfile.read()
                hung_up.set()
            elif question != "break":
                self.send("stop")

        def log_message(self, *arguments):
            pass

    with serving(Handler) as url:
        yield SimpleNamespace(url=url, heard=heard, hung_up=hung_up)


def piped(text, *words, **options):
    return CliRunner().invoke(app, ["chat", *map(str, words)], input=text, catch_exceptions=False, **options)


def test_piped_lines_are_turns_and_commands(scripted):
    lines = 'a\n\n/etc/b c\n/retry\n/undo\n/system new\n"""\n/exit\n  d\n"""\n/clear\n/system\ne\n/exit\nf\n'
    result = piped(lines, scripted.url, "--system", "old")
    assert (result.exit_code, result.stderr) == (0, "")
    assert result.stdout.startswith("re: a\nre: /etc/b c\n")
    second = ["old", "a", "re: a", "/etc/b c"]
    assert scripted.heard == [["old", "a"], second, second, ["new", "a", "re: a", "/exit\n  d"], ["e"]]


def test_only_the_answer_goes_to_standard_output_and_no_control_character_does(scripted):
    result = piped(b"think\ncontrols\n\xff", scripted.url)
    assert result.stdout_bytes.decode() == "re: think\na]0;title2J\u2028b\tc\nre: \ufffd\n"
    assert result.stderr == "hmm\n"


@pytest.mark.parametrize(
    ("line", "named"),
    [("refuse", "400: Too long."), ("break", "before the reply's end"), ("/undo", "nothing to"), ("/hlep", "/help")],
)
def test_a_failure_ends_a_piped_chat(line, named, scripted):
    result = piped(f"{line}\nnext\n", scripted.url)
    assert (result.exit_code, named in result.stderr, "next" in result.stdout) == (1, True, False)


def test_at_a_terminal(scripted):
    keyboard, terminal = pty.openpty()
    screen = bytearray()

    def expect(text):
        def has_appeared():
            if select.select([keyboard], [], [], 0)[0]:
                screen.extend(os.read(keyboard, 4096))
            return text in screen

        wait_for(has_appeared, timeout_s=30)
        del screen[: screen.index(text) + len(text)]

    def enter(keys, *expected):
        expect(b">>> ")
        os.write(keyboard, keys)
        for text in expected:
            expect(text)

    process = subprocess.Popen([TFRANK, "chat", scripted.url], stdin=terminal, stdout=terminal, stderr=terminal)
    try:
        enter(b"think\n", b"\x1b[2mhmm\x1b[0m\r\nre: think")
        enter(b"refuse\n", b"not kept. /undo or /clear")
        enter(b"hang\n", b"re: hang")  # which shows that it streams
        process.send_signal(signal.SIGINT)
        assert scripted.hung_up.wait(30)
        enter(b"last\n", b"re: last")
        enter(b"\x04")
        assert process.wait(30) == 0
    finally:
        process.kill()
        process.wait()
        os.close(keyboard)
        os.close(terminal)
    assert scripted.heard[-1] == ["think", "re: think", "hang", "re: hang", "last"]


def test_with_a_real_server(tiny_model):
    with Server("--model", tiny_model, "--context", 256, api_key="secret") as server:
        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
        reply = server.ready().openai.chat.completions.create(model="a", messages=messages, temperature=0, max_tokens=8)
        flags = server.url, "--system", "Be brief.", "--temperature", 0, "--max-tokens", 8
        result = piped("Hello\n" + "word " * 300, *flags, env={"TFRANK_API_KEY": "secret"})
        assert result.stdout.strip() == printable(reply.choices[0].message.content).strip() != ""
        assert (result.exit_code, "/undo or /clear makes room" in result.stderr) == (1, True)
        assert "--api-key" in piped("Hello", server.url).stderr
    result = piped("Hello", f"127.0.0.1:{free_port()}")
    assert (result.exit_code, "Check the URL" in result.stderr) == (1, True)
