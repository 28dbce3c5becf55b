"""An allocation for each replica, or else a share of the one that the controller is in."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
import shutil
import sys
import time
from pathlib import Path

from trainquake.backends import Host, Waiting, boot, slurm_jobs
from trainquake.backends import slurm_commands as commands
from trainquake.backends.interposer import python_path_keeper
from trainquake.backends.ledger import Ledger
from trainquake.backends.mounts import owner_of, uses_run_dir, with_run_dir
from trainquake.backends.placement import Placement, Slot, pool_of, validate_capacity
from trainquake.backends.remote import Names, await_listening, full_name, validate_remote
from trainquake.backends.slurm_commands import ask
from trainquake.backends.streams import ProcessStream
from trainquake.errors import BackendError, BadInput, Unsupported
from trainquake.host.protocol import PATH_LIBRARY, Component, is_service
from trainquake.host.protocol.connection import in_background
from trainquake.scenario.backend_configs import Mount
from trainquake.scenario.models import Profile
from trainquake.scenario.plan import Plan

_END_REASONS = {
    "PREEMPTED": "was preempted",
    "TIMEOUT": "reached its time limit",
    "NODE_FAIL": "lost its node",
    "OUT_OF_MEMORY": "ran out of memory",
    "CANCELLED": "was cancelled",
}
#: A job that is pending for one of these will never start.
_NEVER_STARTS = re.compile(r"Partition(Time|Node)Limit|PartitionConfig|BadConstraints|Invalid|Max\w+PerJob")
_WHOLE_NODES = "a Docker container sees all of a node's GPUs, and not the job's, so the job needs --exclusive"


class SlurmBackend:
    def __init__(self, plan: Plan, ledger: Ledger) -> None:
        self._plan = plan
        self._config = plan.profile.slurm
        self._ledger = ledger
        self._names = Names()
        self._jobs: dict[Host, str] = {}
        self._probe: Path | None = None
        self._shared = "" if plan.job.is_launcher else _shared_job(plan)
        self._gpus = _gpus_by_node(plan, self._shared)
        self._placement = (
            Placement(plan, _nodes_of(self._shared), _pool(plan, self._gpus)) if self._shared else None
        )
        ledger.open()
        if self._shared:
            ledger.enter(self._shared)

    @staticmethod
    def validate(plan: Plan) -> None:
        if plan.job.is_launcher:
            return _validate_launcher(plan)
        validate_remote(plan, isolated=False, services_keep_their_addresses=bool(_shared_job(plan)))
        if _sees_every_gpu(plan) and not _shared_job(plan) and "--exclusive" not in plan.profile.slurm.flags:
            raise BadInput(_WHOLE_NODES, "slurm.flags")

    @staticmethod
    def preflight(plan: Plan) -> None:
        try:
            if plan.job.is_launcher:
                ask("sbatch", "--version")
                return
            if job := _shared_job(plan):
                _validate_shared(plan, job)
                return
            for for_a_service in (False, True):
                ask("sbatch", "--test-only", *commands.request(plan, for_a_service), "--wrap=true")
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

    def acquire(self, component: Component, waiting: Waiting) -> list[Host]:
        name = self._names.next(component)
        if self._plan.job.is_launcher:
            # sbatch runs here.
            return [
                Host(
                    name,
                    lambda words: ProcessStream([sys.executable, *words]),
                    False,
                    address="127.0.0.1",
                    interface="lo",
                )
            ]
        if self._placement is not None:
            job, slots = self._shared, self._placement.take(component, waiting)
        else:
            job = waiting.outlast(commands.BUSY, lambda: self._allocate(name, is_service(component), waiting))
            slots = [Slot(node) for node in _nodes_of(job)]
        return [self._start(job, slot, name, index, component, waiting) for index, slot in enumerate(slots)]

    def launch(self, argv: list[str], env: dict[str, str], folder: Path) -> tuple[list[str], dict[str, str]]:
        # The job starts before any agent on its nodes, so it needs the probe where they can all read it.
        self._probe = folder / "probe"
        library = b"" if re.search(r"[\s:]", str(self._probe)) else python_path_keeper()
        boot.unpack(self._probe, {PATH_LIBRARY: library})
        first = {"PYTHONPATH": self._probe} | ({"LD_PRELOAD": self._probe / PATH_LIBRARY} if library else {})
        given = os.environ | env
        env = env | {
            name: ":".join(filter(None, (str(path), given.get(name)))) for name, path in first.items()
        }
        # By that name it is found, and swept away.
        return [argv[0], "--wait", f"--job-name={self._ledger.run}-launcher", *argv[1:]], env

    def launchers_machines(self, waiting: Waiting) -> list[Host]:
        while not (jobs := _ours(self._ledger.run, "--states=RUNNING")):
            queued = _ours(self._ledger.run, "--states=PENDING")
            waiting.pause(
                f"job {queued[0]} is queued ({_state(queued[0])[1]})" if queued else "SLURM has no job yet"
            )
        (service,), nodes = self._plan.services, enumerate(_nodes_of(jobs[0]))
        return [self._start(jobs[0], Slot(node), "node", index, service, waiting) for index, node in nodes]

    def beside(self, host: Host, component: Component, waiting: Waiting) -> Host:
        slot = Slot(host.name.partition("@")[2])
        return self._start(self._jobs[host], slot, self._names.next(component), 0, component, waiting)

    def _start(
        self, job: str, slot: Slot, name: str, index: int, component: Component, waiting: Waiting
    ) -> Host:
        socket = full_name(self._ledger.run, name) + f"-{index}" * bool(index)
        dial = functools.partial(self._step, job, slot.machine, socket, component, False)
        start = functools.partial(self._step, job, slot.machine, socket, component, True)
        waiting.outlast(
            commands.BUSY, lambda: await_listening(start(boot.waiting_at(socket)), waiting, slot.machine)
        )
        host = Host(f"{name}@{slot.machine}", dial, False, socket, interface=self._config.interface or "")
        host.env, host.end_reason = slot.env(self._plan.profile.device), functools.partial(_end_reason, job)
        # The other wrappers run as the user.
        host.owner = owner_of(self._mounts(component)) if self._config.container == "docker" else None
        host.start_another = start if self._config.container == "pyxis" else None
        self._jobs[host] = job
        return host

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
        if self._probe is not None:
            shutil.rmtree(self._probe, ignore_errors=True)

    def _allocate(self, name: str, for_a_service: bool, waiting: Waiting) -> str:
        job_name = full_name(self._ledger.run, name)
        request = commands.request(self._plan, for_a_service)
        salloc = ProcessStream(
            ["salloc", "--no-shell", "--no-bell", f"--job-name={job_name}", *request],
            commands.environment(),
        )
        self._ledger.adopt(salloc.process.pid)
        ended = in_background(lambda: all(iter(salloc.read, b"")))
        try:
            ended.join(0.3)
            while ended.is_alive():
                job = _job_in(salloc)
                reason = _state(job)[1] if job else "SLURM has not answered"
                if _NEVER_STARTS.search(reason):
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
            said = commands.complaint(list(salloc.errors))
            if commands.BUSY.search(said):
                # It may have been granted, and only the answer lost.
                ask("scancel", f"--user={os.getuid()}", f"--name={job_name}")
            raise BackendError(f"SLURM gave {name} no allocation: {said}")
        return _job_in(salloc)

    def _mounts(self, component: Component) -> list[Mount]:
        # Only then must the nodes have the run's folder.
        if uses_run_dir(self._plan) and not is_service(component):
            return with_run_dir(self._plan, self._ledger.run_folder, self._config.mounts)
        return self._config.mounts

    def _step(
        self, job: str, node: str, name: str, component: Component, starts: bool, arguments: list[str]
    ) -> ProcessStream:
        device = "cpu" if is_service(component) else self._plan.profile.device
        mounts = self._mounts(component)
        python = commands.python_in_wrapper(self._config, mounts, device, self._ledger.run, name, starts)
        step = commands.step(job, node, name if starts else f"{name}-channel", self._gpus.get(node, 0))
        return ProcessStream([*step, *python, *arguments], commands.environment())


def as_one_job(plan: Plan) -> Plan:
    """A plan whose only replica has a host for each of that plan's, so that SLURM grants them together."""
    if plan.profile.backend != "slurm" or _shared_job(plan):
        return plan
    nodes = plan.job.replicas
    job = plan.job.model_copy(update={"replicas": 1, "ranks_per_replica": nodes * plan.most_ranks})
    slurm = plan.profile.slurm.model_copy(update={"nodes_per_replica": nodes})
    return plan.model_copy(update={"job": job, "profile": plan.profile.model_copy(update={"slurm": slurm})})


def _validate_launcher(plan: Plan) -> None:
    program, *words = plan.job.command or [""]
    if os.path.basename(program) != "sbatch":
        raise BadInput(
            'must submit the job, as ["sbatch", "job.sh"] does, for orchestrator = "own"', "job.command"
        )
    if any(
        re.match(r"--job-name|-J", word)
        for word in itertools.takewhile(
            lambda word: not os.path.isfile(os.path.join(plan.folder, word)), words
        )
    ):
        raise BadInput("names its job, and trainquake has to; leave out --job-name", "job.command")
    if plan.profile.slurm.container:
        raise Unsupported('cannot be used with orchestrator = "own"', "slurm.container")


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


def _validate_shared(plan: Plan, job: str) -> None:
    nodes, gpus = _nodes_of(job), _gpus_by_node(plan, job)
    for node, count in gpus.items():
        if not count and slurm_jobs.schedules_gpus_of(node):
            raise BadInput(
                f"job {job}, which trainquake is in, has no GPU on {node}; give it --gpus-per-node",
                "slurm.allocation",
            )
    validate_capacity(plan, len(nodes), _pool(plan, gpus))
    if _sees_every_gpu(plan) and not slurm_jobs.has_whole_nodes(job):
        raise BadInput(_WHOLE_NODES, "slurm.container")


def _gpus_by_node(plan: Plan, shared_job: str) -> dict[str, int]:
    return slurm_jobs.gpus_by_node(shared_job) if shared_job and plan.profile.device != "cpu" else {}


def _pool(plan: Plan, gpus_by_node: dict[str, int]) -> list[str]:
    on_every_node = min(gpus_by_node.values(), default=0)
    if plan.profile.slurm.gpus is None and on_every_node:
        return list(map(str, range(on_every_node)))
    return pool_of(plan, here=False)


def _job_in(salloc: ProcessStream) -> str:
    return next(iter(re.findall(r"job allocation (\d+)", " ".join(salloc.errors.copy()))), "")


def _nodes_of(job: str) -> list[str]:
    if not (nodes := ask("squeue", "--noheader", f"--jobs={job}", "--format=%N").strip()):
        raise BackendError(f"job {job} has no nodes: {_end_reason(job)}")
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


def _end_reason(job: str) -> str:
    deadline = time.monotonic() + 45
    # Why it ended shows only once its processes have.
    while (state := _state(job)[0]) == "COMPLETING" and time.monotonic() < deadline:
        time.sleep(0.3)
    if state in ("RUNNING", ""):
        return ""
    return f"SLURM job {job} {_END_REASONS.get(state, f'ended as {state}')}, which trainquake did not cause"
