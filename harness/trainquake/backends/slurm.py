"""An allocation for each replica, or else a share of the one that the controller is in."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import time

from trainquake.backends import Host, Waiting, boot
from trainquake.backends import slurm_commands as commands
from trainquake.backends.ledger import Ledger
from trainquake.backends.placement import Placement, Slot, pool_of, vet_room
from trainquake.backends.remote import Names, await_listening, full_name, vet_remote
from trainquake.backends.slurm_commands import ask
from trainquake.backends.streams import ProcessStream
from trainquake.errors import BackendError, BadInput
from trainquake.scenario.models import Profile
from trainquake.scenario.plan import Plan
from trainquake.wire import LIGHTHOUSE, in_background

_FATES = {
    "PREEMPTED": "was preempted",
    "TIMEOUT": "reached its time limit",
    "NODE_FAIL": "lost its node",
    "OUT_OF_MEMORY": "ran out of memory",
    "CANCELLED": "was cancelled",
}
#: A job that is pending for one of these will never start.
_HOPELESS = re.compile(r"Partition(Time|Node)Limit|PartitionConfig|BadConstraints|Invalid|Max\w+PerJob")
_WHOLE_NODES = "a Docker container sees all of a node's GPUs, and not the job's, so the job needs --exclusive"


class SlurmBackend:
    def __init__(self, plan: Plan, ledger: Ledger) -> None:
        self._plan = plan
        self._place = plan.profile.slurm
        self._ledger = ledger
        self._names = Names()
        self._jobs: dict[Host, str] = {}
        self._shared = _shared_job(plan)
        self._placement = Placement(plan, _nodes_of(self._shared), _pool(plan)) if self._shared else None
        ledger.open()
        if self._shared:
            ledger.enter(self._shared)

    @staticmethod
    def vet(plan: Plan) -> None:
        vet_remote(plan, isolated=False, lighthouse_keeps_its_address=bool(_shared_job(plan)))
        if _sees_every_gpu(plan) and not _shared_job(plan) and "--exclusive" not in plan.profile.slurm.flags:
            raise BadInput(_WHOLE_NODES, "slurm.flags")

    @staticmethod
    def reach(plan: Plan) -> None:
        try:
            if job := _shared_job(plan):
                vet_room(plan, len(_nodes_of(job)), _pool(plan))
                if (
                    _sees_every_gpu(plan)
                    and ask("squeue", "--noheader", f"--jobs={job}", "--format=%h").strip() != "NO"
                ):
                    raise BadInput(_WHOLE_NODES, "slurm.container")
                return
            for for_lighthouse in (False, True):
                ask("sbatch", "--test-only", *commands.request(plan, for_lighthouse), "--wrap=true")
        except BackendError as error:
            raise BadInput(f"SLURM cannot give the hosts: {error}") from None

    @staticmethod
    def sweep(profile: Profile, run: str, entries: list[list[str]]) -> int:
        for (shared,) in entries:
            # The job itself is the user's. SIGTERM lets each agent clean up.
            steps = _ours(run, "--steps", f"--jobs={shared}")
            if steps:
                ask("scancel", "--signal=15", *steps)
            return len(steps)
        jobs = _ours(run, "--states=PENDING,RUNNING,SUSPENDED,CONFIGURING")
        if jobs:
            ask("scancel", "--quiet", *jobs)
        return len(jobs)

    def acquire(self, replica: int, waiting: Waiting) -> list[Host]:
        name = self._names.next(replica)
        if self._placement is not None:
            job, slots = self._shared, self._placement.take(replica, waiting)
        else:
            job = self._allocate(name, replica == LIGHTHOUSE, waiting)
            slots = [Slot(node) for node in _nodes_of(job)]
        hosts: list[Host] = []
        for slot in slots:
            socket = full_name(self._ledger.run, name) + f"-{len(hosts)}" * bool(hosts)
            dial = functools.partial(self._step, job, slot.machine, socket, replica, False)
            holder = self._step(job, slot.machine, socket, replica, True, boot.waiting_at(socket))
            await_listening(holder, waiting, slot.machine)
            host = Host(f"{name}@{slot.machine}", dial, False, socket, interface=self._place.interface or "")
            host.env, host.fate = slot.env(self._plan.profile.device), functools.partial(_fate, job)
            self._jobs[host] = job
            hosts.append(host)
        return hosts

    def lose(self, hosts: list[Host]) -> str:
        if self._shared:
            return f"the steps of {', '.join(host.name for host in hosts)} were ended"
        ask("scancel", self._jobs[hosts[0]])
        return f"job {self._jobs[hosts[0]]} of {', '.join(host.name for host in hosts)} was cancelled"

    def release(self, hosts: list[Host]) -> None:
        job = self._jobs[hosts[0]]
        if not self._shared and _state(job)[0] == "RUNNING":
            raise BackendError(f"job {job} is still running, though it was cancelled")

    def close(self) -> None:
        if self._placement is not None:
            self._placement.close()

    def _allocate(self, name: str, for_lighthouse: bool, waiting: Waiting) -> str:
        job_name = full_name(self._ledger.run, name)
        request = commands.request(self._plan, for_lighthouse)
        salloc = ProcessStream(
            ["salloc", "--no-shell", "--no-bell", f"--job-name={job_name}", *request], commands.environment()
        )
        self._ledger.adopt(salloc.process.pid)
        ended = in_background(lambda: all(iter(salloc.read, b"")))
        try:
            ended.join(0.3)
            while ended.is_alive():
                job = _job_in(salloc)
                reason = _state(job)[1] if job else "SLURM has not answered"
                if _HOPELESS.search(reason):
                    raise BackendError(
                        f"job {job} for {name} can never start: {reason};"
                        " see slurm.time_limit and the partition's limits"
                    )
                waiting.pause(f"job {job} is queued ({reason})" if job else reason)
        except BackendError:
            # On SIGTERM it withdraws its request.
            salloc.process.terminate()
            ended.join(5)
            raise
        if not any("Granted" in line for line in salloc.errors):
            raise BackendError(f"SLURM gave {name} no allocation: {commands.complaint(list(salloc.errors))}")
        return _job_in(salloc)

    def _step(
        self, job: str, node: str, name: str, replica: int, starts: bool, arguments: list[str]
    ) -> ProcessStream:
        device = "cpu" if replica == LIGHTHOUSE else self._plan.profile.device
        python = commands.python_in_wrapper(self._place, device, self._ledger.run, name, starts)
        step = commands.step(job, node, name + "-channel" * (not starts))
        return ProcessStream([*step, *python, *arguments], commands.environment())


def _shared_job(plan: Plan) -> str:
    job, setting = os.environ.get("SLURM_JOB_ID", ""), plan.profile.slurm.allocation
    if setting == "shared" and not job:
        raise BadInput(
            'is "shared", but trainquake is in no allocation; run it under sbatch or salloc',
            "slurm.allocation",
        )
    return "" if setting == "own" else job


def _sees_every_gpu(plan: Plan) -> bool:
    return plan.profile.slurm.container == "docker" and plan.profile.device != "cpu"


def _pool(plan: Plan) -> list[str]:
    on_node = os.environ.get("SLURM_GPUS_ON_NODE", "")
    if plan.profile.slurm.gpus is None and on_node.isdigit():
        return list(map(str, range(int(on_node))))
    return pool_of(plan, here=False)


def _job_in(salloc: ProcessStream) -> str:
    return next(iter(re.findall(r"job allocation (\d+)", " ".join(salloc.errors.copy()))), "")


def _nodes_of(job: str) -> list[str]:
    if not (nodes := ask("squeue", "--noheader", f"--jobs={job}", "--format=%N").strip()):
        raise BackendError(f"job {job} has no nodes: {_fate(job)}")
    return ask("scontrol", "show", "hostnames", nodes).split()


def _ours(run: str, *which: str) -> list[str]:
    lines = ask("squeue", "--noheader", f"--user={os.getuid()}", *which, "--format=%i %j").splitlines()
    return [
        number for number, _, name in (line.partition(" ") for line in lines) if name.startswith(f"{run}-")
    ]


def _state(job: str) -> tuple[str, str]:
    """From squeue, which remembers a job for some minutes after its end. sacct would need a database."""
    with contextlib.suppress(BackendError):
        state, _, reason = ask(
            "squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T %r"
        ).partition(" ")
        return state, reason.strip()
    return "", ""


def _fate(job: str) -> str:
    deadline = time.monotonic() + 45
    # Why it ended shows only once its processes have.
    while (state := _state(job)[0]) == "COMPLETING" and time.monotonic() < deadline:
        time.sleep(0.3)
    if state in ("RUNNING", ""):
        return ""
    return f"SLURM job {job} {_FATES.get(state, f'ended as {state}')}, which trainquake did not cause"
