"""The job's S3 endpoint, on its host's loopback. Each request goes over the channel to the run's server.

So it works wherever an agent does, and the storage watcher sees the requests as it sees file operations.
"""

from __future__ import annotations

import base64
import contextlib
import itertools
import json
import os
import queue
import re
import socket
import socketserver
import traceback
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from trainquake.host.protocol import BUCKET_ENDPOINT, REQUESTER_HEADER, Fields, event
from trainquake.host.protocol.connection import in_background
from trainquake.host.protocol.messages import BucketReply, BucketRequest, Message
from trainquake.host.storage.bucket_requests import S3Request, classify
from trainquake.host.storage.operations import Operation, Request
from trainquake.host.storage.watcher import StorageWatcher
from trainquake.host.system import tcp
from trainquake.host.system.linux import Process

#: Variables that lead to an account or to another server. Those that only tune a client stay.
_OF_AN_ACCOUNT = re.compile(
    r"AWS_(?!MAX_ATTEMPTS|RETRY_MODE|\w+_CHECKSUM_)|BOTO_|FSSPEC_(S3|CONFIG_DIR)|S3_(ENDPOINT|ACCESS|SECRET)"
)
_ERROR_CODES = {500: "InternalError", 503: "SlowDown"}
#: The gateway writes these itself.
_OF_ONE_HOP = ("connection", "content-length", "expect", "transfer-encoding", "date", "server")


class BucketGateway(socketserver.ThreadingTCPServer):
    daemon_threads, request_queue_size = True, 128

    def __init__(
        self, watcher: StorageWatcher, send: Callable[[Message | Fields], None], has_ranks: Callable[[], bool]
    ) -> None:
        super().__init__(("127.0.0.1", 0), _S3Handler)
        self.watcher, self._send, self._has_ranks = watcher, send, has_ranks
        #: The replica and the attempt that were started last.
        self._start = {"replica": 0, "attempt": 0}
        self._tokens = itertools.count()
        self._replies: dict[int, queue.SimpleQueue[BucketReply]] = {}
        in_background(self.serve_forever)

    def variables(self, env: dict[str, str], replica: int, attempt: int) -> dict[str, str]:
        """Those of a process that is about to start, changed so that its S3 clients find only this."""
        self._start = {"replica": replica, "attempt": attempt}
        address = f"http://127.0.0.1:{self.server_address[1]}"
        return {
            **{name: value for name, value in env.items() if not _OF_AN_ACCOUNT.match(name)},
            **dict.fromkeys(
                (BUCKET_ENDPOINT, "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "S3_ENDPOINT_URL"), address
            ),
            **dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "dummy"),
            **dict.fromkeys(("AWS_REGION", "AWS_DEFAULT_REGION"), "us-east-1"),
            **dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"), os.devnull),
            **dict.fromkeys(("AWS_EC2_METADATA_DISABLED", "AWS_ALLOW_HTTP"), "true"),
            "FSSPEC_CONFIG_DIR": "/nonexistent",
        }

    def verify_request(self, request: Any, client_address: Any) -> bool:
        """Other users of the machine can reach its loopback too."""
        ends = tcp.endpoint(client_address), tcp.endpoint(request.getsockname())
        clients = (each for each in tcp.sockets([tcp.ESTABLISHED]) if (each.local, each.remote) == ends)
        return any(client.user == os.getuid() for client in clients)

    def handle_error(self, request: Any, client_address: Any) -> None:
        self._send(event("gap", reason=f"a request to the bucket was not followed: {traceback.format_exc()}"))

    def operation_for(self, request: S3Request, header: str | None) -> Operation | None:
        """None for what is no part of a save or a load. Only a client that uses botocore has that header."""
        told = json.loads(header) if header else {"is_loading": not self._has_ranks(), "process": 0}
        is_loading, process = told.pop("is_loading"), Process.of(told.pop("process"))
        if not request.kind or (request.kind in ("open", "read") and not is_loading):
            return None
        fields: Fields = dict.fromkeys(("pid", "background", "rank", "global_rank"), 0)
        fields |= {"step": -1, "background_step": -1, "stack": [], **self._start, **told}
        seen = Request(request.kind, 0, 1, 0, path=request.key, other_path="", name=request.name, **fields)
        with self.watcher.lock:
            return self.watcher.numbering.read(seen, process)

    def forward(self, method: str, target: str, headers: list[list[str]], body: bytes) -> BucketReply:
        token = next(self._tokens)
        reply = self._replies[token] = queue.SimpleQueue()
        self._send(BucketRequest(token, method, target, headers, base64.b64encode(body).decode()))
        return reply.get()

    def replied(self, reply: BucketReply) -> None:
        self._replies.pop(reply.token).put(reply)


class _S3Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    server: BucketGateway

    def handle(self) -> None:
        # A client may be killed at any point.
        with contextlib.suppress(ConnectionError):
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def _serve(self) -> None:
        body, watcher = self._read_body(), self.server.watcher
        request = classify(self.command, self.path, "x-amz-copy-source" in self.headers, body)
        if (operation := self.server.operation_for(request, self.headers[REQUESTER_HEADER])) is None:
            self._pass_on(body)
            return
        with watcher.under_way(operation) as status:
            if status:
                watcher.report(operation, error=f"{status} {HTTPStatus(status).phrase}")
                text = f"<Error><Code>{_ERROR_CODES[status]}</Code><Message>a fault</Message></Error>"
                self._reply(status, [["Content-Type", "application/xml"]], text.encode())
            # A fault at a request lands before it, so a victim's does not reach the server.
            elif self._is_connected() and (not operation.process.pid or operation.process.state()):
                self._pass_on(body)

    do_DELETE = do_GET = do_HEAD = do_POST = do_PUT = _serve

    def _read_body(self) -> bytes:
        if "chunked" not in self.headers.get("Transfer-Encoding", ""):
            return self._read_exactly(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while size := int(self._read_line().partition(b";")[0], 16):
            chunks.append(self._read_exactly(size + 2)[:-2])
        while self._read_line().strip():
            pass
        return b"".join(chunks)

    def _read_line(self) -> bytes:
        return self.rfile.readline() or self._read_exactly(1)

    def _read_exactly(self, size: int) -> bytes:
        if len(data := self.rfile.read(size)) < size:
            raise ConnectionResetError
        return data

    def _is_connected(self) -> bool:
        try:
            return bool(self.connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
        except BlockingIOError:
            return True

    def _pass_on(self, body: bytes) -> None:
        ours = (*_OF_ONE_HOP, REQUESTER_HEADER.lower())
        headers = [[name, value] for name, value in self.headers.items() if name.lower() not in ours]
        reply = self.server.forward(self.command, self.path, headers, body)
        self._reply(reply.status, reply.headers, base64.b64decode(reply.body))

    def _reply(self, status: int, headers: list[list[str]], body: bytes) -> None:
        self.send_response(status)
        length = str(len(body))
        for name, value in headers:
            if name.lower() not in _OF_ONE_HOP:
                self.send_header(name, value)
            elif name.lower() == "content-length" and self.command == "HEAD":
                length = value
        self.send_header("Content-Length", length)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)
