import errno
import re
import subprocess
import sys
from pathlib import Path

import pytest
from sites import on_machine, profile, say

import trainquake
from support import events, eventually
from trainquake import BadInput, Expect, Job, LinkDown, Scenario, Unsupported
from trainquake.backends.ssh_commands import for_a_login_shell
from trainquake.history import events as ev

NO_BASELINE = Expect(skip=["loss-parity"])


@pytest.mark.parametrize(
    ("table", "said"),
    [
        ({"machines": ["lab-1", "lab-2", "lab-9"]}, "cannot log in to lab-9: .*resolve"),
        ({"user": "no-such-user"}, "cannot log in to lab-1: .*Permission denied"),
        ({"python": "/no/python"}, "cannot run Python on lab-1"),
        ({"python": "true"}, "lab-1 ran something other than Python"),
    ],
)
def test_a_machine_that_cannot_be_used_is_one_line(tmp_path, table, said):
    with pytest.raises(BadInput, match=said) as refused:
        trainquake.run("kill-one-replica", out=tmp_path / "run", profile=profile(**table))
    assert "\n" not in str(refused.value)


def test_a_login_that_never_runs_the_command_is_refused(tmp_path):
    keys = Path.home() / "key.pub"
    keys.write_text(f'command="echo Please use the portal" {(key := keys.read_text())}')
    try:
        with pytest.raises(BadInput, match=r"lab-1 ran something other than Python.*forces a command"):
            trainquake.run("kill-one-replica", out=tmp_path / "run", profile=profile())
    finally:
        keys.write_text(key)


def test_a_machine_that_hangs_up_on_every_other_login_ends_no_run(site, tmp_path):
    """So does an sshd at which many others are logging in."""
    (way := tmp_path / "way").write_text(
        '#!/bin/sh\necho >>"$0.logins"\nmkdir "$0.dropped" 2>/dev/null && exit\n'
        'rmdir "$0.dropped"; exec busybox nc "$@"'
    )
    way.chmod(0o755)
    here = profile(machines=["lab-1"], options=[f"ProxyCommand={way} %h %p"])
    job = Job(stack="pytorch", command=["echo", "here"])
    run = trainquake.run(Scenario(job=job), out=tmp_path / "run", profile=here)
    assert [log.read_text() for log in run.folder.glob("logs/*.0.log")] == ["here\n"]
    assert not events(run, ev.Warned)
    # The preflight, the agent's start, its channel and the sweep.
    assert (tmp_path / "way.logins").read_text().count("\n") == 2 * 4


@pytest.mark.parametrize("shell", ["sh", "bash", "tcsh"])
def test_every_login_shell_reads_the_command_alike(shell):
    odd = "a!b 'c' \"d\" $HOME `x` \\ \\n {e,f} * ü !!"
    line = for_a_login_shell([sys.executable], ["-c", f"import sys\nprint({odd!r})\nprint(sys.argv[1])", odd])
    assert say(shell, "-c", line).splitlines()[-2:] == [odd, odd]


def test_a_machine_that_wants_a_second_factor_is_used_through_the_user_s_own_connection(site, tmp_path):
    """Once the user has logged in, no key is enough."""
    keys, scenario = Path.home() / "key.pub", Scenario(job=Job(replicas=1, command=["echo", "here"]))
    one_machine, login = profile(machines=["lab-1"]), ["ssh", "-T", "-oRemoteCommand=echo in; cat", "lab-1"]
    with subprocess.Popen(login, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as session:
        assert b"in\n" in session.stdout
        hidden = keys.rename(keys.with_suffix(".hidden"))
        try:
            with pytest.raises(BadInput, match=r"cannot log in to lab-2: .*ControlMaster"):
                trainquake.run(scenario, out=tmp_path / "refused", profile=profile(machines=["lab-2"]))
            run = trainquake.run(scenario, out=tmp_path / "run", profile=one_machine)
        finally:
            hidden.rename(keys)
        assert (run.folder / "logs/replica-0.0.log").read_text() == "here\n"
        assert session.poll() is None


def test_the_interface_of_a_shared_machine_is_never_touched(tmp_path):
    scenario = Scenario(faults=[LinkDown(at_step=1)])
    with pytest.raises(Unsupported, match="share their machine's"):
        trainquake.run(scenario, out=tmp_path / "run", profile=profile())


def test_an_agent_without_the_right_says_so_before_the_job_starts(site, tmp_path):
    # Only the kernel can apply this one.
    scenario = trainquake.Scenario(faults=[trainquake.PacketLoss(at_step=3)])
    run = trainquake.run(scenario, out=tmp_path / "run", profile=profile(python=sys.executable))
    assert run.verdict == "inconclusive"
    assert "lacks CAP_NET_ADMIN" in run.summary
    assert not events(run, ev.Spawned)


def test_a_cut_spares_a_bystander_and_follows_a_replaced_peer(site, controller):
    """Replica 2 stays cut from all, while replica 1 moves to the spare machine."""
    process, out = controller("""
        job = { replicas = 3, min_replicas = 1, duration = "1h" }
        faults = [
            { kind = "partition", target = "replica:2", at_step = 3, duration = "forever" },
            { kind = "host-loss", target = "replica:1", at_step = 10 },
        ]
    """)
    eventually(lambda: [each for each in events(out, ev.Spawned) if each.attempt == 1], 120)
    assert events(out, ev.HostReady)[-1].machine == "lab-4"

    def answer(machine, address, port):
        knock = (
            f"import socket; s = socket.socket(); s.settimeout(2); print(s.connect_ex(('{address}', {port})))"
        )
        return int(say(*on_machine(machine), sys.executable, "-Sc", knock))

    listening = say(*on_machine("lab-3"), "ss", "--listening", "--tcp", "--numeric", "--no-header")
    (jobs, *_) = {int(port) for port in re.findall(r":(\d+) ", listening)} - {22}
    assert answer("lab-1", "lab-3", 22) == answer("lab-4", "lab-3", 22) == answer("lab-3", "lab-1", 22) == 0
    assert answer("lab-1", "lab-3", jobs) == answer("lab-4", "lab-3", jobs) == errno.EAGAIN
    # The machine that has left the run is a bystander now. Its packets arrive, and the server turns it away.
    assert answer("lab-2", "lab-3", jobs) in (0, errno.ECONNRESET)
    process.terminate()
    assert process.wait(60) == 3
    assert "trainquake" not in say(*on_machine("lab-3"), "nft", "list", "tables")
