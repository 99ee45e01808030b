"""Finds a server on this machine, for a `run` that was refused because that one has the memory."""

from __future__ import annotations

import contextlib
import itertools
import os

import psutil

_PROGRAMS = ("dsv41-stream", "dsv41_stream")


def advice_to_use_a_server() -> str | None:
    """How to talk to a server that is running, if there is one. It connects to nothing."""
    for process in psutil.process_iter(["cmdline"]):
        pairs = itertools.pairwise(process.info["cmdline"] or ())
        if any(os.path.basename(name) in _PROGRAMS and verb == "serve" for name, verb in pairs):
            return (
                f"A server is running as process {process.pid}. To use its model in place of a "
                f"second copy, add --server {_address(process)}"
            )
    return None


def _address(process: psutil.Process) -> str:
    with contextlib.suppress(psutil.Error):  # another user's sockets are hidden
        sockets = process.net_connections("tcp")
        for ip, port in (each.laddr for each in sockets if each.status == psutil.CONN_LISTEN):
            host = {"0.0.0.0": "localhost", "::": "localhost"}.get(ip, ip)
            return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    return "HOST:PORT"
