"""Joins the ranks in torch.distributed's default group. Importing this imports torch."""

import os
import secrets
import socket
from datetime import timedelta

import msgspec
import torch.distributed

from tensorfold.transport.addresses import family_of, interface_of
from tensorfold.transport.meeting import Meeting

STORE_TIMEOUT = timedelta(seconds=50)


def join(meeting: Meeting, library: str) -> None:
    """`library` is nccl or gloo. The user's own settings for it win."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", interface_of(meeting.address))
    os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface_of(meeting.address)}")

    # Left to itself, the store would listen on every interface.
    with socket.create_server((meeting.address, 0), family=family_of(meeting.address)) as listener:
        offer = msgspec.msgpack.encode([*listener.getsockname()[:2], secrets.token_hex(16)])
        address, port, prefix = msgspec.msgpack.decode(meeting.share(offer)[0])
        serves = meeting.rank == 0
        store = torch.distributed.TCPStore(
            address, port, meeting.ranks, serves, STORE_TIMEOUT, master_listen_fd=listener.detach() if serves else None
        )
    torch.distributed.init_process_group(
        library,
        store=torch.distributed.PrefixStore(prefix, store),
        rank=meeting.rank,
        world_size=meeting.ranks,
        timeout=timedelta(seconds=meeting.timeout_s),
    )
