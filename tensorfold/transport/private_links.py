"""Which of this host's interfaces are private: a ring's cables or a cluster's fabric, and not an ordinary network."""

import ipaddress

from pyroute2 import IPRoute

UNICAST = 1  # RTN_UNICAST. Unreachable and blackhole routes lead nowhere.
# Other kinds, such as tunnels, reach their far end by a way that we can't see. A real port has no kind.
TRACEABLE_KINDS = {None, "bond", "bridge", "dsa", "ipoib", "ipvlan", "macvlan", "team", "veth", "vlan"}


def private_interface_names() -> frozenset[str]:
    """Those that carry no default route, in any table, and share no port with one that does."""
    with IPRoute() as kernel:
        links, addresses = list(kernel.link("dump")), list(kernel.addr("dump"))
        defaults = [route for route in kernel.route("dump") if route["dst_len"] == 0 and route["type"] == UNICAST]
    hops = [hop for route in defaults for hop in route.get("multipath") or [route]]
    ordinary = {hop.get("oif") for hop in hops}
    if None in ordinary:  # the route names a next-hop object, which could be on any interface
        return frozenset()
    ordinary |= {link["index"] for link in links if link.get(("linkinfo", "kind")) not in TRACEABLE_KINDS}

    # A second port on the same network often has no route of its own.
    gateways = [ipaddress.ip_address(gateway) for hop in hops if (gateway := hop.get("gateway"))]
    for address in addresses:
        subnet = ipaddress.ip_interface((address.get("address"), address["prefixlen"])).network
        if not subnet.is_link_local and any(gateway in subnet for gateway in gateways):
            ordinary.add(address["index"])

    # A port with its bond or bridge, and a VLAN with its port, unless that is in another namespace.
    stacked = [{link["index"], link.get("master")} for link in links]
    stacked += [{link["index"], link.get("link")} for link in links if link.get("link_netnsid") is None]
    while more := {index for pair in stacked if pair & ordinary for index in pair if index} - ordinary:
        ordinary |= more
    return frozenset(link.get("ifname") for link in links if link["index"] not in ordinary)
