"""Who may ask: the Host, Origin and API key checks that stand before every route."""

import ipaddress
import secrets
import socket
from collections.abc import Collection, Iterable
from pathlib import Path

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from tensorfold.api.wire import error_response

ANY_HOST = "*"
# Nobody can register a name under these, so no site on the internet can point one at this server.
_PRIVATE_SUFFIXES = ".localhost", ".local", ".localdomain", ".internal", ".home.arpa", ".home", ".lan"


def own_names(resolver_config: Path = Path("/etc/resolv.conf")) -> set[str]:
    """This host's name, alone and under each search domain. Asking DNS instead could stall the start."""
    name = socket.gethostname()
    try:
        lines = [line.split() for line in resolver_config.read_text(errors="replace").splitlines()]
    except OSError:
        lines = []
    domains = [domain for words in lines if words[:1] in (["search"], ["domain"]) for domain in words[1:]]
    return {name, *(f"{name.partition('.')[0]}.{domain}" for domain in domains)}


class Guards:
    def __init__(
        self,
        app: ASGIApp,
        api_key: str | None,
        keyless_paths: Collection[str],
        host_names: Iterable[str],
        proxies: Collection[str],
    ) -> None:
        """`proxies` are NAME or NAME:PORT. Pages from them are ours, whatever Host they pass on."""
        self._app, self._api_key, self._keyless_paths = app, api_key and api_key.encode(), keyless_paths
        self._host_names = {_name_of(host) for host in (*host_names, *proxies)}
        self._proxies = {proxy.lower() for proxy in proxies}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            headers = Headers(scope=scope)
            self._check_host(headers)
            self._check_origin(headers, scope)
            if scope["path"] not in self._keyless_paths:
                self._check_key(headers)
        except HTTPException as refusal:
            return await error_response(refusal, scope["path"])(scope, receive, send)
        await self._app(scope, receive, send)

    def _check_host(self, headers: Headers) -> None:
        """A site that points its own name at this server is the same origin to a browser, but must send that name."""
        name = _name_of(headers.get("host", ""))
        is_private = "." not in name or name.endswith(_PRIVATE_SUFFIXES) or _is_address(name)
        if not is_private and not self._host_names & {name, ANY_HOST}:
            raise HTTPException(
                403, f"This server doesn't answer to {name}. If that is its name, add --allow-host {name}."
            )

    def _check_origin(self, headers: Headers, scope: Scope) -> None:
        origin, site = headers.get("origin"), headers.get("sec-fetch-site")
        if site == "same-origin":  # which pages can't set, and which holds behind any proxy
            return
        if origin is None:
            is_link = headers.get("sec-fetch-dest") == "document" and scope["method"] == "GET"
            is_ours = site in (None, "none") or is_link
        else:
            is_ours = origin.lower().partition("://")[2] in {headers.get("host", "").lower(), *self._proxies} - {""}
        if not is_ours:
            raise HTTPException(403, "Another site's page can't use this server. Name a proxy with --allow-host.")

    def _check_key(self, headers: Headers) -> None:
        if not self._api_key:
            return
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        for offered in (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            if secrets.compare_digest(offered.encode("latin-1").strip(), self._api_key):
                return
        advice = "Send the API key as `Authorization: Bearer KEY` or `x-api-key: KEY`."
        raise HTTPException(401, advice, {"WWW-Authenticate": "Bearer"})


def _name_of(host: str) -> str:
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return name.lower().rstrip(".")


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
