"""Who can reach a job's servers. Every machine here is a network namespace of the test's own."""

import contextlib
import ipaddress
import json
import os
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from hosts import dialler
from interposed_hosts import ADD_ADDRESS, AS_NOBODY, Hosts, Puppet, knock
from support import CLI, JOBS, cli, eventually
from trainquake.backends import Host, fabric
from trainquake.backends.interposer import admission_library, loopback_library
from trainquake.host.network import ADMISSION, LOOPBACK
from trainquake.host.protocol.messages import HostUnusable

RUN_IT = "import os, sys; os.execv(sys.argv[1], sys.argv[1:])"
OFF = 'local = { namespaces = "off" }\n'


@pytest.fixture
def machines():
    """For each of four, the words that run a program there. Machine n has 198.18.0.n and fd00::n."""
    network, found = fabric.open_network(), {}
    for number in (1, 2, 3, 4):
        found[number] = network.add_host(f"198.18.0.{number}", 16)
    for number in (1, 2):
        subprocess.run([*found[number], sys.executable, "-c", ADD_ADDRESS, f"fd00::{number}"], check=True)
    yield found
    network.close()


def host_on(machines, number, isolated=False):
    python = dialler([*machines[number], sys.executable])
    return Host(f"host-{number}", python, isolated, address=f"198.18.0.{number}", interface="eth0")


@contextlib.contextmanager
def run_on(machines, numbers, guards, isolated=False):
    hosts = Hosts([host_on(machines, number, isolated) for number in numbers], guards=guards)
    with contextlib.closing(hosts):
        yield hosts


def reaches(client, address, port):
    number = client(f"dial({address!r}, {port})")
    return isinstance(number, int) and isinstance(client(f"trip({number}, 'hello')"), float)


def listeners(pid):
    """The address of each one in that process's network."""
    found = {}
    for table in ("tcp", "tcp6"):
        for line in Path(f"/proc/{pid}/net/{table}").read_text().splitlines()[1:]:
            _, local, _, state, *_ = line.split()
            address, port = local.split(":")
            words = [int(address[start : start + 8], 16) for start in range(0, len(address), 8)]
            parsed = ipaddress.ip_address(struct.pack(f"={len(words)}I", *words))
            if state == "0A":
                found[parsed, int(port, 16)] = getattr(parsed, "ipv4_mapped", None) or parsed
    return list(found.values())


def test_a_local_jobs_servers_are_on_loopback_and_still_found_at_every_address(machines):
    ways = {
        "listen()": ["127.0.0.1", "127.0.1.1", "198.18.0.1", "::1", "fd00::1", "::ffff:198.18.0.1"],
        "listen('', 'AF_INET')": ["127.0.0.1", "127.0.1.1", "198.18.0.1"],
        "listen('198.18.0.1', 'AF_INET')": ["198.18.0.1"],
        "listen(None, 'AF_INET')": ["198.18.0.1"],
        "listen(None, 'AF_INET6')": ["198.18.0.1", "fd00::1"],
        "listen('::', 'AF_INET6')": ["::1", "fd00::1"],
        "listen('fd00::1', 'AF_INET6')": ["fd00::1"],
    }
    with run_on(machines, [1], {LOOPBACK: loopback_library()}) as hosts:
        server, client = Puppet(hosts, 0), Puppet(hosts, 0, launcher=["env", "-i"])
        for way, addresses in ways.items():
            port = server(way)
            assert [address for address in addresses if not reaches(client, address, port)] == [], way
            assert knock(machines[2], "198.18.0.1", port) == knock(machines[2], "fd00::1", port) == "refused"
        found = listeners(server("os.getpid()"))
        assert len(found) == len(ways) and all(address.is_loopback for address in found)
        assert server("listen('198.18.0.9', 'AF_INET')") == "OSError"

        server("(udp := socket.socket(type=socket.SOCK_DGRAM)).bind(('', 7007))")
        client("socket.socket(type=socket.SOCK_DGRAM).sendto(b'mine', ('198.18.0.1', 7007))")
        assert server("udp.getsockname()[0], udp.recv(9).decode()") == ["127.0.0.1", "mine"]


def test_a_local_job_still_reaches_servers_that_are_not_the_runs(machines):
    with (
        run_on(machines, [1], {LOOPBACK: loopback_library()}) as hosts,
        run_on(machines, [1, 2], {}) as others,
    ):
        job, neighbour, far = Puppet(hosts, 0), Puppet(others, 0), Puppet(others, 1)
        port = far("listen()")
        assert knock(machines[3], "198.18.0.2", port) == "answered"
        # The job has that port too, on loopback.
        job(f"listen(port={port})")
        for address, sources in {"198.18.0.2": ["", "198.18.0.1"], "fd00::2": ["::", "fd00::1"]}.items():
            assert reaches(job, address, port)
            for source in sources:
                dial = f"socket.create_connection(({address!r}, {port}), 30, ({source!r}, 0))"
                job(f"connections.append({dial})")
                assert isinstance(job("trip(-1, 'bound')"), float)
        assert far("heard.count(b'bound')") == 4 and job("len(heard)") == 0
        assert reaches(job, "198.18.0.1", neighbour("listen('198.18.0.1', 'AF_INET')"))

        far("(udp := socket.socket(type=socket.SOCK_DGRAM)).bind(('', 53))")
        job("(udp := socket.socket(type=socket.SOCK_DGRAM)).bind(('', 7053))")
        job("udp.sendto(b'?', ('198.18.0.2', 53))")
        assert far("udp.recvfrom(1)[1]") == ["198.18.0.1", 7053]


@pytest.mark.parametrize("isolated", [False, True], ids=["shared machines", "containers"])
def test_servers_admit_the_runs_hosts_as_those_come_and_go(machines, isolated):
    with run_on(machines, [1, 2], {ADMISSION: admission_library()}, isolated) as hosts:
        server, peer = Puppet(hosts, 0), Puppet(hosts, 1, launcher=["env", "-i"])
        port = server("listen()")
        assert all(reaches(peer, address, port) for address in ("198.18.0.1", "fd00::1"))
        assert all(reaches(server, address, port) for address in ("127.0.0.1", "::1", "198.18.0.1"))
        assert knock(machines[3], "198.18.0.1", port) == "refused"
        assert server("b'knock' in heard") is False
        eventually(lambda: "turned away a connection from 198.18.0.3" in str(hosts.events))
        # It is on one of the run's machines, and the run did not start it.
        assert knock(machines[2], "198.18.0.1", port) == ("answered" if isolated else "refused")

        ports = peer("[connection.getsockname()[1] for connection in connections]")
        hosts.lose(1)
        hosts.add(1, host_on(machines, 4, isolated))
        assert reaches(Puppet(hosts, 1), "198.18.0.1", port)
        # Anybody may now have the ports that the lost host held.
        source = [] if isolated else ports[:1]
        assert knock(machines[2], "198.18.0.1", server("listen()"), *source) == "refused"


def test_awkward_clients_of_the_run_are_admitted(machines):
    with run_on(machines, [1, 2], {ADMISSION: admission_library()}) as hosts:
        server, peer = Puppet(hosts, 0), Puppet(hosts, 1)
        port = server("(late := socket.create_server(('', 0))).getsockname()[1]")
        # As NCCL does, they have closed before they are accepted.
        for client in (server, peer):
            client(f"(one := connections[dial('198.18.0.1', {port})]).sendall(b'gone') or one.close()")
        bound = f"socket.create_connection(('127.0.0.1', {port}), 30, ('', 0))"
        server(f"(one := {bound}).sendall(b'gone'), one.close()")
        assert server("[late.accept()[0].recv(4).decode() for _ in range(3)]") == ["gone"] * 3

        port = server("listen()")
        peer(f"connections.append(socket.create_connection(('198.18.0.1', {port}), 30, ('198.18.0.2', 0)))")
        assert isinstance(peer("trip(-1, 'bound')"), float)
        # More than there are ports to prove them, one after another and then many at once.
        once = f"trip(dial('198.18.0.1', {port}), '.') and connections.pop().close()"
        assert peer(f"len([{once} for _ in range(300)])") == 300
        assert peer(f"len([trip(dial('198.18.0.1', {port}), '.') for _ in range(200)])") == 200


def test_a_stranger_neither_stalls_a_server_nor_gets_a_byte_in(machines):
    with run_on(machines, [1], {ADMISSION: admission_library()}) as hosts:
        server = Puppet(hosts, 0)
        port = server("(polled := socket.create_server(('', 0))).getsockname()[1]")
        send = f"import socket; socket.create_connection(('198.18.0.1', {port})).sendall(b'code')"
        for blocking, error in ((True, "ConnectionResetError"), (False, "BlockingIOError")):
            subprocess.run([*machines[3], sys.executable, "-Sc", send], check=True)
            server(f"polled.setblocking({blocking}), len(select.select([polled], [], []))")
            assert server("polled.accept()[0].recv(4).decode()") == error


@pytest.mark.skipif(os.geteuid() != 0, reason="it takes root to be two users")
def test_on_one_machine_only_the_runs_user_is_admitted():
    guards = {LOOPBACK: loopback_library(), ADMISSION: admission_library()}
    with contextlib.closing(Hosts.on_one_machine(guards=guards)) as hosts:
        server, peer = Puppet(hosts, 0), Puppet(hosts, 1)
        port = server("listen()")
        assert reaches(peer, "127.0.0.1", port)
        assert knock(AS_NOBODY, "127.0.0.1", port) == "refused"
        held = Path(hosts.channels[2][0].host.hello.folder, "admitted", "own").read_bytes()
        assert knock(AS_NOBODY, "127.0.0.1", port, int.from_bytes(held[:2])) == "Address already in use"
        assert server("b'knock' in heard") is False
        assert knock([], "127.0.0.1", port) == "answered"

        name = f"\0trainquake-test-{os.getpid()}"
        server(f"(unix := socket.socket(socket.AF_UNIX)).bind({name!r}), unix.listen()")
        send = f"import socket; s = socket.socket(socket.AF_UNIX); s.connect({name!r}); s.send(b'code')"
        for user, outcome in ((AS_NOBODY, "OSError"), ([], "code")):
            subprocess.run([*user, "/usr/bin/python3", "-ISc", send], check=True, cwd="/")
            assert server("unix.accept()[0].recv(4).decode()") == outcome


@pytest.mark.parametrize("guard", [LOOPBACK, ADMISSION])
def test_a_server_that_no_library_reaches_is_reported(machines, guard):
    library = {LOOPBACK: loopback_library, ADMISSION: admission_library}[guard]()
    with run_on(machines, [1], {guard: library}) as hosts:
        Puppet(hosts, 0)("listen()")
        escaped = Puppet(hosts, 0, launcher=[sys.executable, str(JOBS / "without_preload.py"), "-c", RUN_IT])
        escaped("listen('127.0.0.1', 'AF_INET')")
        port = escaped("listen()")
        (report,) = eventually(lambda: [heard for heard in hosts.events if isinstance(heard, HostUnusable)])
        assert f"listens on port {port} of ::, open to anybody" in report.reason


def test_a_host_that_cannot_load_the_library_starts_nothing(machines):
    hosts = Hosts([], guards={ADMISSION: b"built for another processor"})
    hosts.add(0, host := host_on(machines, 1), wait=False)
    with contextlib.closing(hosts):
        (report,) = eventually(lambda: hosts.events)
        assert "cannot load the library" in report.reason and host.hello is None


def test_with_no_compiler_a_run_is_refused_unless_its_ports_may_be_open(tmp_path):
    def run(profile):
        (tmp_path / "profile.toml").write_text(profile)
        return cli("run", "it.toml", "--cluster=profile.toml", cwd=tmp_path, env=os.environ | {"CC": "false"})

    (tmp_path / "it.toml").write_text('job = { stack = "pytorch", command = ["sh", "-c", "exit 7"] }')
    refused = run(OFF)
    assert refused.returncode == 2 and "set local.open_ports = true" in " ".join(refused.stderr.split())
    assert not (tmp_path / "reports").exists()
    assert "exit status 7" in run('local = { namespaces = "off", open_ports = true }').stdout


PATIENT = "timeouts = { heartbeat = '3s', collective = '5s', join = '4s', quorum = '4m', start = '4m' }"
KILL = "faults = [{ kind = 'kill', target = 'replica:1', at_step = 3 }]"
JOBS_TO_WATCH = {
    "warm": f"job = {{ replicas = 2, steps = 6, options = {{ layers = 1 }}, {PATIENT} }}\n{KILL}",
    "monarch": f"job = {{ replicas = 2, steps = 4, orchestrator = 'monarch', {PATIENT} }}",
    "own launcher": f"job = {{ replicas = 2, steps = 6, orchestrator = 'own', timeouts = {{ start = '4m' }},"
    f" command = {json.dumps([str(JOBS / 'launch.sh'), str(JOBS / 'trainer.py')])} }}\n{KILL}",
}


def listeners_during(machine, folder, *arguments):
    """The command's status, the most listeners at one time, and every address that any had."""
    most, addresses, own_network = 0, set(), os.readlink("/proc/self/ns/net")
    with subprocess.Popen([*machine, *CLI, *arguments], cwd=folder) as process:
        while process.poll() is None:
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/{process.pid}/ns/net") != own_network:
                    found = listeners(process.pid)
                    most, addresses = max(most, len(found)), addresses | set(found)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.05)
    return process.returncode, most, addresses


@pytest.mark.parametrize(
    "job",
    [
        pytest.param("warm", marks=pytest.mark.slow),
        pytest.param("monarch", marks=pytest.mark.soak),
        pytest.param("own launcher", marks=pytest.mark.soak),
    ],
)
def test_nothing_of_a_real_run_listens_beyond_loopback(machines, tmp_path, job):
    expect = "expect = { skip = ['loss-parity'], max_recovery = '3m', max_stall = '1m' }"
    (tmp_path / "it.toml").write_text(f"{JOBS_TO_WATCH[job]}\n{expect}")
    (tmp_path / "off.toml").write_text(OFF)
    status, most, addresses = listeners_during(machines[1], tmp_path, "run", "it.toml", "--cluster=off.toml")
    assert status == 0 and most >= 5 and all(address.is_loopback for address in addresses)


@pytest.mark.soak
def test_nor_does_anything_under_resume_whether_it_starts_cold_or_warm(machines, tmp_path):
    command = ["torchrun", "--nproc-per-node=2", JOBS / "resumable.py", "{run_dir}/ck"]
    _, most, addresses = listeners_during(machines[1], tmp_path, "resume", "--budget=50s", "--", *command)
    assert most >= 3 and all(address.is_loopback for address in addresses)
