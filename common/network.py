"""Finds the network interface on which this node reaches the others."""

import ipaddress
import os
import socket
from typing import Any

import psutil
import torch.distributed as dist

from common.errors import UserError

_stores: list[Any] = []  # rank 0 may host it, and the others may not have read it yet


def _route_to(host: str) -> tuple[str, str]:
    """Returns this node's address on the route to a host, and the host's. No packet is sent."""
    try:
        family, kind, _, _, address = min(socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM))  # IPv4 first
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            return probe.getsockname()[0], str(address[0])
    except OSError as error:
        raise UserError(
            f"MASTER_ADDR={host} cannot be reached ({error}). Give the name or address of node 0."
        ) from None


def stay_on_loopback() -> None:
    """Has gloo and NCCL listen only on loopback, which is enough on one node."""
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo")


def choose_interface() -> None:
    """Sets GLOO_SOCKET_IFNAME on several nodes. gloo would announce the address of this host's name, which on Debian
    and Ubuntu is loopback."""
    world_size = int(os.environ.get("WORLD_SIZE", "1"))
    if world_size == int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or world_size):
        if "WORLD_SIZE" in os.environ:
            stay_on_loopback()
        return
    own, master = _route_to(os.environ["MASTER_ADDR"])
    store, rank, _ = next(dist.rendezvous("env://"))
    _stores.append(store)
    if rank == world_size - 1:
        store.set("address of node 0", master)
    if ipaddress.ip_address(own).is_loopback:  # node 0, by its own name: the last node knows better
        own = _route_to(store.get("address of node 0").decode())[0]
    for name, addresses in psutil.net_if_addrs().items():
        if own in (entry.address for entry in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
