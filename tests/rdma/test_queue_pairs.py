"""Faults on real verbs traffic between an ordinary user's processes."""

import subprocess
import sys

import pytest

from hosts import dialler
from interposed_hosts import AS_NOBODY, Hosts, Puppet
from support import ROOT, eventually
from trainquake import Latency, Partition, RdmaError
from trainquake.backends import Host

AIM = {"target": "replica:0", "at": 0}
#: From `enum ibv_wc_status`, and the client's own.
OK, FLUSHED, NO_ANSWER, SILENT = 0, 5, 12, -1
#: As on a cluster, the host then sees only its own device and addresses.
HIDE_THE_REST = """
folder=/sys/class/infiniband own=$(readlink -f /sys/class/infiniband/$0)
mount -t tmpfs -o mode=755 tmpfs $folder && ln -s $own $folder && ip link set lo up && exec "$@"
"""


@pytest.fixture(scope="module", params=["a device each", "one device"])
def hosts(request, clients):
    python = [*AS_NOBODY, sys.executable]
    if request.param == "one device":
        made = Hosts.on_one_machine(python)
    else:
        prefix = ["unshare", "--mount", "--net", "sh", "-c", HIDE_THE_REST]
        diallers = [dialler([*prefix, f"rxe{number}", *python]) for number in range(3)]
        made = Hosts(
            Host(f"host-{number}", each, True, address=f"10.9.0.{number + 1}", interface="lo")
            for number, each in enumerate(diallers)
        )
    made.devices = [0, 0, 0] if request.param == "one device" else [0, 1, 2]
    yield made
    made.close()


class Process:
    def __init__(self, hosts, number, library):
        self.run, self.device = Puppet(hosts, number), hosts.devices[number]
        self.run(f"globals().update(verbs=__import__('ctypes').CDLL({str(library)!r}))")
        assert self.run("os.getuid()") == 65534


class End:
    def __init__(self, process):
        self._run, self.address = process.run, f"10.9.0.{process.device + 1}"
        self._index = self._run(f"verbs.create(b'rxe{process.device}')")
        assert self._index >= 0
        self.number = self.call("number")
        self.name = f"rxe{process.device} {self.number:#x}"

    def call(self, name, *arguments):
        return self._run(f"verbs.{name}({self._index}, *{arguments!r})")

    def send(self):
        return self.call("put", b"message", 7, 30_000)

    def receive(self, milliseconds=30_000):
        return self.call("take", b"a buffer", 0, milliseconds)


@pytest.fixture
def start(hosts, clients):
    started = []

    def start(number, library="dlvsym"):
        started.append(Process(hosts, number, clients / f"{library}.so"))
        return started[-1]

    yield start
    for process in started:
        process.run.end()


def connect(one, other):
    ends = End(one), End(other)
    for end, far in (ends, ends[::-1]):
        assert end.call("join", far.address.encode(), far.number) == 0
    return ends


def works(ends):
    return all((end.send(), far.receive()) == (OK, OK) for end, far in (ends, ends[::-1]))


def test_its_structures_are_those_of_libibverbs():
    source = (ROOT / "harness/trainquake/host/network/verbs.c").read_text()
    flags = [
        "-fsyntax-only",
        f"-I{ROOT}/harness/trainquake/host/network",
        "-DVENDOR_HEADER=<infiniband/verbs.h>",
    ]
    for text, status in ((source, 0), (source.replace("unused[5]", "unused[4]"), 1)):
        assert subprocess.run(["cc", *flags, "-x", "c", "-"], input=text, text=True).returncode == status


@pytest.mark.parametrize("library", ["dlvsym", "linked"])
def test_an_error_breaks_the_victim_s_queue_pairs_and_no_others(hosts, start, library):
    victim, peer, bystander = (start(number, library) for number in range(3))
    (own, far), spared, gone = connect(victim, peer), connect(peer, bystander), connect(victim, peer)
    assert works((own, far)) and gone[0].call("destroy") == 0
    landed = hosts.event("fault-landed", hosts.inject(RdmaError(**AIM)))
    assert landed["proof"] == f"RDMA queue pairs broken: 1 ({own.name})"
    # As with a dead NIC, the peer learns nothing until it sends.
    assert (own.receive(), far.receive(300), far.send()) == (FLUSHED, SILENT, NO_ANSWER)
    assert works(spared) and works(connect(victim, peer))


def test_an_error_that_meets_no_queue_pair_has_not_landed(hosts, start):
    ends = connect(start(0), start(1))
    missed = hosts.event("fault-missed", hosts.inject(RdmaError(device="mlx5_0", **AIM)))
    assert missed["reason"] == "the victim had no connected queue pair on mlx5_0"
    assert works(ends)


def test_a_partition_breaks_those_that_cross_it_and_new_ones_until_it_ends(hosts, start):
    victim, peer, bystander = (start(number) for number in range(3))
    (old, _), spared = connect(victim, peer), [connect(victim, bystander), connect(peer, bystander)]
    spared.append(connect(victim, start(0)))
    injection = hosts.inject(Partition(duration=15, **AIM))
    # This process began during the fault, and is the child of another.
    (late := start(0)).run("fork()")
    new, _ = connect(late, peer)
    assert old.receive() == new.receive() == FLUSHED
    assert all(map(works, [*spared, connect(late, bystander)]))
    assert f"RDMA queue pairs broken: 1 ({old.name})" in hosts.event("fault-landed", injection)["proof"]
    assert hosts.event("fault-ended", injection)["proof"].endswith("and queue pairs: 2")
    assert works(connect(victim, peer))


@pytest.mark.parametrize(
    ("kind", "keys", "said"),
    [
        (Partition, {"flap": 1}, "a flap"),
        (Partition, {"direction": "inbound"}, "one-way"),
        (Latency, {}, "slow"),
    ],
)
def test_what_rdma_has_no_meaning_for_is_refused_if_it_would_cross(hosts, start, kind, keys, said):
    ends, before = connect(start(0), start(1)), len(hosts.refusals)
    hosts.event("fault-missed", hosts.inject(kind(duration=1, **keys, **AIM), others=[2]))
    assert not hosts.refusals[before:]
    hosts.event("fault-missed", hosts.inject(kind(duration=1, **keys, **AIM)))
    assert said in eventually(lambda: hosts.refusals[before:])[0].reason
    assert works(ends)
