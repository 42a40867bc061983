"""NCCL's settings for the network that was found."""

import itertools
from collections.abc import Sequence

from tensorfold.transport.network import Network, roce_links

OLDEST_FOR_A_RING = 23007  # as ncclGetVersion counts: 2.30.7


def nccl_obstacle(networks: Sequence[Network], versions: Sequence[int]) -> str | None:
    if not _lack_a_common_subnet(networks):
        return None
    if not all(roce_links(*pair) for pair in itertools.combinations(networks, 2)):
        return "some hosts' RoCE ports share no subnet, and NCCL would try them"
    if min(versions) < OLDEST_FOR_A_RING:
        return f"a ring needs NCCL {_dotted(OLDEST_FOR_A_RING)} or later, and torch loads {_dotted(min(versions))}"
    return None


def nccl_settings(networks: Sequence[Network], rank: int) -> dict[str, str]:
    own = networks[rank]
    settings = {"NCCL_SOCKET_IFNAME": f"={own.interface_name}"}  # "=" asks for the exact name
    if _lack_a_common_subnet(networks):
        settings["NCCL_IB_HCA"] = f"={','.join(port.device for port in own.ports if port.gid_index is not None)}"
        settings |= {"NCCL_IB_SUBNET_AWARE_ROUTING": "1", "NCCL_NET_PLUGIN": "none", "NCCL_IB_MERGE_NICS": "0"}
        settings["NCCL_MAX_NCHANNELS"] = "4"  # more cost memory that the weights need
    return settings


def _lack_a_common_subnet(networks: Sequence[Network]) -> bool:
    """As a ring does. With InfiniBand, NCCL has a better way than any of these ports."""
    subnets = [{port.interface.subnet for port in each.ports if port.interface} for each in networks]
    return all(subnets) and not set.intersection(*subnets) and not all(each.has_infiniband for each in networks)


def _dotted(version: int) -> str:
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"
