"""The controller's end of the channel to one host's agent."""

from __future__ import annotations

import collections
import contextlib
import functools
import importlib.util
import json
import marshal
import subprocess
import threading
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from trainquake.backends import Host
from trainquake.wire import Message, encode, in_background

#: An agent that hears nothing for this long undoes its faults and ends what it started.
LEASE = 60.0
_PING_EVERY = 1.0
_FIRST_PINGS = 5

# Unpacks what follows on standard input, so that a host needs Python and nothing of ours.
_BOOT = """
import json, marshal, os, re, sys, tempfile
head = json.loads(sys.stdin.buffer.readline())
files = marshal.loads(sys.stdin.buffer.read(head["size"]))
plain = re.fullmatch("[a-zA-Z0-9_/.-]{1,60}", tempfile.gettempdir())
root = tempfile.mkdtemp(prefix="trainquake-", dir=None if plain else "/tmp")
for name, data in files.items():
    os.makedirs(os.path.dirname(os.path.join(root, name)), exist_ok=True)
    with open(os.path.join(root, name), "wb") as file:
        file.write(data)
sys.path.insert(0, root)
from trainquake.agent.main import main
main(head["lease"])
"""
_HOST_SIDE = ("*.py", "agent/*.py", "probe/*.py", "injectors/*.py", "workloads/**/*.py")


@functools.cache
def host_side_files() -> dict[str, bytes]:
    package = Path(__file__).parents[1]
    paths = sorted(path for pattern in _HOST_SIDE for path in package.glob(pattern))
    files = {str(path.relative_to(package.parent)): path.read_bytes() for path in paths}
    return {**files, "sitecustomize.py": files["trainquake/probe/startup.py"]}


@functools.cache
def _bundle() -> bytes:
    files = dict(host_side_files())
    # Bytecode spares each host of the same Python the compiling. Flag 1 is PEP 552's unchecked hash.
    for name, source in host_side_files().items():
        header = importlib.util.MAGIC_NUMBER + (1).to_bytes(4, "little") + importlib.util.source_hash(source)
        code = compile(source, name, "exec", dont_inherit=True)
        files[importlib.util.cache_from_source(name)] = header + marshal.dumps(code)
    return marshal.dumps({name: data for name, data in files.items() if not name.startswith("/")}, 4)


class Channel:
    """Starts the agent. `deliver` gets its messages, timed on this machine's clock, then one `closed`."""

    def __init__(self, host: Host, deliver: Callable[[Message], None]) -> None:
        self.host = host
        self.last_heard = time.monotonic()
        #: How far the host's clock is ahead of ours.
        self.offset = 0.0
        self._deliver = deliver
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._errors: collections.deque[str] = collections.deque(maxlen=10)
        self._readings: collections.deque[tuple[float, float]] = collections.deque(maxlen=30)
        # Its own session keeps Ctrl-C from reaching it before the controller has recorded the end.
        self._process = subprocess.Popen(
            [*host.python, "-I", "-c", _BOOT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        self._error_reader = in_background(self._read_errors)
        self._reader = in_background(self._read)

    @property
    def closing(self) -> bool:
        return self._closing.is_set()

    def send(self, message: Message) -> None:
        self._write(encode(message))

    def close(self) -> None:
        """Ask the agent to clean up and leave."""
        self._closing.set()
        assert self._process.stdin is not None
        # A forked child of this process may hold the pipe too, so its end alone is not enough.
        self._write(b"null\n")
        with self._lock, contextlib.suppress(OSError):
            self._process.stdin.close()

    def wait(self, seconds: float) -> None:
        self._reader.join(seconds)
        self._process.kill()
        self._reader.join(5)

    def _write(self, data: bytes) -> None:
        assert self._process.stdin is not None
        # The reader reports an agent that has gone.
        with self._lock, contextlib.suppress(OSError, ValueError):
            self._process.stdin.write(data)
            self._process.stdin.flush()

    def _read(self) -> None:
        assert self._process.stdout is not None
        self._write(encode({"size": len(_bundle()), "lease": LEASE}) + _bundle())
        hello: Message | None = None
        clean = False
        for line in self._process.stdout:
            self.last_heard = time.monotonic()
            try:
                message = _decode(line)
            except ValueError:
                self._deliver({"type": "gap", "t": self.last_heard, "reason": "an agent sent a garbled line"})
                continue
            op = message.get("op")
            if op == "hello":
                hello = message
                self._ping()
            elif op == "pong":
                self._read_clock(message["sent"], message["clock"])
                if hello is not None and len(self._readings) < _FIRST_PINGS:
                    self._ping()
                elif hello is not None:
                    self._deliver(hello)
                    hello = None
                    in_background(self._renew_lease)
            elif op == "goodbye":
                clean = True
            else:
                if "t" in message:
                    message["t"] -= self.offset
                self._deliver(message)
        self._process.stdout.close()
        self._process.wait()
        self._error_reader.join(1)
        self._deliver({"op": "closed", "clean": clean, "errors": list(self._errors)})

    def _read_errors(self) -> None:
        assert self._process.stderr is not None
        with self._process.stderr as stream:
            for line in stream:
                self._errors.append(line.decode(errors="replace").rstrip())

    def _ping(self) -> None:
        self.send({"op": "ping", "sent": time.monotonic()})

    def _renew_lease(self) -> None:
        while not self._closing.wait(_PING_EVERY):
            self._ping()

    def _read_clock(self, sent: float, clock: float) -> None:
        # The host read its clock between our two readings, which bounds the offset on both sides.
        self._readings.append((clock - self.last_heard, clock - sent))
        low, high = min(self._readings, key=lambda bounds: bounds[1] - bounds[0])
        if not low <= self.offset <= high:
            self.offset = (low + high) / 2


def _decode(line: bytes) -> Message:
    try:
        return msgspec.json.decode(line, type=dict)
    except msgspec.DecodeError:
        # A trainer's text may hold lone surrogates, which only the lenient parser takes.
        text = json.dumps(json.loads(line), ensure_ascii=False)
        return dict(json.loads(text.encode(errors="replace")))
