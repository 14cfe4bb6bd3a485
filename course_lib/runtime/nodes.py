"""The kernel's side of its talk with each machine's agent: one that it starts here, and any that join from elsewhere.

For each job the kernel sends an order, the agent answers with an exit code, and the kernel says "end". Said early,
"end" kills the workers. So does a connection that closes, and so no worker outlives its kernel.
"""

import json
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from multiprocessing.connection import Connection
from typing import Any

from course_lib.core.errors import WorkbookError, first_line
from course_lib.runtime.config import Count, parse

SECONDS_TO_JOIN = 600


def count() -> int:
    n_nodes = parse(os.environ.get("WORKBOOK_NODES") or 1, Count, "The number of nodes")
    if n_nodes > 1:
        split_address(os.environ.get("WORKBOOK_ADDRESS", ""))
    return n_nodes


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise WorkbookError(f"Several nodes need the first one's address, as HOST:PORT, not {address!r}.")
    return host, int(port)


@contextmanager
def working_on(order: dict[str, Any]) -> Iterator[list[Connection]]:
    """Set every machine to work. Leaving the block ends whatever is still running."""
    address = os.environ.get("WORKBOOK_ADDRESS", "") if count() > 1 else None
    if _own_agent().poll():  # it has nothing to say between jobs, so it has died
        _own_agent.cache_clear()
    agents = [_own_agent(), *(_joined_agents(address, count() - 1) if address else [])]
    host = split_address(address)[0] if address else "127.0.0.1"
    order = order | {"num_nodes": len(agents), "host": host, "port": _free_port(host)}
    try:
        for rank, agent in enumerate(agents):
            environment = dict(os.environ) if rank == 0 else {}  # another machine has its own, and gets no secrets
            with suppress(OSError):  # a lost agent shows when it is waited for
                agent.send_bytes(json.dumps(order | {"node_rank": rank, "environment": environment}).encode())
        yield agents
    finally:
        for agent in agents:
            with suppress(OSError, EOFError):
                agent.send_bytes(b"end")
                while agent.recv_bytes() != b"ended":
                    pass


def has_succeeded(agent: Connection) -> bool:
    try:
        return agent.recv_bytes() == b"0"
    except (OSError, EOFError) as error:
        _joined_agents.cache_clear()
        raise WorkbookError("A machine's workers were lost. Run it again to go on from the last checkpoint.") from error


@cache
def _own_agent() -> Connection:
    """It stays for the kernel's life, with the libraries imported, so that later jobs start at once."""
    ours, theirs = socket.socketpair()
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(path or "." for path in sys.path)}
    with theirs:
        command = [sys.executable, "-m", "course_lib.runtime.launcher"]
        agent = subprocess.Popen(
            command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, env=environment, start_new_session=True
        )
    agent.returncode = 0  # nobody will wait for it, and Python need not warn of that
    return Connection(ours.detach())


@cache
def _joined_agents(address: str, n_others: int) -> list[Connection]:
    agents: list[Connection] = []
    try:
        with socket.create_server(split_address(address)) as server:
            server.settimeout(SECONDS_TO_JOIN)
            while len(agents) < n_others:
                agents.append(Connection(kept_alive(server.accept()[0]).detach()))
    except TimeoutError as error:
        raise WorkbookError(
            f"Only {len(agents)} of {n_others} other nodes joined. On each, run `workbook join {address}`."
        ) from error
    except OSError as error:
        raise WorkbookError(f"Cannot listen on {address}: {first_line(error)}. Give this machine's address.") from error
    return agents


def kept_alive(link: socket.socket) -> socket.socket:
    """So that a machine which vanishes without closing its connection is missed within minutes."""
    link.setblocking(True)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_KEEPIDLE"):
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
    return link


def _free_port(host: str) -> int:
    with socket.create_server((host, 0)) as probe:
        return probe.getsockname()[1]
