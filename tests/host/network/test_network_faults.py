"""Each network fault, as another host sees it: in force, and gone after the undo."""

import os
import shlex
import statistics
import subprocess
import sys
import sysconfig
import tempfile

import pytest

from hosts import SERVER, Lab
from support import ROOT, eventually
from trainquake import Bandwidth, ConnectionReset, Kill, Latency, LinkDown, PacketLoss, Partition

AIM = {"target": "replica:0", "at": 0}
#: A reply that has not come by now is taken as lost.
SILENCE = 0.15
#: Seconds for a fault to last, if a test looks at it both before and after its end.
LASTS = float(os.environ.get("FAULTS_LAST", 3))


@pytest.fixture
def lab():
    made = Lab()
    yield made
    made.close()
    assert not [message for message in made.events if message.get("type") == "gap"]


def test_a_partition_cuts_only_whom_it_names(lab):
    injection = lab.inject(Partition(duration=LASTS, **AIM))
    assert lab.ping(1, wait=SILENCE) == []
    assert len(lab.ping(2)) == 5
    assert lab.event("fault-ended", injection)["proof"] == "in all: 5"
    assert len(lab.ping(1)) == 5


@pytest.mark.parametrize(("direction", "arrives"), [("inbound", False), ("outbound", True)])
def test_a_one_way_partition(lab, direction, arrives):
    lab.inject(Partition(direction=direction, duration="forever", **AIM))
    assert lab.ping(1, wait=SILENCE, tag="cut") == []
    lab.ping(2, tag="later")
    eventually(lambda: "later 4" in lab.output())
    assert ("cut 0" in lab.output()) == arrives


def test_a_flapping_partition_comes_and_goes(lab):
    injection = lab.inject(Partition(flap="100ms", duration="forever", **AIM))
    assert 50 < len(lab.ping(1, count=300, wait=SILENCE)) < 250
    lab.event("fault-landed", injection)


def test_a_fault_that_meets_no_packet_has_not_landed(lab):
    assert (
        "none of the job's packets"
        in lab.event("fault-missed", lab.inject(Partition(duration=0.1, **AIM)))["reason"]
    )


def test_packet_loss_drops_its_share(lab):
    injection = lab.inject(PacketLoss(loss="30%", direction="inbound", duration=LASTS, **AIM))
    returned = len(lab.ping(1, count=300, wait=0.5))
    # Six standard deviations either way.
    assert 162 < returned < 258
    assert lab.event("fault-ended", injection)["proof"] == f"in all: {300 - returned}"
    assert len(lab.ping(1, count=50)) == 50


def test_latency_delays_each_direction_with_jitter(lab):
    injection = lab.inject(Latency(delay="100ms", jitter="50ms", duration=LASTS, **AIM))
    trips = lab.ping(1, count=40)
    assert len(trips) == 40
    assert min(trips) >= 0.1
    assert statistics.median(trips) > 0.19
    assert max(trips) - min(trips) > 0.01
    assert "a round trip took" in lab.event("fault-landed", injection)["proof"]
    lab.event("fault-ended", injection)
    assert min(lab.ping(1)) < 0.1


def test_bandwidth_caps_a_transfer(lab):
    injection = lab.inject(Bandwidth(rate="8Mbit", duration=LASTS, **AIM))
    assert lab.upload(1_000_000) >= 1
    lab.event("fault-ended", injection)
    assert lab.upload(10_000_000) < 10


def test_link_down_cuts_everything(lab):
    injection = lab.inject(LinkDown(duration=0.2, **AIM))
    assert "Network is unreachable" in lab.event("fault-landed", injection)["proof"]
    lab.event("fault-ended", injection)
    eventually(lambda: len(lab.ping(1, wait=SILENCE)) == 5)
    # On a busy machine, one that ends could do so before the pings have begun.
    lab.inject(LinkDown(duration="forever", **AIM))
    assert lab.ping(1, wait=SILENCE) == lab.ping(2, wait=SILENCE) == []


def test_a_reset_aborts_both_ends_of_the_named_connections_only(lab):
    script = (
        "import socket, sys; s = socket.create_connection((sys.argv[1], 7)); print(flush=True); s.recv(1)"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    clients = [
        subprocess.Popen([*lab.python[host], "-S", "-c", script, lab.addresses[0]], **pipes)
        for host in (1, 2)
    ]
    try:
        for client in clients:
            client.stdout.readline()
        # The server has accepted those by the time it has served a later one.
        lab.upload(1)
        injection = lab.inject(ConnectionReset(**AIM))
        assert "ConnectionResetError" in clients[0].communicate(timeout=30)[1]
        eventually(lambda: "ConnectionAbortedError" in lab.output())
        assert clients[1].poll() is None
        assert "seen closed: 1 of 1" in lab.event("fault-landed", injection)["proof"]
        assert lab.upload(1000) < 10
    finally:
        for client in clients:
            client.kill()
            client.communicate()


def test_overlapping_faults_compose_and_end_one_by_one_even_if_their_target_dies(lab):
    for _ in range(2):
        lab.inject(Latency(delay="40ms", duration="forever", **AIM), peers=(1, 2))
    short, long = (lab.inject(Partition(duration=seconds, **AIM)) for seconds in (0.3, LASTS))
    lab.event("fault-landed", lab.inject(Kill(**AIM)))
    lab.spawn(SERVER)
    eventually(
        lambda: any(
            (each.get("injection") == short and "proof" in each) or "reason" in each for each in lab.events
        )
    )
    assert lab.ping(1, wait=0.3) == []
    lab.event("fault-ended", long)
    assert min(eventually(lambda: lab.ping(1, wait=1))) >= 4 * 0.04


def test_an_agent_that_closes_undoes_what_is_in_force(lab):
    for kind in (Partition, Latency, LinkDown):
        lab.inject(kind(duration="forever", **AIM))
    lab.agent.close()
    lab.agent.wait(30)
    with subprocess.Popen([*lab.python[0], "-S", "-c", SERVER], stdout=subprocess.DEVNULL) as server:
        try:
            eventually(lambda: min(lab.ping(1, wait=SILENCE), default=1) < 0.05)
        finally:
            server.kill()


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="these tests are running as an ordinary user already")
def test_all_this_works_for_an_ordinary_user():
    """Root's folders may be closed to others, so they are bound elsewhere, in a private namespace."""
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        os.chown(home, 65534, 65534)
        binds = {"python": sys.base_prefix, "packages": sysconfig.get_path("purelib"), "project": ROOT}
        mounts = [
            f"mkdir {name} && mount --bind -o ro {shlex.quote(str(path))} {name}"
            for name, path in binds.items()
        ]
        tests = " ".join(f"project/tests/host/network/test_network_{name}.py" for name in ("faults", "jobs"))
        command = (
            f"setpriv --reuid=65534 --regid=65534 --clear-groups python/bin/python3.{sys.version_info.minor}"
            f" -m pytest -q -p no:cacheprovider --basetemp=tmp {tests} -k 'network_faults or partition'"
        )
        env = {
            "HOME": home,
            # CI runs the slow tests beside two labs.
            "FAULTS_LAST": "8",
            "PATH": "/usr/bin:/bin",
            "LD_LIBRARY_PATH": f"{home}/python/lib",
            "PYTHONPATH": f"{home}/project/harness:{home}/packages",
        }
        script = " && ".join([*mounts, command])
        subprocess.run(["unshare", "--mount", "sh", "-c", script], cwd=home, env=env, check=True)
