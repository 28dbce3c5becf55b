"""How an agent gets onto a host that has Python and nothing of ours."""

from __future__ import annotations

import functools
import importlib.util
import marshal
from pathlib import Path

from trainquake.host.system import PACKAGE_ROOT

#: What the boot script prints once a relay can connect.
LISTENING = b"trainquake-listening"
#: What a trial prints, to show that it was Python that ran.
TRIED = b"trainquake-tried"
#: What a relay says when nothing is there to connect to.
NO_AGENT = "no agent is running there"

# With arguments, it first waits on an abstract socket for a relay's streams. Then it unpacks what they bring.
# If they end before all has come, it waits for the next relay.
_BOOT = """
import json, marshal, os, re, signal, socket, struct, sys, tempfile
if sys.version_info < (3, 10):
    sys.exit("trainquake needs Python 3.10 or later on its hosts, and this is " + sys.version.split()[0])
server = None
if sys.argv[1:]:
    name, patience, mode = sys.argv[1:]
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    server = socket.socket(socket.AF_UNIX)
    server.bind(chr(0) + name)
    server.listen(8)
    print("trainquake-listening", flush=True)
    if mode == "detach":
        if os.fork():
            os._exit(0)
        os.setsid()
        os.dup2(os.open(os.devnull, os.O_RDWR), 2)
        os.dup2(2, 0)
        os.dup2(2, 1)
    signal.signal(signal.SIGALRM, lambda *_: sys.exit("no controller came within " + patience + " s"))
    signal.alarm(int(patience))
while True:
    if server:
        relay = server.accept()[0]
        if struct.unpack("3i", relay.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[1] != os.getuid():
            relay.close()
            continue
        for number, descriptor in enumerate(socket.recv_fds(relay, 1, 2)[1]):
            os.dup2(descriptor, number)
            os.close(descriptor)
    stdin = sys.stdin = open(0, closefd=False)
    line = stdin.buffer.readline()
    if line[-1:] == bytes([10]):
        head = json.loads(line) or sys.exit()
        code = stdin.buffer.read(head["size"])
        if len(code) == head["size"]:
            break
    if not server:
        sys.exit("the controller has gone")
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 1)
    relay.close()
signal.alarm(0)
files = marshal.loads(code)
plain = re.fullmatch("[a-zA-Z0-9_/.-]{1,60}", tempfile.gettempdir())
root = tempfile.mkdtemp(prefix="trainquake-", dir=None if plain else "/tmp")
for name, data in files.items():
    os.makedirs(os.path.dirname(os.path.join(root, name)), exist_ok=True)
    with open(os.path.join(root, name), "wb") as file:
        file.write(data)
sys.path.insert(0, root)
from trainquake.host.agent.main import main
main(head, server)
"""
# It hands its streams to the agent, so no byte passes through it. After a SIGTERM the agent still needs them.
# It may run outside the agent's container, on any Python 3.
_RELAY = f"""
import signal, socket, struct, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
deadline = time.monotonic() + float(sys.argv[2])
while True:
    agent = socket.socket(socket.AF_UNIX)
    if agent.connect_ex(chr(0) + sys.argv[1]) == 0:
        break
    if time.monotonic() > deadline:
        sys.exit("{NO_AGENT}")
    time.sleep(0.02)
agent.sendmsg([b"."], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("2i", 0, 1))])
agent.recv(1)
"""
#: Files of `host/` that a host also gets under another name.
_ALSO_AS = {"sitecustomize.py": "sitecustomize.py", "package.py": "trainquake/__init__.py"}
#: How long an agent waits for its first stream.
_PATIENCE = 300


def direct() -> list[str]:
    """Python's arguments for an agent that speaks over the streams it is started with."""
    return ["-I", "-c", _BOOT]


def trial() -> list[str]:
    """The same start, for a preflight. It ends when it reads `null`."""
    return ["-I", "-c", f"print({TRIED.decode()!r}){_BOOT}"]


def waiting_at(socket: str, detach: bool = False) -> list[str]:
    """For one that waits for relays, and so outlives any one stream."""
    return [*direct(), socket, str(_PATIENCE), "detach" if detach else "stay"]


def relay_to(socket: str, patience: float = 0) -> list[str]:
    return ["-IS", "-c", _RELAY, socket, str(patience)]


@functools.cache
def host_side_files() -> dict[str, bytes]:
    """All that a host is sent, by its path there."""
    folder = Path(PACKAGE_ROOT, "trainquake", "host")
    files = {str(path.relative_to(PACKAGE_ROOT)): path.read_bytes() for path in sorted(folder.rglob("*.py"))}
    return files | {name: files[f"trainquake/host/startup/{own}"] for own, name in _ALSO_AS.items()}


def unpack(folder: Path, libraries: dict[str, bytes]) -> None:
    """Write those files here, for processes that no agent starts."""
    for name, data in (host_side_files() | libraries).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


@functools.cache
def bundle() -> bytes:
    files = dict(host_side_files())
    # Bytecode spares each host of the same Python the compiling. Flag 1 is PEP 552's unchecked hash.
    for name, source in host_side_files().items():
        header = importlib.util.MAGIC_NUMBER + (1).to_bytes(4, "little") + importlib.util.source_hash(source)
        code = compile(source, name, "exec", dont_inherit=True)
        files[importlib.util.cache_from_source(name)] = header + marshal.dumps(code)
    return marshal.dumps({name: data for name, data in files.items() if not name.startswith("/")}, 4)
