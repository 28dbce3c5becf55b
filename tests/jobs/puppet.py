"""Evaluates each line that comes over a Unix socket, and answers with its value or the name of its error."""

import json
import os
import select
import socket
import sys
import threading
import time
import zlib


def listen(address="::", family=None, port=0):
    """Echoes all that it is sent. Returns its port.

    With no family it takes both, and with no address it does not bind.
    """
    if address is None:
        server = socket.socket(getattr(socket, family))
        server.listen()
    else:
        kind = getattr(socket, family or "AF_INET6")
        server = socket.create_server((address, port), family=kind, dualstack_ipv6=not family)

    def echo(connection):
        try:
            while data := connection.recv(1 << 16):
                heard.extend(data)
                connection.sendall(data)
            connection.close()
        except OSError as error:
            errors.append(type(error).__name__)

    def accept():
        while True:
            threading.Thread(target=echo, args=[server.accept()[0]], daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    return server.getsockname()[1]


def dial(address, port, wait=30):
    """Returns the connection's number."""
    connections.append(socket.create_connection((address, port), wait))
    connections[-1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return len(connections) - 1


def trip(number, text, wait=30):
    """The seconds until `text` has come back."""
    connection, began, received = connections[number], time.monotonic(), b""
    connection.settimeout(wait)
    connection.sendall(text.encode())
    while not received.endswith(text.encode()):
        received += connection.recv(100) or sys.exit("closed")
    return time.monotonic() - began


def stream(number, size):
    """Sends as Gloo and tokio do, woken by edges, and then shuts down. Whether it all came back in order."""
    connection, data, sent, checksum = connections[number], memoryview(os.urandom(size)), 0, 0
    connection.setblocking(False)
    poller = select.epoll()
    poller.register(connection, select.EPOLLIN | select.EPOLLOUT | select.EPOLLET)
    while poller.poll(30):
        try:
            while sent < size:
                sent += os.writev(
                    connection.fileno(), [data[sent : sent + 999], data[sent + 999 : sent + 99999]]
                )
                if sent == size:
                    connection.shutdown(socket.SHUT_WR)
        except BlockingIOError:
            pass
        try:
            while chunk := connection.recv(1 << 20):
                checksum = zlib.crc32(chunk, checksum)
            return checksum == zlib.crc32(data)
        except BlockingIOError:
            pass
    return "never woken"


def send_twice(number, way):
    """Sends a 1, and then a 2 in that other way."""
    descriptor, script = connections[number].fileno(), ["sh", "-c", "printf 2; sleep 99"]
    os.write(descriptor, b"1")
    if way == "fork" and not os.fork():
        os.write(descriptor, b"2")
        os._exit(0)
    elif way == "spawn":
        os.posix_spawnp("sh", script, os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, descriptor, 1)])
    elif way == "exec":
        os.dup2(descriptor, 1)
        os.execvp("sh", script)
    elif way == "splice":
        source, sink = os.pipe()
        os.write(sink, b"2")
        os.splice(source, descriptor, 1)
    elif way == "sendfile":
        os.write(source := os.memfd_create("two"), b"2")
        os.sendfile(descriptor, source, 0, 1)


def fork():
    """From here on a child answers."""
    if child := os.fork():
        os.waitpid(child, 0)
        os._exit(0)


heard, errors, connections = bytearray(), [], []
link = socket.socket(socket.AF_UNIX)
link.connect(sys.argv[1])
for line in link.makefile():
    try:
        answer = eval(json.loads(line))
    except OSError as error:
        answer = type(error).__name__
    link.sendall(f"{json.dumps(answer)}\n".encode())
