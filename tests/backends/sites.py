"""Each lab as its administrator sees it, with its own tools and none of trainquake's."""

import contextlib
import json
import os
import subprocess
import tomllib
from pathlib import Path

from support import ROOT, eventually
from trainquake import Profile, load_profile

LAB = os.environ.get("LAB", "local")
IMAGE = "lab.invalid/empty:1"
#: A job that says it is up, and never trains. It starts in milliseconds.
IDLE = """
[job]
replicas = 2
command = ["sh", "-c", "echo up; sleep 999"]
env = { MARK = "idle-job" }
"""


def say(*argv):
    return subprocess.run(argv, check=True, capture_output=True, text=True).stdout


def admin(*argv):
    """The tests run as an ordinary user."""
    return say("sudo", *argv)


def on_machine(machine):
    """The words that run a command as root in that machine's network."""
    return ["sudo", "ip", "netns", "exec", machine]


def profile(top=None, **table):
    """The lab's profile, with these keys changed in its backend's table."""
    if LAB == "local":
        return load_profile(ROOT / "containers/profiles/laptop.toml")
    data = tomllib.loads(Path(os.environ["LAB_PROFILE"]).read_text())
    return Profile(**{**data, **(top or {}), LAB: {**data[LAB], **table}})


def all_up(out, replicas=2):
    eventually(lambda: sum("up" in log.read_text() for log in out.glob("logs/replica*")) >= replicas, 120)


def processes_with(word):
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if word.encode() in (entry / "cmdline").read_bytes():
                found.append(int(entry.name))
    return found


class Site:
    def held(self):
        return []

    def ours(self):
        """Whatever of trainquake's is there. A lab has its own processes, so all of them count."""
        if LAB == "local":
            return []
        # The brackets keep it from finding itself.
        idle = admin("sh", "-c", "grep -ls 'idle-jo[b]' /proc/[0-9]*/environ; true").split()
        return [*self.held(), *processes_with("trainquake.host.agent"), *idle]

    def proxy_mistakes(self):
        """The requests for the lab's own hosts that its proxy has had."""
        return [] if LAB == "local" else Path(os.environ["LAB_PROXY_MISTAKES"]).read_text().splitlines()

    @contextlib.contextmanager
    def bystander(self):
        """Somebody else's work, which must be there afterwards."""
        with subprocess.Popen(
            ["ssh", "-T", "-oRemoteCommand=cat", "lab-1"], stdin=subprocess.PIPE
        ) as session:
            yield
            assert session.poll() is None

    def take_away(self, host):
        (agent, *_) = processes_with(f"-{host}\x00300")
        os.kill(agent, 15)
        return "it got SIGTERM"


class Docker(Site):
    def held(self):
        names = say("docker", "ps", "--all", "--format={{.Names}}") + say(
            "docker", "network", "ls", "--format={{.Name}}"
        )
        return [name for name in names.split() if name.startswith("trainquake")]

    @contextlib.contextmanager
    def bystander(self):
        # It even has our label, with another run's id.
        name = say("docker", "run", "--detach", "--label=trainquake.run=another", IMAGE).strip()
        yield
        assert json.loads(say("docker", "inspect", name))[0]["State"]["Running"]
        say("docker", "rm", "--force", name)

    def take_away(self, host):
        say("docker", "kill", *(name for name in self.held() if name.endswith(host)))
        return "its container ended with status 137"


class Slurm(Site):
    def held(self):
        lines = say("squeue", "--noheader", "--states=PENDING,RUNNING", "--format=%j").split()
        return [name for name in lines if name.startswith("trainquake")]

    @contextlib.contextmanager
    def bystander(self):
        job = say("sbatch", "--parsable", "--output=/dev/null", "--wrap=sleep 999").strip()
        yield
        assert say("squeue", "--noheader", f"--jobs={job}", "--format=%T").strip() == "RUNNING"
        say("scancel", job)

    def take_away(self, host):
        (name,) = (name for name in self.held() if name.endswith(host))
        node = say("squeue", "--noheader", f"--name={name}", "--format=%N").strip()
        say(
            "sbatch",
            "--partition=urgent",
            f"--nodelist={node}",
            "--exclusive",
            "--output=/dev/null",
            "--wrap=true",
        )
        return "was preempted, which trainquake did not cause"


class Kubernetes(Site):
    def kubectl(self, *words):
        return say("kubectl", "--namespace=chaos", *words)

    def held(self):
        return [name for name in self.kubectl("get", "pods", "--output=name").split() if "trainquake" in name]

    @contextlib.contextmanager
    def bystander(self, memory="16Mi"):
        asks = {"name": "bystander", "resources": {"limits": {"cpu": "100m", "memory": memory}}}
        self.kubectl(
            "run",
            "bystander",
            f"--image={IMAGE}",
            "--image-pull-policy=Never",
            "--labels=trainquake.run=another",
            "--override-type=strategic",
            f"--overrides={json.dumps({'spec': {'containers': [asks]}})}",
        )
        self.kubectl("wait", "--for=condition=Ready", "pod/bystander")
        yield
        assert (
            self.kubectl(
                "get", "pod", "bystander", "--output=jsonpath={.status.phase}{.metadata.deletionTimestamp}"
            )
            == "Running"
        )
        self.kubectl("delete", "pod", "bystander")

    def take_away(self, host):
        self.kubectl("delete", "--wait=false", *(name for name in self.held() if name.endswith(host)))
        return "was deleted, and not by trainquake"


SITES = {
    "local": Site,
    "docker": Docker,
    "slurm": Slurm,
    "kubernetes": Kubernetes,
    "ssh": Site,
}
