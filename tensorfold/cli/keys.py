"""The API key and the owner's token: given by the user, or made once and kept in files that only the user reads."""

import contextlib
import fcntl
import ipaddress
import logging
import os
import secrets
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from tensorfold.errors import SettingsError

API_KEY_VARIABLE, OWNER_TOKEN_VARIABLE = "TFRANK_API_KEY", "TFRANK_OWNER_TOKEN"
API_KEY_FILE, OWNER_TOKEN_FILE = "api-key", "owner-token"

log = logging.getLogger(__name__)


class GivenKeys(NamedTuple):
    api_key: str | None
    owner_token: str | None
    no_api_key: bool


class MadeKey(NamedTuple):
    value: str
    path: Path | None  # None if it could not be kept


def take_given_keys(api_key: str | None, *, no_api_key: bool) -> GivenKeys:
    """Checks them, and takes them out of the environment, which ranks and other children would inherit."""
    from_environment = os.environ.pop(API_KEY_VARIABLE, None)  # typer passes an empty one as None
    api_key = from_environment if api_key is None else api_key
    owner_token = os.environ.pop(OWNER_TOKEN_VARIABLE, None)
    given = GivenKeys(api_key and api_key.strip(), owner_token and owner_token.strip(), no_api_key)
    if given.api_key == "":
        raise SettingsError(f"--api-key or {API_KEY_VARIABLE} is empty. Give a key, or leave both out.")
    if given.owner_token == "":
        raise SettingsError(f"{OWNER_TOKEN_VARIABLE} is empty. Give a token, or unset it.")
    if given.api_key and no_api_key:
        raise SettingsError(f"--no-api-key contradicts --api-key or {API_KEY_VARIABLE}. Leave one out.")
    return given


def make_or_reuse_key(file_name: str) -> MadeKey:
    """The same for all of a user's servers and restarts. Where it can't be kept, it lasts for this run."""
    new = f"tfrank-{file_name}-{secrets.token_hex(20)}"
    try:
        path = _folder() / file_name
        return MadeKey(_read(path) or _keep(path, new), path)
    except (OSError, RuntimeError, UnicodeError) as error:  # a RuntimeError if there is no home
        log.warning(
            "Can't keep the %s file, so the next launch will make another: %s. Set XDG_STATE_HOME to your own folder.",
            file_name,
            error,
        )
        return MadeKey(new, None)


def kept_key_for(url: str) -> str | None:
    """The API key that a launch made, if `url` leads to the user's own server. No other may see it."""
    with contextlib.suppress(OSError, RuntimeError, ValueError):
        address = urlsplit(url if "://" in url else f"http://{url}")
        key = _read(_folder() / API_KEY_FILE)
        if key and address.scheme == "http" and _is_own_server(address.hostname or "", address.port or 80):
            return key
    return None


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _folder() -> Path:
    """Not under the cache folder, which users clear."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "tensorfold"


def _read(path: Path) -> str:
    if not path.exists():
        return ""
    if path.stat().st_mode & 0o077:  # as after a copy from another host
        path.chmod(0o600)
    if (status := path.stat()).st_uid != os.geteuid() or status.st_mode & 0o077:
        raise PermissionError(f"{path} is open to another user")
    return path.read_text(encoding="utf-8-sig").strip()


def _keep(path: Path, new: str) -> str:
    """Returns what the file then holds, since another launch may have been first."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(path, "a", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if kept := _read(path):
            return kept
        print(new, file=file, flush=True)
        os.fsync(file)
    return new


def _is_own_server(host: str, port: int) -> bool:
    """Whether `host` is this one, and all that listens on the port is this user's, and listens beyond loopback."""
    # Imported late, so that --help is quick.
    import psutil

    from tensorfold.probe.proxies import is_this_host

    if not is_this_host(host):  # which also says that no proxy will see the request
        return False
    listeners = [
        (connection.laddr.ip, connection.pid)
        for connection in psutil.net_connections("tcp")
        if connection.status == psutil.CONN_LISTEN and connection.laddr and connection.laddr.port == port
    ]
    try:
        return bool(listeners) and all(
            not is_loopback(address) and pid is not None and psutil.Process(pid).uids().effective == os.geteuid()
            for address, pid in listeners
        )
    except psutil.Error:
        return False
