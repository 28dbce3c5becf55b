"""Network faults through the interposer, as the job's own processes see them."""

import os
import signal
import socket
import subprocess
import sys

import pytest

from hosts import dialler
from interposed_hosts import ADD_ADDRESS, Hosts, Puppet, plain_host
from support import eventually
from trainquake import ConnectionReset, Kill, Latency, Partition
from trainquake.backends import Host, fabric
from trainquake.backends.interposer import network_interposer, storage_interposer

AIM = {"target": "replica:0", "at": 0}
SILENCE = 0.15
LASTS = float(os.environ.get("FAULTS_LAST", 2))
BOTH_FAMILIES = pytest.mark.parametrize("address", ["127.0.0.1", "::1"])


@pytest.fixture
def hosts():
    made = Hosts.on_one_machine()
    yield made
    made.close()


def connect(client, server, address="127.0.0.1"):
    number = client(f"dial({address!r}, {server('listen()')})")
    assert client(f"trip({number}, 'hello')") < 30
    return number


def is_silent(client, number, text="cut"):
    return client(f"trip({number}, {text!r}, {SILENCE})") == "TimeoutError"


def works(client, number):
    return isinstance(client(f"trip({number}, 'again')"), float)


@BOTH_FAMILIES
def test_a_partition_is_silence_for_those_whom_it_names_and_loses_nothing(hosts, address):
    victim, peer, bystander = (Puppet(hosts, number) for number in range(3))
    outward, inward = connect(victim, peer, address), connect(peer, victim, address)
    spared = [(victim, connect(victim, other, address)) for other in (bystander, Puppet(hosts, 0))]
    spared.append((peer, connect(peer, bystander, address)))
    injection = hosts.inject(Partition(duration=LASTS, **AIM))
    assert is_silent(victim, outward) and is_silent(peer, inward)
    assert victim("b'cut' in heard") is peer("b'cut' in heard") is False
    assert all(works(*each) for each in spared)
    assert hosts.event("fault-landed", injection)["mechanism"] == "interposer"
    assert int(hosts.event("fault-ended", injection)["proof"].removeprefix("in all: ")) >= 2
    assert works(victim, outward) and works(peer, inward)
    assert peer("b'cutagain' in heard") and victim("errors") == peer("errors") == []


@pytest.mark.parametrize(("direction", "arrives"), [("inbound", False), ("outbound", True)])
def test_a_one_way_partition(hosts, direction, arrives):
    victim, peer = Puppet(hosts, 0), Puppet(hosts, 1)
    number, port = connect(peer, victim), victim("listen()")
    hosts.inject(Partition(direction=direction, duration="forever", **AIM))
    assert is_silent(peer, number)
    assert eventually(lambda: victim("b'cut' in heard") == arrives)
    assert peer(f"dial('127.0.0.1', {port}, {SILENCE})") == "TimeoutError"


def test_a_flapping_partition_comes_and_goes(hosts):
    victim, peer = Puppet(hosts, 0), Puppet(hosts, 1)
    port = peer("listen()")
    hosts.inject(Partition(flap="300ms", duration="forever", **AIM))
    for is_cut in (True, False, True, False):
        eventually(lambda: (victim(f"dial('127.0.0.1', {port}, 0.1)") == "TimeoutError") == is_cut)  # noqa: B023


@BOTH_FAMILIES
def test_it_holds_for_new_connections_children_and_a_restarted_victim(hosts, address):
    Puppet(hosts, 0)
    peer, bystander = Puppet(hosts, 1), Puppet(hosts, 2)
    port = peer("listen()")
    hosts.inject(Partition(duration="forever", **AIM))
    hosts.event("fault-landed", hosts.inject(Kill(**AIM)))
    restarted = Puppet(hosts, 0, attempt=1, launcher=["sh", "-c", '"$@"; exit', "sh"])
    for _ in ("the child of a shell", "and then one that it forks"):
        assert restarted(f"dial({address!r}, {port}, {SILENCE})") == "TimeoutError"
        assert peer(f"dial({address!r}, {restarted('listen()')}, {SILENCE})") == "TimeoutError"
        connect(restarted, bystander, address)
        restarted("fork()")


@pytest.mark.parametrize(
    "start",
    [
        "subprocess.call(argv, env={})",
        "subprocess.call(['env', '-i', 'LD_PRELOAD=libdl.so.2', *argv])",
        "os.waitstatus_to_exitcode(os.waitpid(os.posix_spawn(argv[0], argv, {}), 0)[1])",
        "os.environ.clear() or subprocess.call(argv)",
    ],
)
def test_a_child_with_an_environment_of_its_own_is_cut_too(hosts, start):
    victim, peer = Puppet(hosts, 0), Puppet(hosts, 1)
    script = f"import socket; socket.create_connection(('127.0.0.1', {victim('listen()')}), 0.5)"
    peer(
        f"globals().update(argv={[sys.executable, '-S', '-c', script]}, subprocess=__import__('subprocess'))"
    )
    assert peer(start) == 0
    hosts.inject(Partition(duration="forever", **AIM))
    assert peer(start) == 1


def test_a_process_that_the_run_did_not_start_is_untouched(hosts):
    victim = Puppet(hosts, 0)
    port = victim("listen()")
    injection = hosts.inject(Partition(duration=LASTS, **AIM), others=(1, 2))
    with socket.create_connection(("127.0.0.1", port), 30) as outsider:
        outsider.sendall(b"mine")
        assert outsider.recv(4) == b"mine"
    assert "none of the job's packets" in hosts.event("fault-missed", injection)["reason"]


def test_it_follows_a_replaced_host_and_ends_with_the_victim_s(hosts):
    victim = Puppet(hosts, 0)
    hosts.inject(Partition(duration="forever", **AIM))
    hosts.lose(1)
    hosts.add(1, plain_host(1))
    peer = Puppet(hosts, 1)
    assert peer(f"dial('127.0.0.1', {victim('listen()')}, {SILENCE})") == "TimeoutError"
    assert victim(f"dial('127.0.0.1', {peer('listen()')}, {SILENCE})") == "TimeoutError"
    hosts.lose(0)
    hosts.add(0, plain_host(0))
    connect(peer, Puppet(hosts, 0))


def test_a_process_that_is_stopped_when_the_cut_ends_is_put_right_afterwards(hosts):
    victim, peer = Puppet(hosts, 0), Puppet(hosts, 1)
    number, pid = connect(peer, victim), victim("os.getpid()")
    injection = hosts.inject(Partition(duration=LASTS, **AIM))
    assert is_silent(peer, number)
    hosts.event("fault-landed", injection)
    os.kill(pid, signal.SIGSTOP)
    hosts.event("fault-ended", injection)
    os.kill(pid, signal.SIGCONT)
    assert works(peer, number)


def test_a_process_that_is_stopped_when_the_cut_begins_is_cut_too(hosts):
    victim, peer = Puppet(hosts, 0), Puppet(hosts, 1)
    number, pid = connect(victim, peer), peer("os.getpid()")
    os.kill(pid, signal.SIGSTOP)
    hosts.inject(Partition(duration="forever", **AIM))
    os.kill(pid, signal.SIGCONT)
    assert is_silent(victim, number)


@pytest.mark.parametrize(("direction", "ways"), [("both", 2), ("inbound", 1), ("outbound", 1)])
def test_latency_delays_each_direction(hosts, direction, ways):
    victim, peer, bystander = (Puppet(hosts, number) for number in range(3))
    old, spared = connect(victim, peer), connect(victim, bystander)
    injection = hosts.inject(Latency(delay="150ms", direction=direction, duration=1.5 * LASTS, **AIM))
    new = connect(peer, victim, "::1")
    assert ways * 0.15 <= min(victim(f"trip({old}, 'a')"), peer(f"trip({new}, 'b')")) < (ways + 1) * 0.15
    assert min(victim(f"[trip({spared}, 'c') for _ in range(5)]")) < 0.15
    assert hosts.event("fault-ended", injection)["proof"].startswith(f"{3 * ways} sends waited")
    assert min(victim(f"[trip({old}, 'd') for _ in range(5)]")) < 0.15


def test_a_delayed_stream_keeps_its_order_and_wakes_epoll(hosts):
    victim, peer = Puppet(hosts, 0), Puppet(hosts, 1)
    first, second = connect(victim, peer), connect(victim, peer)
    injection = hosts.inject(Latency(delay="20ms", jitter="20ms", duration="forever", **AIM))
    assert victim(f"stream({first}, 20_000_000)") is True
    # This one ends in mid-stream.
    hosts.inject(Latency(delay="100ms", duration="300ms", **AIM))
    assert victim(f"stream({second}, 30_000_000)") is True
    hosts.event("fault-landed", injection)


@pytest.mark.parametrize("way", ["fork", "spawn", "exec", "splice", "sendfile"])
def test_nothing_overtakes_what_is_delayed(hosts, way):
    victim, peer = Puppet(hosts, 0), Puppet(hosts, 1)
    number = connect(victim, peer)
    hosts.inject(Latency(delay="100ms", direction="outbound", duration="forever", **AIM))
    victim.tell(f"send_twice({number}, {way!r})")
    eventually(lambda: peer("len(heard)") == 7)
    assert peer("heard.decode()") == "hello12"


def test_it_works_beside_the_storage_interposer(tmp_path):
    for name, library in {"a.so": storage_interposer(), "b.so": network_interposer()}.items():
        (tmp_path / name).write_bytes(library)
    for order in ("./a.so:./b.so", "./b.so:./a.so"):
        script = "import shutil; shutil.copyfile('a.so', 'copy')"
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env={"LD_PRELOAD": order}, check=True)
        assert (tmp_path / "copy").read_bytes() == storage_interposer()


@BOTH_FAMILIES
def test_a_reset_aborts_both_ends_of_the_named_connections_only(hosts, address):
    victim, peer, bystander = (Puppet(hosts, number) for number in range(3))
    inward, outward = connect(peer, victim, address), connect(victim, peer, address)
    spared = connect(bystander, victim, address)
    landed = hosts.event("fault-landed", hosts.inject(ConnectionReset(**AIM)))
    assert (landed["mechanism"], landed["proof"][-6:]) == ("interposer", "2 of 2")
    assert peer(f"trip({inward}, 'x')") == victim(f"trip({outward}, 'x')") == "ConnectionResetError"
    assert works(bystander, spared) and works(peer, connect(peer, victim, address))


def test_hosts_with_addresses_of_their_own_are_cut_on_all_of_them():
    network, places = fabric.open_network(), []
    for number in (1, 2, 3):
        prefix = network.add_host(f"198.18.0.{number}", 16)
        subprocess.run([*prefix, sys.executable, "-c", ADD_ADDRESS, f"fd00::{number}"], check=True)
        python = dialler([*prefix, sys.executable])
        places.append(Host(f"host-{number}", python, True, address=f"198.18.0.{number}", interface="eth0"))
    hosts = Hosts(places)
    try:
        victim, peer, bystander = (Puppet(hosts, number) for number in range(3))
        cut = [connect(victim, peer, address) for address in ("198.18.0.2", "fd00::2")]
        spared = [connect(victim, bystander, address) for address in ("198.18.0.3", "fd00::3")]
        hosts.inject(Partition(duration="forever", **AIM))
        assert all(is_silent(victim, number) for number in cut) and not peer("b'cut' in heard")
        assert all(works(victim, number) for number in spared)
        # Not even a refusal comes back.
        assert peer(f"dial('fd00::1', 9, {SILENCE})") == "TimeoutError"
        assert bystander("dial('fd00::1', 9)") == "ConnectionRefusedError"
    finally:
        hosts.close()
        network.close()
