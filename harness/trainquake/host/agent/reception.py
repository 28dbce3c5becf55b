"""Where the processes of a job's own launcher ask who they are. The controller decides."""

from __future__ import annotations

import os
import socket

from trainquake.host.agent.uplink import Uplink
from trainquake.host.protocol.connection import Connection, in_background
from trainquake.host.protocol.messages import Found, Identity
from trainquake.host.system.linux import user_of


class Reception:
    def __init__(self, uplink: Uplink) -> None:
        self._uplink = uplink
        self._waiting: dict[str, Connection] = {}

    def open(self, name: str) -> None:
        server = socket.socket(socket.AF_UNIX)
        server.bind(f"\0{name}")
        server.listen(128)
        in_background(self._accept, server)

    def answer(self, identity: Identity) -> None:
        connection = self._waiting.pop(identity.token)
        connection.send(identity)
        connection.close()

    def _accept(self, server: socket.socket) -> None:
        while True:
            # The socket is abstract, so no file's mode keeps other users out.
            if user_of(sock := server.accept()[0]) == os.getuid():
                in_background(self._pass_on, Connection(sock))
            else:
                sock.close()

    def _pass_on(self, connection: Connection) -> None:
        if found := connection.wait_for(Found):
            self._waiting[found.token] = connection
            self._uplink.send(found)
