"""Where a run listens: on one node only on loopback, and on several on the interface that reaches the others.

`python -m common.network MODULE ...` runs a launcher, such as torch.distributed.run, with its store on loopback.
"""

import ipaddress
import os
import runpy
import socket
import sys
from typing import Any

import psutil
import torch.distributed as dist

from common.errors import UserError

LOOPBACK = "127.0.0.1"
_stores: dict[int, Any] = {}  # by port. Rank 0 may host one, and the others may need it at any time.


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
    """Has gloo, NCCL and torch's store listen only on loopback. Call it on a single node, before the ranks join."""
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo")
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":  # torchrun hosts the store
        return
    os.environ["MASTER_ADDR"] = LOOPBACK
    port = int(os.environ.get("MASTER_PORT", "0"))
    if os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0")) != "0" or port in _stores:
        return
    try:
        listener = socket.create_server((LOOPBACK, port))
    except OSError as error:
        raise UserError(f"MASTER_PORT={port} cannot be used ({error.strerror}). Unset it, or give another.") from None
    port = listener.getsockname()[1]
    os.environ["MASTER_PORT"] = str(port)
    # torch's own server would listen on every interface, and has no authentication. It takes over this one instead.
    _stores[port] = dist.TCPStore(
        LOOPBACK, port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener.detach()
    )


def choose_interface() -> None:
    """Keeps the ranks of one node on loopback. On several nodes it sets GLOO_SOCKET_IFNAME: gloo would announce the
    address of this host's name, which on Debian and Ubuntu is loopback."""
    if "WORLD_SIZE" not in os.environ or dist.is_initialized():
        return
    world_size = int(os.environ["WORLD_SIZE"])
    if world_size == int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or world_size):
        stay_on_loopback()
        return
    own, master = _route_to(os.environ["MASTER_ADDR"])
    store, rank, _ = next(dist.rendezvous("env://"))
    _stores[int(os.environ["MASTER_PORT"])] = store
    if rank == world_size - 1:
        store.set("address of node 0", master)
    if ipaddress.ip_address(own).is_loopback:  # node 0, by its own name: the last node knows better
        own = _route_to(store.get("address of node 0").decode())[0]
    for name, addresses in psutil.net_if_addrs().items():
        if own in (entry.address for entry in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


if __name__ == "__main__":
    stay_on_loopback()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
