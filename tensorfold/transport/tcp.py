"""The all-gather over a direct TCP connection between each two ranks."""

import contextlib
import secrets
import select
import socket
import time

from tensorfold._kernels import Exchange, TcpExchange
from tensorfold.transport.meeting import Meeting
from tensorfold.transport.network import Network, family_of

CONNECT_TIMEOUT_S = 5  # for each address
TOKEN_BYTES = 16

_Offer = tuple[bytes, list[tuple[str, int]]]  # a token, and where to bring it


def connect(meeting: Meeting) -> Exchange:
    """Each rank listens for the higher ones, and only until they have come."""
    networks = meeting.share(meeting.network, Network)
    higher = range(meeting.rank + 1, meeting.ranks)
    with contextlib.ExitStack() as stack:
        addresses = {peer: meeting.network.addresses_for(networks[peer]) for peer in higher}
        listeners = {
            address: stack.enter_context(socket.create_server((address, 0), family=family_of(address)))
            for address in set().union(*addresses.values())
        }
        offers = {
            peer: (secrets.token_bytes(TOKEN_BYTES), [listeners[each].getsockname()[:2] for each in addresses[peer]])
            for peer in higher
        }
        offered = meeting.share(offers, dict[int, _Offer])
        peers = {peer: stack.enter_context(_dial(peer, *offered[peer][meeting.rank])) for peer in range(meeting.rank)}
        deadline_s = time.monotonic() + meeting.timeout_s
        while missing := [peer for peer in higher if peer not in peers]:
            ready, _, _ = select.select(list(listeners.values()), [], [], max(0, deadline_s - time.monotonic()))
            if not ready or time.monotonic() > deadline_s:
                raise TimeoutError(f"rank {missing[0]} did not connect within {meeting.timeout_s:.0f} s")
            caller = stack.enter_context(ready[0].accept()[0])
            token = _read_token(caller)
            peers |= {peer: caller for peer in missing if secrets.compare_digest(token, offers[peer][0])}
        for peer in peers.values():
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sockets = [peers[peer].detach() if peer in peers else -1 for peer in range(meeting.ranks)]
    return TcpExchange(meeting.setup(meeting.private_region()), sockets)


def _dial(peer: int, token: bytes, places: list[tuple[str, int]]) -> socket.socket:
    for place in places:
        with contextlib.suppress(OSError):
            connection = socket.create_connection(place, CONNECT_TIMEOUT_S)
            connection.sendall(token)
            return connection
    tried = " or ".join(address for address, _ in places)
    raise ConnectionError(f"rank {peer} can't be reached at {tried}. Let the hosts reach each other's TCP ports")


def _read_token(caller: socket.socket) -> bytes:
    with contextlib.suppress(OSError):
        caller.settimeout(1)
        return caller.recv(TOKEN_BYTES, socket.MSG_WAITALL)
    return b""
