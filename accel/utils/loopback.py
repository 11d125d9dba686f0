"""Keeps the sockets between a server's own processes off the network."""

import socket
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path

LOOPBACK = "127.0.0.1"


def environment(host: str) -> dict[str, str]:
    """Default environment variables for a server on one machine."""
    interface = "lo0" if "lo0" in dict(socket.if_nameindex()).values() else "lo"
    variables = {"SGLANG_HOST_IP": LOOPBACK, "GLOO_SOCKET_IFNAME": interface}
    # A server that others can reach may be sent weights by a trainer, through NCCL.
    if host in (LOOPBACK, "localhost", "::1"):
        variables["NCCL_SOCKET_IFNAME"] = interface
    return variables


def free_port() -> int:
    """SGLang's own search binds every address."""
    with socket.create_server((LOOPBACK, 0)) as probe:
        return int(probe.getsockname()[1])


def new_rendezvous() -> str:
    return str(Path(tempfile.gettempdir(), f"accel-{uuid.uuid4().hex}"))


def meet_in_file(rendezvous: str, original: Callable[..., str], *, dist_port: int) -> str:
    """Use a file store, since torch's TCP store always listens on every address."""
    method = original(dist_port=dist_port)
    return Path(f"{rendezvous}-{dist_port}").as_uri() if method.startswith("tcp:") else method
