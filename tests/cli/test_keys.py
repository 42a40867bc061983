"""The owner's token, and the API key that a launch makes when it listens beyond loopback."""

import contextlib
import os
import shutil
import socket
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from typer.testing import CliRunner

from tensorfold.cli import keys
from tensorfold.cli.main import app
from tests.support.server import TFRANK, Server, free_port, wait_for


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def server(tiny_model, home):
    shutil.copytree(tiny_model, home / "hub/models--tiny--spare/snapshots" / ("0" * 40))
    variables = {"XDG_STATE_HOME": str(home), "HF_HUB_CACHE": str(home / "hub")}
    with Server("--model", tiny_model, "--host", "0.0.0.0", env=os.environ | variables) as server:
        server.local_url = server.ready().url.replace("0.0.0.0", "127.0.0.1")
        yield server


def test_a_server_on_the_network_makes_a_key_and_keeps_it_and_the_token_private(server, home):
    assert httpx.get(f"{server.local_url}/v1/models").status_code == 401
    assert server.http.get("/v1/models").is_success
    assert f" {server.local_url}/#owner={server.owner_token}\n" in server.log
    for name, secret in (("api-key", server.api_key), ("owner-token", server.owner_token)):
        path = home / "tensorfold" / name
        assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == (f"{secret}\n", 0o600)
        assert secret not in server.http.get("/console/state").text
        assert secret not in str(server.ranks[0].environ())


def test_only_the_owner_changes_anything(server, home):
    body, folder = {"model": "tiny/spare", "id": "none"}, home / "hub/models--tiny--spare"
    for action in ("models/delete", "models/delete/", "models/switch", "models/update", "models/check", "cancel"):
        refusal = server.http.post(f"/console/{action}", json=body, follow_redirects=True)
        assert (refusal.status_code, folder.exists()) == (403, True)
        assert str(home / "tensorfold/owner-token") in refusal.json()["error"]["message"]
    assert server.http.post("/v1/embeddings").status_code == 404
    assert server.owner.post("/console/models/delete", json=body).is_success
    assert not folder.exists()


def test_commands_on_the_same_host_find_the_key(server, home):
    arguments = ["chat", server.local_url, "--max-tokens", "2"]
    result = CliRunner().invoke(app, arguments, input="Hello\n", env={"XDG_STATE_HOME": str(home)})
    assert result.exit_code == 0, result.output


def test_the_kept_key_goes_to_no_other_server(server, home, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(home))
    port = httpx.URL(server.url).port
    assert keys.kept_key_for(f"localhost:{port}/v1") == keys.kept_key_for(server.url) == server.api_key
    with socket.create_server(("127.0.0.1", 0)) as tunnel:
        others = f"other.example:{port}", f"127.0.0.1:{tunnel.getsockname()[1]}", f"127.0.0.1:{free_port()}", "[:x"
        assert [keys.kept_key_for(url) for url in others] == [None] * 4
    as_another_user_sees_them = [each._replace(pid=None) for each in psutil.net_connections("tcp")]
    monkeypatch.setattr(psutil, "net_connections", lambda kind: as_another_user_sees_them)
    assert keys.kept_key_for(server.local_url) is None


@contextlib.contextmanager
def starting(variables, *flags):
    """Yields a function that posts to the owner's route. The guards stand long before the model is ready."""

    def status_with(key):
        with contextlib.suppress(httpx.TransportError):
            headers = {"Authorization": f"Bearer {key}"}
            return httpx.post(f"http://127.0.0.1:{port}/console/owner", headers=headers, timeout=60).status_code

    port = free_port()
    stalled = "--hosts", "nowhere", "--ssh", "sh -c 'cat >/dev/null'"
    with Server("--host", "0.0.0.0", *stalled, *flags, port=port, env=os.environ | variables) as server:
        wait_for(lambda: status_with("none"))
        yield server, status_with


def test_another_launch_has_the_same_key_and_token_and_prints_the_key_before_it_is_ready(server, home):
    with starting({"XDG_STATE_HOME": str(home)}) as (other, status_with):
        assert [status_with(key) for key in ("none", server.api_key, server.owner_token)] == [401, 403, 200]
        wait_for(lambda: f"API key: {server.api_key} " in other.log, timeout_s=10)


def test_a_given_token_replaces_the_kept_one_and_reaches_no_child(server, home):
    variables = {"XDG_STATE_HOME": str(home), "TFRANK_OWNER_TOKEN": " my-crown\n"}
    with starting(variables, "--no-api-key") as (other, status_with):
        assert [status_with(key) for key in ("none", server.owner_token, "my-crown")] == [403, 403, 200]
        [child] = wait_for(psutil.Process(other.process.pid).children)
        assert "TFRANK_OWNER_TOKEN" not in child.environ()


def test_launches_at_one_moment_agree_and_a_copied_file_is_made_private(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "new/state"))
    with ThreadPoolExecutor(8) as pool:
        [(_, path)] = set(pool.map(keys.make_or_reuse_key, [keys.API_KEY_FILE] * 8))
    path.write_text("\ufeffmy own\r\n")
    path.chmod(0o644)
    assert keys.make_or_reuse_key(keys.API_KEY_FILE) == ("my own", path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_file_of_another_users_is_not_trusted(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    theirs = keys.make_or_reuse_key(keys.OWNER_TOKEN_FILE)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    ours = keys.make_or_reuse_key(keys.OWNER_TOKEN_FILE)
    assert (ours.path, ours.value == theirs.value) == (None, False)


@pytest.mark.thorough
def test_with_nowhere_to_keep_them_they_last_for_the_run(tiny_model):
    with Server("--model", tiny_model, "--host", "0.0.0.0", env=os.environ | {"XDG_STATE_HOME": os.devnull}) as server:
        assert "(for this run)" in server.ready().log
        assert "the console link" in server.http.post("/console/owner").json()["error"]["message"]
        assert server.owner.post("/console/owner").is_success


@pytest.mark.parametrize(
    ("token", "flags", "status", "named"),
    [
        (" ", [], 2, "TFRANK_OWNER_TOKEN is empty"),
        ("crown", ["--api-key", "sesame", "--no-api-key"], 2, "contradicts"),
        ("crown", ["--api-key", "crown"], 1, "also the owner's token"),
    ],
)
def test_keys_that_would_guard_nothing_are_refused(token, flags, status, named):
    command, environment = [TFRANK, "launch", "--port", "0", *flags], os.environ | {"TFRANK_OWNER_TOKEN": token}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert (result.returncode, named in result.stderr) == (status, True)
