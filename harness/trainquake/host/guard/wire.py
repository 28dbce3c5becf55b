"""What is said at the agent's socket for the guard. `agent_link.c` is the library's end."""

from __future__ import annotations

import os
import socket
import struct

from trainquake.host.protocol.connection import decode, encode
from trainquake.host.protocol.messages import GuardFiles

#: A system call's number or one of the requests below, the thread, and six arguments. Their strings follow.
REQUEST = struct.Struct("8q")
GREET, LOCATE, STOP = -1, -2, -3
#: In place of whether `LOCATE` is to follow links.
AS_THE_JOB_NAMES_IT = 2
#: Whether the call has been carried out, and its result. A path or a filter may follow.
REPLY = struct.Struct("2q")


def socket_address(address: str) -> str:
    return "\0" + address[1:] if address.startswith("@") else address


def write_settings(address: str, settings: GuardFiles) -> None:
    with open(f"{address}.json", "wb") as file:
        file.write(encode(settings))


def read_settings(address: str) -> GuardFiles:
    with open(f"{address}.json", "rb") as file:
        settings = decode(file.read())
    assert isinstance(settings, GuardFiles)
    return settings


def ask_to_stop(address: str, reason: str) -> None:
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as agent:
        agent.connect(address)
        agent.send(REQUEST.pack(STOP, *[0] * 7) + os.fsencode(reason))
