"""Profiles, GPU claims and what is recorded of each host.

The backends themselves are tested in their labs.
"""

import contextlib
import itertools
import os
import signal
import sys
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

import trainquake
from histories import Model
from support import ROOT, eventually
from trainquake import BadInput, HostLoss, Job, Partition, Profile, Scenario, Unsupported, load_profile
from trainquake.backends import Host, Waiting, backend_named, ledger, slurm_commands
from trainquake.backends.channel import Channel
from trainquake.backends.placement import Placement
from trainquake.backends.slurm import SlurmBackend
from trainquake.backends.streams import ProcessStream
from trainquake.controller.secrets import Redactor
from trainquake.errors import BackendError
from trainquake.history import events as ev
from trainquake.history.timeline import Timeline
from trainquake.host.protocol.messages import Hello
from trainquake.host.protocol.spool import Spool
from trainquake.host.system import machine, scratch
from trainquake.runs.judging import judge
from trainquake.scenario.plan import make_plan


@pytest.mark.parametrize(
    "path", sorted((ROOT / "containers/profiles").glob("*.toml")), ids=lambda path: path.stem
)
def test_each_example_profile_takes_a_scenario(path, monkeypatch):
    monkeypatch.setenv("SKYPILOT_NODE_IPS", "10.0.0.1\n10.0.0.2")
    plan = make_plan(trainquake.load_scenario("kill-one-replica"), load_profile(path))
    backend_named(plan.profile.backend).validate(plan)
    assert plan.warnings == []


@pytest.mark.parametrize(
    ("profile", "said"),
    [
        ({"docker": {"image": "mine"}}, 'backend = "docker"'),
        ({"backend": "docker", "docker": {"mounts": "data:/data"}}, "absolute path"),
        ({"backend": "docker", "docker": {"shm_size": 16}}, '"16G"'),
        ({"backend": "docker", "device": "rocm", "docker": {"gpus": 2}}, "room for only 1 machine with 2"),
        ({"backend": "slurm", "slurm": {"image": "a.sif"}}, "needs a wrapper"),
        ({"backend": "slurm", "slurm": {"nodes_per_replica": 2}}, "does not divide"),
        ({"backend": "slurm", "slurm": {"pass_env": "NOT_SET_ANYWHERE"}}, "not set here"),
        ({"backend": "ssh"}, "ssh.machines: is missing"),
        ({"backend": "ssh", "ssh": {"machines": ["-oProxyCommand=x"]}}, "is not a machine"),
    ],
)
def test_a_bad_profile_is_refused_with_its_fix(profile, said, tmp_path):
    with pytest.raises(BadInput, match=said):
        trainquake.run(Scenario(), out=tmp_path / "run", profile=Profile(**profile))


def test_a_fault_that_the_backend_cannot_apply_is_refused_beforehand(tmp_path):
    for backend, fault in (
        ("slurm", {"kind": "link-down", "at_step": 1}),
        ("kubernetes", HostLoss(target="lighthouse", at_step=1)),
    ):
        with pytest.raises(Unsupported, match=r"link-down|host-loss"):
            trainquake.run(Scenario(faults=[fault]), out=tmp_path / "run", profile=Profile(backend=backend))


def test_a_profile_s_secrets_are_not_stored():
    profile = Profile(
        backend="slurm", slurm={"env": {"HF_TOKEN": "hf_abcdefgh"}, "flags": ["--comment=hf_abcdefgh"]}
    )
    plan = make_plan(Scenario(), profile)
    assert "abcdefgh" not in str(Redactor(plan.variables).plan(plan.model_dump(mode="json")))


def test_pyxis_leaves_no_named_container():
    """No lab has Pyxis. These are the flags of its README."""
    place = Profile(
        backend="slurm", slurm={"container": "pyxis", "image": "a b.sqsh", "mounts": ["/a:/b:ro", "/c"]}
    ).slurm
    making = ["--container-image=a b.sqsh", "--container-writable", "--container-mounts=/a:/b:ro,/c:/c"]
    assert slurm_commands.python_in_wrapper(place, place.mounts, "rocm", "run", "n", True) == [
        *making,
        "python3",
    ]
    assert slurm_commands.python_in_wrapper(place, place.mounts, "rocm", "run", "n", False) == ["python3"]


def test_the_lighthouse_is_given_no_gpu_by_extra_flags():
    flags = ["--gres", "gpu:8", "--exclusive", "--reservation", "night", "--gpus=8", "--constraint=ib"]
    plan = make_plan(Scenario(), Profile(backend="slurm", slurm={"flags": flags}))
    assert slurm_commands.request(plan, False)[-7:] == flags
    assert slurm_commands.request(plan, True)[-4:] == [
        "--ntasks-per-node=1",
        "--reservation",
        "night",
        "--constraint=ib",
    ]
    with pytest.raises(BadInput, match="use nodes_per_replica"):
        Profile(backend="slurm", slurm={"flags": ["-N2"]})


def test_docker_under_slurm_needs_whole_nodes_for_gpus(monkeypatch):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    profile = Profile(backend="slurm", device="rocm", slurm={"container": "docker", "image": "x"})
    with pytest.raises(BadInput, match="needs --exclusive"):
        SlurmBackend.validate(make_plan(Scenario(), profile))


def waiting(seconds=60):
    return Waiting(seconds, threading.Event(), lambda reason: None)


def placement(replicas, machines=("a",), gpus=8):
    plan = make_plan(Scenario(job=Job(replicas=replicas, ranks_per_replica=2)), Profile(device="rocm"))
    return contextlib.closing(Placement(plan, list(machines), list(map(str, range(gpus)))))


@pytest.fixture
def own_claims(tmp_path, monkeypatch):
    monkeypatch.setattr(scratch, "parent", lambda: str(tmp_path))


def test_runs_never_share_a_gpu_and_wait_for_all_they_need(own_claims):
    with placement(3) as first, placement(1) as second, placement(2) as third:
        taken = [gpu for replica in range(3) for gpu in first.take(replica, waiting())[0].gpus]
        with pytest.raises(BackendError, match="other runs hold the GPUs"):
            third.take(0, waiting(0.1))
        # The one that waited has kept none of the two that were free.
        taken += second.take(0, waiting())[0].gpus
        assert sorted(taken) == list("01234567")
        first.close()
        assert list(third.take(1, waiting())[0].gpus) == ["2", "3"]


def test_hosts_of_one_run_may_share_a_gpu_which_other_runs_still_cannot(own_claims):
    profile = Profile(device="cuda", local={"gpus": 2, "hosts_per_gpu": 2})
    plan = make_plan(Scenario(job=Job(replicas=3)), profile)
    with contextlib.closing(Placement(plan, ["a"], ["0", "1"])) as placed, placement(1, gpus=2) as other:
        envs = [placed.take(replica, waiting())[0].env("cuda") for replica in (0, 1, 2, 1)]
        assert [env["CUDA_VISIBLE_DEVICES"] for env in envs] == list("0101")
        assert len({env["NCCL_HOSTID"] for env in envs}) == 3
        with pytest.raises(BackendError, match="other runs hold the GPUs"):
            other.take(0, waiting(0.1))
    with pytest.raises(trainquake.BadInput, match="room for only"):
        backend_named("local").validate(make_plan(Scenario(job=Job(replicas=5)), profile))


def test_a_lost_host_moves_to_a_spare_machine(own_claims):
    with placement(2, machines="abc") as placed:
        assert [placed.take(replica, waiting())[0].machine for replica in (0, 1, 0, 1)] == list("abca")


@pytest.mark.soak
def test_xdist_workers_take_turns_at_the_gpus(pytester, monkeypatch):
    """There are GPUs for one run at a time. A job that finds its GPU's folder taken says so."""
    pytester.makefile(".toml", profile='device = "rocm"\n[local]\ngpus = [40]')
    pytester.makepyfile("""
        import pytest
        from trainquake import Job

        @pytest.mark.parametrize("number", range(2))
        def test_job(chaos, number):
            use = "mkdir gpu-$HIP_VISIBLE_DEVICES && sleep 4 && rmdir gpu-40 && echo alone >> seen"
            chaos.run(Job(replicas=1, command=["sh", "-c", use]))
    """)
    pytester.runpytest_subprocess("-n2", "--chaos-cluster=profile.toml")
    assert (pytester.path / "seen").read_text() == "alone\nalone\n"


def test_gpus_and_rocm_are_read_from_the_driver_s_files(tmp_path):
    """A made-up tree, in the kernel's format. No AMD machine has been looked at."""
    files = {
        "sys/class/kfd/kfd/topology/nodes/0/properties": "cpu_cores_count 48\nsimd_count 0\n",
        "sys/class/kfd/kfd/topology/nodes/2/properties": (
            "simd_count 1216\ngfx_target_version 90402\ndrm_render_minor 128\n"
        ),
        "sys/class/kfd/kfd/topology/nodes/10/properties": "simd_count 416\ngfx_target_version 90010\n",
        "sys/class/drm/renderD128/device/product_name": "AMD Instinct MI300X\n",
        "opt/rocm/.info/version": "7.2.4\n",
        "dev/infiniband/uverbs0": "",
    }
    assert (machine.gpus(tmp_path), machine.has_rdma(tmp_path)) == ([], False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert machine.gpus(tmp_path) == ["AMD Instinct MI300X (gfx942)", "AMD GPU (gfx90a)"]
    assert machine.versions([], tmp_path)["rocm"] == "7.2.4"
    assert machine.has_rdma(tmp_path)


@pytest.mark.parametrize(
    ("group", "rccl", "env", "warned"),
    [
        ("ProcessGroupNCCL", "2.22.3", {}, ["RCCL 2.22.3", "RDMA"]),
        ("ProcessGroupNCCL", "2.27.7", {"NCCL_IB_DISABLE": "1"}, []),
        ("ProcessGroupGloo", "2.22.3", {}, []),
    ],
)
def test_an_old_rccl_and_rdma_are_warned_of(group, rccl, env, warned):
    model = Model().train(3)
    for event in model.events:
        if isinstance(event, ev.Joined):
            event.group = group
    model.add(ev.HostReady, name="h", address="", isolated=True, clock_offset=0, versions={}, rdma=True)
    model.add(ev.Ready, 0, sync="ddp", device="rocm", step=0, versions={"rccl": rccl})
    plan = make_plan(Scenario(job=Job(env=env), faults=[Partition(at_step=1)]), Profile(device="rocm"))
    warnings = judge(Timeline(plan, model.end().events)).warnings
    assert len(warnings) == len(warned)
    assert all(word in warning for word, warning in zip(warned, warnings, strict=True))


def test_a_wait_for_a_host_is_not_counted_but_a_slow_restart_after_it_is():
    for restart, verdict in ((1, "pass"), (40, "fail")):
        model = Model().train(10).kill(2)
        model.events.append(ev.HostWanted(t=model.t, component=2))
        model.train(600).events.append(ev.HostGranted(t=model.t, component=2))
        result = model.train(10 * restart).start(2).train(5).end().result()
        assert {check.name: check.verdict for check in result.checks}["recovery-time"] == verdict
        assert result.faults[0].recovery.queued == pytest.approx(60, abs=2)


def test_a_recovery_that_a_dropped_channel_held_up_is_not_the_job_s_failure():
    model = Model().train(10).kill(2)
    since = model.t
    model.train(400).events.append(ev.Reattached(t=model.t, component=2, host="host-2", since=since))
    found = model.start(2).train(5).end().check("recovery-time")
    assert found.verdict == "inconclusive"
    assert "the channel to host-2 was down" in found.summary


@given(st.lists(st.tuples(st.integers(0, 20), st.floats(0, 1), st.booleans()), max_size=6))
def test_a_spool_delivers_each_message_once_wherever_its_streams_are_cut(streams):
    sender, receiver, put, taken = Spool(), Spool(), 0, []
    for more, share, acknowledged in [*streams, (1, 1.0, True)]:
        for number in range(put, put := put + more):
            sender.put({"n": number})
        wire, due = bytearray(), put - receiver.received
        sender.attach(lambda data, wire=wire: wire.extend(data), receiver.received)
        eventually(lambda wire=wire, due=due: wire.count(b"\n") == due)
        sender.detach()
        taken += map(receiver.take, bytes(wire[: int(len(wire) * share)]).split(b"\n")[:-1])
        sender.acknowledge(receiver.received * acknowledged)
    assert taken == [b'{"n":%d}' % number for number in range(put)]
    assert sender.settle(0)
    with pytest.raises(ValueError, match="came after"):
        receiver.take(b"%d {}" % (put + 2))


@pytest.mark.slow
def test_a_silent_host_is_neither_blamed_nor_lost_unnoticed(quake, monkeypatch):
    take, votes = Channel._take, itertools.count()

    def fall_silent(channel, line):
        if b'"step-ended"' in line and b'"replica":1' in line.replace(b" ", b"") and next(votes) == 5:
            channel._take = lambda line: None
        take(channel, line)

    monkeypatch.setattr(Channel, "_take", fall_silent)
    monkeypatch.setattr("trainquake.backends.channel.LEASE", 8.0)
    run = quake(
        HostLoss(target="replica:1", at="5s"), steps=None, duration="6s", expect={"max_recovery": "2s"}
    )
    assert run.verdict == "inconclusive" and "host-1 was lost" in run.summary


def test_the_reaper_takes_over_an_interrupted_sweep_and_holds_no_secret(tmp_path, monkeypatch):
    def interrupt(folder):
        raise KeyboardInterrupt

    held = ledger.Ledger(
        Profile(backend="ssh", ssh={"env": {"HF_TOKEN": "hush"}, "workdir": "/hush"}), tmp_path
    )
    held.open()
    assert "hush" not in (held._folder / ledger.HOLDINGS).read_text()
    with pytest.raises(KeyboardInterrupt):
        held.close(interrupt)
    eventually(lambda: not held._folder.exists())


def test_an_agent_cleans_up_whichever_of_its_threads_gets_the_signal():
    heard, streams = [], []

    def dial(arguments):
        streams.append(ProcessStream([sys.executable, *arguments]))
        return streams[-1]

    channel = Channel(Host("here", dial, False, address="127.0.0.1", interface="lo"), heard.append)
    try:
        (hello,) = eventually(lambda: [each for each in heard if isinstance(each, Hello)])
        pid = streams[0].process.pid
        # The kernel gives a signal to the thread whose id it was sent to.
        os.kill(min({*map(int, os.listdir(f"/proc/{pid}/task"))} - {pid}), signal.SIGTERM)
        eventually(lambda: not os.path.exists(hello.folder), 20)
    finally:
        channel.close()
        channel.wait(30)
