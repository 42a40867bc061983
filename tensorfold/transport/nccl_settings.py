"""NCCL's settings for the network that was found."""

import itertools
from collections.abc import Sequence

from tensorfold.errors import StartError
from tensorfold.transport.network import Network, roce_links

OLDEST_FOR_A_RING = 2, 30, 7


def is_ring(networks: Sequence[Network]) -> bool:
    """Whether all are cabled to each other, with no subnet that all share."""
    subnets = [{port.interface.subnet for port in each.ports if port.interface} for each in networks]
    return all(roce_links(*pair) for pair in itertools.combinations(networks, 2)) and not set.intersection(*subnets)


def nccl_settings(networks: Sequence[Network], rank: int, version: tuple[int, ...]) -> dict[str, str]:
    own = networks[rank]
    settings = {"NCCL_SOCKET_IFNAME": f"={own.interface_name}"}  # "=" asks for the exact name
    if devices := [port.device for port in own.ports if port.gid_index is not None]:
        settings["NCCL_IB_HCA"] = f"={','.join(devices)}"
    if len(networks) > 2 and is_ring(networks):
        if version < OLDEST_FOR_A_RING:
            needed, loaded = (".".join(map(str, each)) for each in (OLDEST_FOR_A_RING, version))
            raise StartError(f"A ring needs NCCL {needed} or later, and torch loads {loaded}. Use --transport roce")
        settings |= {"NCCL_IB_SUBNET_AWARE_ROUTING": "1", "NCCL_NET_PLUGIN": "none", "NCCL_IB_MERGE_NICS": "0"}
        settings["NCCL_MAX_NCHANNELS"] = "4"  # more cost memory that the weights need
    return settings
