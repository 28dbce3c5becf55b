import functools
import glob
import itertools
import os
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from sites import IMAGE, admin, profile, say

import trainquake
from support import CLI, ROOT, events, eventually
from trainquake import BadInput, Expect, HostLoss, Job, Kill, Partition, Scenario
from trainquake.history import events as ev

NO_BASELINE = Expect(skip=["loss-parity"])
QUICK = Scenario(job=Job(replicas=1, command=["true"]))


@pytest.fixture(autouse=True)
def _idle_nodes():
    eventually(lambda: not say("squeue", "--noheader"))


@pytest.mark.parametrize(
    ("table", "said"),
    [
        ({"partition": "mian"}, "(?i)invalid partition"),
        ({"gres": "gpu:mi300x:8"}, "not available"),
        ({"flags": ["--no-such"]}, "no-such"),
    ],
)
def test_a_request_that_slurm_refuses_is_one_line(tmp_path, table, said):
    with pytest.raises(BadInput, match=said) as refused:
        trainquake.run(QUICK, out=tmp_path / "run", profile=profile(**table))
    assert "\n" not in str(refused.value)


def test_the_profile_reaches_the_job(site, tmp_path):
    look = "echo $ROCR_VISIBLE_DEVICES; scontrol show job $SLURM_JOB_ID"
    table = {"account": "a b$c", "time_limit": "90s", "memory": "1G", "flags": ["--comment=it's $HERE"]}
    job = Job(replicas=1, ranks_per_replica=2, command=["sh", "-c", look])
    run = trainquake.run(
        Scenario(job=job), out=tmp_path / "run", profile=profile({"device": "rocm"}, **table)
    )
    shown = (run.folder / "logs/replica-0.0.log").read_text()
    assert shown.startswith("0,1\n")
    for fact in (
        "Account=a b$c",
        "TimeLimit=00:02:00",
        "MinMemoryNode=1G",
        "Comment=it's $HERE",
        "CPUs/Task=3",
    ):
        assert fact in shown


def test_a_controller_that_is_busy_for_a_moment_ends_no_run(site, tmp_path, monkeypatch):
    """The first call of each command fails as it does on an overloaded cluster, salloc's after its grant."""
    for name in (names := ("sbatch", "salloc", "srun", "squeue", "scontrol", "scancel")):
        real = f'{shutil.which(name)} "$@"'
        (tmp_path / name).write_text(
            f'#!/bin/sh\nmkdir "$0.failed" 2>/dev/null || exec {real}\n'
            f"{real + ' 2>/dev/null' if name == 'salloc' else ''}\n"
            "echo 'error: Socket timed out on send/recv operation' >&2; exit 1"
        )
        (tmp_path / name).chmod(0o755)
    with monkeypatch.context() as patch:
        patch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        run = trainquake.run(QUICK, out=tmp_path / "run", profile=profile())
    assert "without using torchft" in run.summary and not events(run, ev.Warned)
    assert {path.stem for path in tmp_path.glob("*.failed")} == set(names)
    jobs = say("squeue", "--noheader", "--states=all", "--sort=i", "--format=%j %S %e").splitlines()[-3:]
    by_name = itertools.combinations(map(str.split, jobs), 2)
    ((lost, second),) = ((one, other) for one, other in by_name if one[0] == other[0])
    assert lost[2] <= second[1]


def occupy(seconds):
    return say(
        "sbatch", "--parsable", "--nodes=4", "--exclusive", "--output=/dev/null", f"--wrap=sleep {seconds}"
    ).strip()


def test_a_wait_in_the_queue_is_shown_and_bounded(site, tmp_path):
    job = occupy(999)
    eventually(lambda: say("squeue", "--noheader", "--states=RUNNING"))
    run = trainquake.run(QUICK, out=tmp_path / "run", profile=profile(wait="4s"))
    assert run.verdict == "inconclusive"
    assert re.search(r"no host within the profile's wait of 4 s: job \d+ is queued", run.summary)
    assert events(run, ev.HostPending)
    say("scancel", job)


def test_the_wait_for_a_new_allocation_is_no_part_of_the_recovery(site, tmp_path):
    """Each request is held back for longer than the whole recovery may take."""
    scenario = Scenario(
        job=Job(replicas=2, min_replicas=2),
        faults=[HostLoss(target="replica:1", at_step=5)],
        expect=NO_BASELINE,
    )
    done = threading.Event()

    def hold_the_replacement():
        eventually(lambda: events(tmp_path / "run", ev.Spawned))
        admin("scontrol", "update", "partitionname=main", "state=down")
        eventually(
            lambda: events(tmp_path / "run", ev.HostPending) and events(tmp_path / "run", ev.FaultEnded)
        )
        done.wait(8)
        admin("scontrol", "update", "partitionname=main", "state=up")

    holder = threading.Thread(target=hold_the_replacement)
    holder.start()
    run = trainquake.run(scenario, out=tmp_path / "run", profile=profile())
    holder.join()
    run.assert_passed()
    (fault,) = run.faults
    back = min(vote.t for vote in events(run, ev.StepEnded) if vote.attempt == 1 and vote.committed)
    assert fault.recovery.queued > 8
    assert fault.recovery.seconds == pytest.approx(back - fault.at - fault.recovery.queued, abs=2)


def test_replicas_of_two_nodes(site, tmp_path):
    faults = [
        Kill(target="replica:1/rank:1", at_step=4),
        Partition(target="replica:0", at_step=10, duration="1s"),
    ]
    job = Job(replicas=2, min_replicas=2, ranks_per_replica=2)
    scenario = Scenario(job=job, faults=faults, expect=NO_BASELINE, schedule={"max_down": 1})
    run = trainquake.run(scenario, out=tmp_path / "run", profile=profile(nodes_per_replica=2))
    run.assert_passed()
    run.assert_peer_heal()
    assert len({host.machine for host in events(run, ev.HostReady) if host.component != "lighthouse"}) == 4
    assert len(events(run, ev.FaultLanded)) == len(events(run, ev.FaultEnded)) == 2


@pytest.fixture
def home(tmp_path):
    """A folder with the profile of a user who has no capability on the nodes."""
    plain = re.sub("(?m)^(network_faults|python) = .*", "", Path(os.environ["LAB_PROFILE"]).read_text())
    (tmp_path / "profile.toml").write_text(plain)
    return tmp_path


def test_an_ordinary_user_s_partition_leaves_nothing_when_the_controller_is_killed(site, home):
    (home / "cut.toml").write_text(
        'job = { replicas = 2, min_replicas = 2, env = { MARK = "idle-job" } }\n'
        'faults = [{ kind = "partition", target = "replica:1", at_step = 2, duration = "forever" }]\n'
    )
    folders = functools.partial(glob.glob, os.environ["TMPDIR"] + "/trainquake*")
    before = set(folders())
    argv = [*CLI, "run", "cut.toml", "--cluster=profile.toml", "--out=cut"]
    with subprocess.Popen(argv, cwd=home) as controller:
        try:
            (landed,) = eventually(
                lambda: (home / "cut/history.jsonl").exists() and events(home / "cut", ev.FaultLanded), 240
            )
        finally:
            controller.kill()
    assert landed.mechanism == "interposer"
    # Well within an agent's lease.
    eventually(lambda: not site.ours() and set(folders()) <= before, 45)


@pytest.mark.soak
def test_an_ordinary_user_passes_the_network_suite(site, home):
    flags = ["-rs", "-pno:cacheprovider", "--chaos-cluster=profile.toml", "--chaos-out=reports"]
    argv = ["pytest", ROOT / "suites/test_network.py", *flags]
    done = subprocess.run(argv, cwd=home, stdout=subprocess.PIPE, text=True)
    print(done.stdout)
    assert done.returncode == 0
    assert sorted(re.findall(r"^SKIPPED .*: ([\w-]+) needs", done.stdout, re.MULTILINE)) == [
        "link-down",
        "packet-loss",
    ]


def test_an_ordinary_user_shares_the_allocation_they_are_in(site, home):
    (home / "scenario.toml").write_text(
        "job = { replicas = 2, min_replicas = 2, steps = 10, options = { layers = 1 } }\n"
        'faults = [{ kind = "host-loss", target = "replica:1", at_step = 4 }]\n'
        'expect = { skip = ["loss-parity"], max_recovery = "2m" }'
    )
    # Afterwards the allocation is still there, and has no step of ours.
    inside = '"$@" && ! squeue --noheader --steps | grep . && srun true'
    run = [*CLI, "run", "scenario.toml", "--backend", "slurm", "--out", "out"]
    done = subprocess.run(
        ["salloc", "--nodes=3", "sh", "-c", inside, "-", *run],
        cwd=home,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    machines = [host.machine for host in events(home / "out", ev.HostReady) if host.component != "lighthouse"]
    assert len(set(machines)) == 3


def in_an_allocation(folder, flags, replicas=2, table=""):
    """Runs a job on stand-in GPUs that only prints which ones SLURM and trainquake have given it."""
    look = ["sh", "-c", "echo $ROCR_VISIBLE_DEVICES $HIP_VISIBLE_DEVICES; sleep 2"]
    (folder / "scenario.toml").write_text(f"[job]\nreplicas = {replicas}\ncommand = {look!r}")
    (folder / "profile.toml").write_text(f'backend = "slurm"\ndevice = "rocm"\n[slurm]\n{table}')
    run = [*CLI, "run", "scenario.toml", "--cluster=profile.toml", "--out=out"]
    done = subprocess.run(["salloc", *flags, *run], cwd=folder, capture_output=True, text=True)
    return done, sorted(log.read_text().strip() for log in folder.glob("out/logs/replica-*.0.log"))


@pytest.mark.parametrize(
    ("flags", "seen"),
    [
        (["--nodes=1", "--exclusive"], ["0,1 0", "0,1 1"]),
        (["--nodes=2", "--gpus=4"], ["0,1 0", "0,1 0"]),
        (["--nodes=2", "--gpus-per-node=1"], ["0 0", "0 0"]),
    ],
)
def test_steps_in_a_shared_allocation_get_its_gpus_however_it_came_by_them(site, tmp_path, flags, seen):
    done, logs = in_an_allocation(tmp_path, flags)
    assert logs == seen, done.stdout + done.stderr


def test_a_shared_allocation_without_gpus_is_refused(site, tmp_path):
    done, _ = in_an_allocation(tmp_path, ["--nodes=2"])
    assert done.returncode == 2 and "has no GPU on lab-" in done.stderr


@pytest.mark.parametrize("flag", ["--gpus=1", "--exclusive"])
def test_docker_gets_gpus_only_in_an_allocation_of_whole_nodes(site, tmp_path, flag):
    table = f'container = "docker"\nimage = "{IMAGE}"'
    done, _ = in_an_allocation(tmp_path, ["--nodes=1", flag], replicas=1, table=table)
    assert ("needs --exclusive" in done.stderr) == (flag != "--exclusive")
    assert (tmp_path / "out").exists() == (flag == "--exclusive")


@pytest.mark.parametrize("wrapper", ["apptainer", "docker"])
def test_a_container_wrapper(site, tmp_path, odd_folder, wrapper):
    (odd_folder / "a,b").mkdir()
    mounts = [
        {"source": str(odd_folder / "a,b"), "target": "/mnt/it's, here"},
        "/usr:/usr:ro",
        *({sys.base_prefix, sys.prefix} - {"/usr"}),
    ]
    image = IMAGE if wrapper == "docker" else os.environ["LAB_HOME"] + "/image"
    table = {
        "container": wrapper,
        "image": image,
        "python": sys.executable,
        "mounts": mounts,
        "workdir": "/mnt/it's, here",
    }
    # A sandboxed root lacks a capability that Apptainer would otherwise ask for.
    table["container_flags"] = ["--userns"] * (wrapper == "apptainer")
    look = 'test -d "${TMPDIR:-/}" && ls /busybox > seen; echo saved > "$0/checkpoint"; touch "$0/../stray"'
    job = Job(replicas=1, command=["sh", "-c", look + "; true", "{run_dir}"])
    run = trainquake.run(Scenario(job=job), out=tmp_path / "run", profile=profile(**table))
    assert "without using torchft" in run.summary
    assert (odd_folder / "a,b/seen").read_text() == "/busybox\n"
    assert (run.folder / "job/checkpoint").read_text() == "saved\n"
    assert (run.folder / "job/checkpoint").stat().st_uid == os.getuid()
    # Apptainer brings the node's /tmp with it.
    assert wrapper == "apptainer" or not (run.folder / "stray").exists()
    eventually(lambda: not say("docker", "ps", "--all", "--quiet"), 30)


def test_a_container_that_cannot_become_the_user_says_so(site, tmp_path):
    mounts = ["/usr:/usr:ro", *({sys.base_prefix, sys.prefix} - {"/usr"})]
    table = {"container": "docker", "image": IMAGE, "python": sys.executable, "mounts": mounts}
    here = profile(**table, workdir="/", container_flags=["--cap-drop=ALL"])
    run = trainquake.run(QUICK, out=tmp_path / "run", profile=here)
    (warning,) = (text for text in run.result.warnings if "will not be yours" in text)
    assert "may not change its user" in warning
    eventually(lambda: not say("docker", "ps", "--all", "--quiet"), 30)


@pytest.mark.parametrize("ends_by_itself", [False, pytest.param(True, marks=pytest.mark.soak)])
def test_an_sbatch_script_that_restarts_its_own_steps_on_other_nodes(site, tmp_path, ends_by_itself):
    command = ["sbatch", ROOT / "tests/jobs/launch.sh", ROOT / "tests/jobs/trainer.py"]
    job = {"replicas": 2, "orchestrator": "own"} | ({} if ends_by_itself else {"steps": 10})
    scenario = Scenario(
        job=Job(command=command + ["--steps=1500"] * ends_by_itself, **job),
        faults=[Kill(target="replica:1", at_step=5, phase="before-allreduce")],
        expect=NO_BASELINE,
        source=tmp_path / "scenario.toml",
    )
    run = trainquake.run(scenario, out=tmp_path / "run", profile=profile())
    run.assert_passed()
    run.assert_peer_heal()
    nodes = [host.name.partition("@")[2] for host in run.hosts if host.replica == 1]
    assert len(set(nodes)) == 2 and not (run.folder / "probe").exists()
