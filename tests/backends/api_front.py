"""A front on loopback for the lab's real API server, which spoils the requests that a test names."""

import contextlib
import json
import re
import select
import socket
import socketserver
import ssl
import threading
from urllib.parse import urlsplit

import yaml

#: Instead of a status and a message: hang up, never answer, or pass it on and drop the answer.
HANG_UP, SILENCE, LOST_ANSWER = "hang up", "silence", "lost answer"
#: Patterns of request lines.
REVIEW, DRY_RUN, CREATE = "POST .*accessreviews", r"POST .*/pods\?.*dryRun", r"POST .*/pods\?(?!.*dryRun)"
READ, LIST, EXEC = r"GET .*/pods/[^/]+ HTTP", r"GET .*/pods\?", "GET .*/exec"
EVICT, DELETE = "POST .*/eviction", "DELETE "


class Front(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, real_kubeconfig, own_kubeconfig):
        super().__init__(("127.0.0.1", 0), Handler)
        #: For each pattern, an iterator of what is done to its next requests.
        self.troubles = {}
        self.closing = threading.Event()
        config = yaml.safe_load(real_kubeconfig.read_text())
        real = config["clusters"][0]["cluster"]
        self.real = urlsplit(real["server"])
        self.tls = ssl.create_default_context(cafile=real["certificate-authority"])
        config["clusters"][0]["cluster"] = {"server": f"http://127.0.0.1:{self.server_address[1]}"}
        own_kubeconfig.write_text(json.dumps(config))
        self.kubeconfig = str(own_kubeconfig)
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def spoil(self, pattern, troubles):
        self.troubles[pattern] = iter(troubles)

    def unused(self):
        return [(pattern, trouble) for pattern, left in self.troubles.items() for trouble in left]

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()


class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        head = b"".join(iter(lambda: self.rfile.readline() or b"\r\n", b"\r\n"))
        length = re.search(rb"(?i)content-length: (\d+)", head)
        body = self.rfile.read(int(length[1]) if length else 0)
        troubles = (
            left for pattern, left in self.server.troubles.items() if re.match(pattern, head.decode())
        )
        trouble = next(next(troubles, iter(())), None)
        if trouble == SILENCE:
            self.server.closing.wait()
        elif isinstance(trouble, tuple):
            self.refuse(*trouble)
        elif head and trouble != HANG_UP:
            is_upgrade = b"websocket" in head.lower()
            request = head + (b"" if is_upgrade else b"Connection: close\r\n") + b"\r\n" + body
            with contextlib.suppress(OSError):
                self.pass_on(request, answers=trouble != LOST_ANSWER)

    def refuse(self, status, message):
        body = message if message.startswith("<") else json.dumps({"kind": "Status", "message": message})
        headers = f"Content-Length: {len(body)}\r\nConnection: close\r\n"
        if status == 429:
            headers += "Retry-After: 1\r\n"
        self.wfile.write(f"HTTP/1.1 {status} Spoilt\r\n{headers}\r\n{body}".encode())

    def pass_on(self, request, answers):
        address = self.server.real.hostname, self.server.real.port
        with self.server.tls.wrap_socket(
            socket.create_connection(address), server_hostname=address[0]
        ) as real:
            real.sendall(request)
            self.wfile.write(real.recv(1 << 16)[: None if answers else 0])
            other = {real: self.connection, self.connection: real}
            while answers:
                for source in [real] if real.pending() else select.select(list(other), [], [])[0]:
                    if not (data := source.recv(1 << 16)):
                        return
                    other[source].sendall(data)
