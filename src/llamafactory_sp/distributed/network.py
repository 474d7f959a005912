"""Choosing the network interface over which gloo connects the machines."""

import os
import socket

import psutil


def follow_nccl_interface() -> None:
    """Give gloo an interface that NCCL may use, unless the user has chosen one.

    Clusters set only NCCL's variable. Left alone, gloo goes by the host's name, which may resolve to loopback.
    """
    if "GLOO_SOCKET_IFNAME" in os.environ:
        return
    allowed = _allowed_by_nccl(os.environ.get("NCCL_SOCKET_IFNAME", ""), _connected_interfaces())
    if allowed:
        os.environ["GLOO_SOCKET_IFNAME"] = allowed[0]


def _allowed_by_nccl(setting: str, interfaces: list[str]) -> list[str]:
    """Return the interfaces that a value of NCCL_SOCKET_IFNAME admits, the best first.

    The value is a list of prefixes. A leading `^` excludes them all, and then a `=` makes them whole names.
    """
    is_exclusion = setting.startswith("^")
    setting = setting.removeprefix("^")
    is_exact = setting.startswith("=")
    # NCCL takes a port after a colon.
    entries = [entry.partition(":")[0] for entry in setting.removeprefix("=").split(",") if entry]
    if not entries:
        return []
    matches = []
    for entry in entries:
        matches += [name for name in interfaces if name == entry]
        if not is_exact:
            matches += [name for name in interfaces if name.startswith(entry)]
    if is_exclusion:
        return [name for name in interfaces if name not in matches]
    return matches


def _connected_interfaces() -> list[str]:
    """Return the interfaces that are up and have a routable address, in the system's order but with loopback last."""
    addresses = psutil.net_if_addrs()
    states = psutil.net_if_stats()
    connected = []
    for _, name in socket.if_nameindex():
        is_up = name in states and states[name].isup
        if is_up and any(_is_routable(entry.family, entry.address) for entry in addresses.get(name, ())):
            connected.append(name)
    return sorted(connected, key=lambda name: "loopback" in states[name].flags)


def _is_routable(family: int, address: str) -> bool:
    # Every interface has a link-local IPv6 address, even the end of a container's bridge.
    return family == socket.AF_INET or (family == socket.AF_INET6 and not address.startswith("fe80:"))
