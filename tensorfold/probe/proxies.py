"""Which servers are reached without the proxy that the environment names."""

import contextlib
import ipaddress
import socket

import psutil


def is_this_host(host: str) -> bool:
    """A proxy would take such a name or address for its own, or have no route to it."""
    with contextlib.suppress(ValueError):
        address = ipaddress.ip_address(host)
        if address.is_loopback or address.is_unspecified:
            return True
    addresses = {entry.address for entries in psutil.net_if_addrs().values() for entry in entries}
    return host in {"localhost", socket.gethostname().lower(), *addresses}
