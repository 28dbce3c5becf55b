"""The interposer, in front of a real NCCL and against RCCL's own header. No GPU is needed for either.

`.ci/vendor-libraries` fetches both. Without a GPU the communicator is null, so the real library answers every
call with ncclInvalidArgument, which tells its answers from the interposer's.
"""

import json
import os
import subprocess
import sys
from errno import EINTR
from pathlib import Path

import pytest

import outside_suite
import trainquake
from support import JOBS, events
from trainquake import (
    Expect,
    Job,
    Profile,
    RcclAsyncError,
    RcclDelay,
    RcclError,
    RcclHang,
    Scenario,
    Unsupported,
)
from trainquake.backends.interposer import FLAGS, SANITIZE, SOURCE, interposer
from trainquake.history import events as ev
from trainquake.host.injectors.rccl import MODES, OPERATIONS

VENDOR = Path(sys.prefix, "vendor")
INJECTED, REAL = 2, 4
AS_SHIPPED = pytest.mark.skipif(SANITIZE in os.environ, reason="the sanitizers bring their own libraries")


def vendored(pattern):
    found = next(VENDOR.glob(pattern), None)
    if found is None and not os.environ.get("CI"):
        pytest.skip("run .ci/vendor-libraries first")
    assert found is not None
    return found


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """A library that links to NCCL and is loaded privately, as torch is."""
    nccl, folder = vendored("**/libnccl.so.2"), tmp_path_factory.mktemp("nccl")
    build = ["cc", "-shared", "-fPIC", JOBS / "nccl_client.c", nccl, f"-Wl,-rpath,{nccl.parent}"]
    subprocess.run([*build, "-o", folder / "client.so"], check=True)
    (folder / "interposer.so").write_bytes(interposer())
    return folder / "client.so"


@pytest.fixture
def preloaded(client, tmp_path):
    def run(script):
        prelude = (
            "import ctypes, json, threading, time\n"
            f"nccl, ours = ctypes.CDLL({str(client)!r}), ctypes.CDLL(None)\n"
            "def arm(mode, calls=63, us=0): return ours.trainquake_arm(mode, calls, ctypes.c_long(us))\n"
            "def each(): return [nccl.call(number) for number in range(7)]\n"
            "seen = []\n"
        )
        libraries = filter(None, (str(client.with_name("interposer.so")), os.environ.get("LD_PRELOAD")))
        env = {**os.environ, "LD_PRELOAD": ":".join(libraries)}
        env |= {"TRAINQUAKE_AGENT": str(tmp_path / "agent"), "PRELUDE": prelude}
        command = [sys.executable, "-c", f"{prelude}{script}\nprint(json.dumps(seen))"]
        return json.loads(subprocess.check_output(command, env=env, timeout=60))

    return run


@pytest.mark.parametrize(
    ("header", "stream"), [("**/rccl.h", "hipStream_t"), ("**/include/nccl.h", "cudaStream_t")]
)
def test_its_signatures_are_the_vendors(tmp_path, header, stream):
    # The headers need only a few type names from their runtimes.
    (tmp_path / "hip").mkdir()
    for name in ("hip/hip_runtime", "hip/hip_fp16", "cuda_runtime", "cuda_fp16", "cuda_bf16", "cuda_fp8"):
        types = f"typedef struct stream *{stream}; typedef struct event *cudaEvent_t;"
        (tmp_path / f"{name}.h").write_text(f"#include <stdbool.h>\n#include <stdint.h>\n{types}\n")

    def compiles(source):
        defines = [f'-DVENDOR_HEADER="{vendored(header)}"', f"-DVENDOR_STREAM={stream}", f"-I{tmp_path}"]
        command = ["cc", *FLAGS, "-Wall", "-Werror", *defines, "-x", "c", "-", "-o", tmp_path / "out.so"]
        return subprocess.run(command, input=source, text=True).returncode == 0

    assert compiles(SOURCE.read_text())
    assert not compiles(SOURCE.read_text().replace("size_t count", "int count"))


@AS_SHIPPED
def test_it_needs_no_library_and_when_idle_calls_nothing(client):
    library = client.with_name("interposer.so")
    assert "NEEDED" not in subprocess.check_output(["objdump", "-p", library], text=True)
    if os.uname().machine == "x86_64":
        listing = subprocess.check_output(["objdump", "--disassemble=ncclAllGather", library], text=True)
        assert "jmp" in listing and "call" not in listing.partition("<ncclAllGather>:")[2]


def test_each_operation_can_fail_once_and_the_rest_reach_the_library(preloaded):
    script = "seen.append(each())\n" + "".join(
        f"slot = arm({MODES['rccl-error']}, {calls})\n"
        "seen.append([each(), each(), ours.trainquake_hits(slot)])\n"
        "ours.trainquake_disarm(slot)\n"
        for name, calls in OPERATIONS.items()
        if name != "any"
    )
    idle, *armed = preloaded(script)
    assert idle == [REAL] * 7
    for (first, second, hits), call in zip(armed, (0, 1, 2, 3, 5, 6), strict=True):
        assert (first, second, hits) == (
            [INJECTED if number == call else REAL for number in range(7)],
            idle,
            1,
        )


def test_a_delay_is_not_cut_short_by_signals_and_leaves_errno_alone(preloaded):
    script = (
        f"import signal; nccl = ctypes.CDLL(nccl._name, use_errno=True); nccl.call(0)\n"
        f"arm({MODES['rccl-delay']}, us=300000); signal.signal(signal.SIGALRM, lambda *_: None)\n"
        "signal.setitimer(signal.ITIMER_REAL, 0.0002, 0.0002)\n"
        "began = time.monotonic(); ctypes.set_errno(0)\n"
        "nccl.call(0); seen += ctypes.get_errno(), time.monotonic() - began\n"
        "signal.setitimer(signal.ITIMER_REAL, 0)"
    )
    errno, took = preloaded(script)
    assert errno != EINTR and took >= 0.3


def test_a_call_takes_little_stack(tmp_path):
    limit = ["-Wframe-larger-than=1024", "-Wvla", "-Walloca", "-Werror"]
    subprocess.run(["cc", *FLAGS, *limit, SOURCE, "-o", tmp_path / "out.so"], check=True)


@pytest.mark.slow
def test_cpythons_own_tests_give_the_same_results(client):
    library = client.with_name("interposer.so")
    assert outside_suite.differences(library, {}, ["test_mmap", "test_fcntl"]) == {}


def test_an_asynchronous_error_lasts_until_the_abort(preloaded):
    script = f"arm({MODES['rccl-async-error']}); poll = nccl.async_error\n"
    script += "seen += poll(), nccl.call(0), poll(), poll()\n"
    assert preloaded(script + "nccl.give_up(); seen.append(nccl.async_error())") == [
        -REAL,
        REAL,
        INJECTED,
        INJECTED,
        -REAL,
    ]


@pytest.mark.parametrize(
    ("release", "answer"), [("nccl.give_up()", INJECTED), ("ours.trainquake_disarm(slot)", REAL)]
)
def test_a_hang_lasts_until_the_abort_or_the_undo(preloaded, release, answer):
    script = (
        f"slot = arm({MODES['rccl-hang']})\n"
        "thread = threading.Thread(target=lambda: seen.append(nccl.call(0))); thread.start()\n"
        "while not ours.trainquake_hits(slot): time.sleep(0.01)\n"
        f"time.sleep(0.2); seen.append('hung'); {release}; thread.join(); seen.append(nccl.call(0))"
    )
    assert preloaded(script) == ["hung", answer, REAL]


def test_a_delay_holds_each_call_until_it_is_disarmed(preloaded):
    timed = "began = time.monotonic(); seen += each(), time.monotonic() - began, ours.trainquake_hits(slot)\n"
    script = f"slot = arm({MODES['rccl-delay']}, us=20000)\n{timed}ours.trainquake_disarm(slot)\n{timed}"
    answers, took, hits, _, _, hits_afterwards = preloaded(script)
    assert (answers, hits, hits_afterwards) == ([REAL] * 7, 7, 7)
    assert took >= 7 * 0.02


#: `start` gives a process that makes a call for each line that it is sent, and says what that returned.
CHILDREN = """
import os, subprocess, sys
def start(first="pass"):
    script = f"{os.environ['PRELUDE']}{first}\\nfor _ in open(0): print(nccl.call(0), flush=True)"
    return subprocess.Popen([sys.executable, "-c", script], stdin=-1, stdout=-1, bufsize=0)
def ask(child):
    child.stdin.write(b"\\n")
    return int(child.stdout.readline())
"""


def test_a_fault_reaches_a_child_that_is_running_already(preloaded):
    script = f"child = start(); seen.append(ask(child)); slot = arm({MODES['rccl-error']})\n"
    script += "seen += ask(child), ask(child), nccl.call(0), ours.trainquake_hits(slot)"
    assert preloaded(CHILDREN + script) == [REAL, INJECTED, REAL, REAL, 1]


def test_it_spares_the_other_ranks_of_the_host(preloaded):
    script = f"victim, other = start('arm({MODES['rccl-error']}); print(flush=True)'), start()\n"
    script += "victim.stdout.readline(); seen += ask(other), nccl.call(0), ask(victim)"
    assert preloaded(CHILDREN + script) == [REAL, REAL, INJECTED]


def test_killing_a_child_that_hangs_counts_as_the_abort(preloaded):
    script = (
        f"child, slot = start(), arm({MODES['rccl-hang']}); child.stdin.write(b'\\n')\n"
        "while not ours.trainquake_hits(slot): time.sleep(0.01)\n"
        "seen.append(ours.trainquake_aborted(slot)); child.kill(); child.wait()\n"
        "seen += ours.trainquake_aborted(slot), ask(start())"
    )
    assert preloaded(CHILDREN + script) == [0, 1, REAL]


def test_the_faults_of_dead_ranks_hit_nobody_and_leave_room(preloaded):
    arm_all = f"[arm({MODES['rccl-error']}) for _ in range(64)]; exit()"
    script = f"start({arm_all!r}).wait(); seen += nccl.call(0), arm({MODES['rccl-error']}), nccl.call(0)"
    assert preloaded(CHILDREN + script) == [REAL, 0, INJECTED]


@pytest.mark.slow
def test_a_run_sends_it_to_the_hosts_and_takes_its_hits_as_proof(client, tmp_path):
    aim = {"target": "replica:0", "phase": "before-quorum"}
    faults = [
        RcclError(at_step=2, **aim),
        RcclAsyncError(at_step=8, **aim),
        RcclHang(at_step=14, **aim),
        RcclDelay(at_step=20, duration="200ms", **aim),
    ]
    command = [sys.executable, JOBS / "trainer.py", f"--nccl={client}"]
    job = Job(command=command, replicas=1, steps=22, env={"PATH": "/nowhere"})
    scenario = Scenario(job=job, faults=faults, expect=Expect(skip=["loss-parity"]))
    run = trainquake.run(scenario, out=tmp_path / "out", profile=Profile(device="cuda"))
    assert [fault.landed for fault in run.faults] == [True] * 4
    assert run.faults[2].proof == "calls that hung: 1; its communicator was aborted"
    assert [vote.step for vote in events(run, ev.StepEnded) if not vote.committed] == [2, 8, 14]
    assert run.summary == "the profile asks for cuda, but replica 0 ran on cpu"


@pytest.mark.slow
def test_it_reaches_ranks_that_monarch_starts(client, quake):
    fault = RcclError(target="replica:0", at_step=2, phase="before-quorum")
    job = {"orchestrator": "monarch", "replicas": 1, "steps": 5, "options": {"nccl": str(client)}}
    run = quake(fault, profile=Profile(device="cuda"), **job)
    assert run.faults[0].proof == "calls that returned ncclSystemError: 1"


def test_a_gloo_job_is_pointed_to_the_collective_faults(quake):
    with pytest.raises(Unsupported, match=r"rccl-hang acts inside RCCL.*Gloo; use collective-abort"):
        quake(RcclHang(at_step=1))
