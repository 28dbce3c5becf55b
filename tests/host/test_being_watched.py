"""The libraries that follow a job's sockets change nothing else, and every library loads on an old host."""

import inspect
import os
import re
import subprocess

import pytest

import outside_suite
from interposed_hosts import Hosts, Puppet
from support import JOBS, eventually
from trainquake import Latency
from trainquake.backends import interposer
from trainquake.host.network import ADMISSION, ADMITTED, LIBRARY, LOOPBACK, SOCKETS

WAYS = re.findall(r"^  WAY\((\w+)\)", (JOBS / "awkward_client.c").read_text(), re.MULTILINE)
#: Every function of the module that gives a library.
BUILDERS = [
    function
    for name, function in inspect.getmembers(interposer, inspect.isfunction)
    if not name.startswith("_")
    and function.__annotations__.get("return") == "bytes"
    and not inspect.signature(function).parameters
]
OLDEST_GLIBC = (2, 17)
#: Newer headers than this machine's may turn these into symbols that an old glibc lacks.
RENAMED = re.compile(r"(__isoc\d+_)?(ato(i|l|ll)|strto(u?ll?|[iu]max)|v?[fs]?scanf)")


def guards():
    return {LOOPBACK: interposer.loopback_library(), ADMISSION: interposer.admission_library()}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    program = tmp_path_factory.mktemp("client") / "client"
    subprocess.run(["cc", JOBS / "awkward_client.c", "-pthread", "-ldl", "-o", program], check=True)
    return program


@pytest.fixture(scope="module", params=["no fault", "latency"])
def watched(request):
    """Hosts whose processes have all three libraries, and the port of an echo server."""
    hosts = Hosts.on_one_machine(guards=guards())
    Puppet(hosts, 0)
    port = Puppet(hosts, 1)("listen()")
    if request.param == "latency":
        hosts.inject(Latency(target="replica:0", at=0, delay="5ms", duration="forever"))
    yield hosts, port
    hosts.close()


@pytest.mark.parametrize("way", WAYS)
def test_an_awkward_program_works(watched, client, way):
    hosts, port = watched
    log = hosts.spawn(
        0, ["sh", "-c", 'timeout -s KILL 30 "$@"; echo status $?', "sh", str(client), way, str(port)]
    )
    eventually(lambda: "status" in hosts.output(log))
    assert hosts.output(log) == "ok\nstatus 0\n"


@pytest.mark.slow
def test_cpythons_own_tests_give_the_same_results():
    hosts = Hosts.on_one_machine(guards=guards())
    try:
        Puppet(hosts, 0)
        folder = hosts.channels[0][0].host.hello.folder
        libraries = ":".join(f"{folder}/{name}" for name in (LOOPBACK, ADMISSION, LIBRARY))
        variables = {SOCKETS: f"{folder}/network", ADMITTED: f"{folder}/admitted"}
        suites = ["test_socket", "test_selectors", "test_epoll", "test_os", "test_posix"]
        # These only wait.
        ignore = ["*SelectorTestCase.test_timeout", "test_select_interrupt_*"]
        assert outside_suite.differences(libraries, variables, suites, ignore=ignore) == {}
    finally:
        hosts.close()


def symbols(*arguments):
    listing = subprocess.check_output(["nm", "--dynamic", *arguments], text=True)
    return [line.split()[-2:] for line in listing.splitlines()]


@pytest.fixture(scope="module")
def first_versions():
    """The release of glibc that first had each symbol."""
    first = {}
    for library in ("libc.so.6", "libdl.so.2", "libpthread.so.0"):
        path = subprocess.check_output(["cc", f"-print-file-name={library}"], text=True).strip()
        for _, symbol in symbols("--defined-only", path):
            if match := re.fullmatch(r"(\w+)@+GLIBC_([\d.]+)", symbol):
                version = tuple(map(int, match[2].split(".")))
                first[match[1]] = min(version, first.get(match[1], version))
    return first


def too_new(library, first_versions):
    """A weak symbol may be missing. One that names a version needs that very version."""
    needed = [name for kind, name in symbols("--undefined-only", library) if kind == "U"]
    return [
        name
        for name in needed
        if RENAMED.fullmatch(name) or first_versions.get(name, (99,))[:2] > OLDEST_GLIBC
    ]


@pytest.mark.skipif(interposer.SANITIZE in os.environ, reason="the sanitizers bring their own libraries")
@pytest.mark.parametrize("build", BUILDERS, ids=lambda build: build.__name__)
def test_no_library_needs_a_new_glibc(build, first_versions, tmp_path):
    (tmp_path / "it.so").write_bytes(build())
    assert too_new(tmp_path / "it.so", first_versions) == []


def test_a_library_that_needs_one_is_noticed(first_versions, tmp_path):
    source = "#define _GNU_SOURCE\n#include <stdlib.h>\n#include <unistd.h>\n"
    source += "int use(char *text) { return atoi(text) + gettid() + getpid(); }"
    build = ["cc", *interposer.FLAGS, "-fvisibility=default", "-x", "c", "-", "-o", tmp_path / "it.so"]
    subprocess.run(build, input=source, text=True, check=True)
    found = too_new(tmp_path / "it.so", first_versions)
    assert len(found) == 2 and "gettid" in found
