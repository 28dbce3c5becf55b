"""The standard streams of a command in a pod."""

from __future__ import annotations

import contextlib
import re
import select
import socket
import threading
from typing import Any

import websocket
from kubernetes import client, stream

from trainquake.backends.kubeconfig import Access
from trainquake.backends.streams import keep_lines, last_lines
from trainquake.errors import BackendError

_OUTPUT = 1


def execute(access: Access, pod: str, command: list[str]) -> PodStream:
    """The client sets no timeout on this. The channel does, and asks again after any error."""
    # stream() patches the client that it is given, so each needs its own.
    with client.ApiClient(access.configuration) as own:
        try:
            opened = stream.stream(
                client.CoreV1Api(own).connect_get_namespaced_pod_exec,
                pod,
                access.namespace,
                container="host",
                command=command,
                **dict.fromkeys(("stdin", "stdout", "stderr"), True),
                _preload_content=False,
            )
        except Exception as error:
            # websocket-client puts the headers between the status and the body.
            said = re.sub(r" -\+-\+- .* -\+-\+- ", ": ", str(getattr(error, "reason", error)))
            raise BackendError(f"no channel to the pod {pod}: {said[:300]}") from None
    return PodStream(opened.sock)


class PodStream:
    """Each frame of the WebSocket begins with the number of its stream."""

    def __init__(self, connection: Any) -> None:
        self.errors = last_lines()
        self._connection = connection
        self._socket = connection.sock
        # TLS cannot be read and written by two threads at once.
        self._lock = threading.Lock()

    def read(self) -> bytes:
        with contextlib.suppress(OSError, ValueError, websocket.WebSocketException):
            while True:
                if not getattr(self._socket, "pending", int)():
                    poll = select.poll()
                    poll.register(self._socket, select.POLLIN)
                    poll.poll()
                with self._lock:
                    kind, frame = self._connection.recv_data(control_frame=True)
                if kind == websocket.ABNF.OPCODE_CLOSE:
                    break
                if kind in (websocket.ABNF.OPCODE_BINARY, websocket.ABNF.OPCODE_TEXT) and frame[1:]:
                    if frame[0] == _OUTPUT:
                        return bytes(frame[1:])
                    if frame[0] == _OUTPUT + 1:
                        keep_lines(self.errors, frame[1:])
        self._socket.close()
        return b""

    def write(self, data: bytes) -> None:
        try:
            for start in range(0, len(data), 1 << 15):
                with self._lock:
                    self._connection.send_binary(b"\0" + data[start : start + (1 << 15)])
        except websocket.WebSocketException as error:
            raise OSError(str(error)) from None

    def close(self) -> None:
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)
