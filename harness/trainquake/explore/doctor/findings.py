"""What a run's start shows of a cluster: its hosts, versions and devices, and whether the job trains."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator

from trainquake.explore.doctor.machine import Line, Status, version_line
from trainquake.judge.result import causes_first
from trainquake.runs.run import Run
from trainquake.words import counted, listed, seconds

_HOSTS = {
    "local": "see `trainquake doctor`",
    "docker": "check docker.image, docker.python, docker.mounts and the devices",
    "slurm": "check slurm.partition, slurm.wait, slurm.python, the container and what each job asks for",
    "kubernetes": "check kubernetes.image, kubernetes.python, the resources, quotas and node selector",
    "ssh": "check that `ssh MACHINE` logs in with no prompt, and ssh.python",
}
_AFTER_A_FAULT = {
    "blast-radius": "if the bystander timed out, raise job.timeouts.quorum; else see the known defects",
    "quorum-continuity": "put job.timeouts.join above the collective's, and expect.max_stall above both",
    "recovery-time": "raise expect.max_recovery, if the victim was only slow to start or to heal",
    "peer-heal": "put all of the trainer's state in the state dict that it gives torchft",
    "replica-agreement": "put all of the trainer's state in the state dict that it gives torchft",
}


def of_the_start(run: Run) -> Iterator[Line]:
    records, plan = run.timeline.records, run.timeline.plan
    wanted = len(plan.services) + plan.job.replicas * plan.hosts_per_replica
    if len(records.hosts) < wanted:
        yield Line("Hosts", "broken", run.summary, _HOSTS[plan.profile.backend])
        return
    hosts = records.hosts[:wanted]
    yield Line(
        "Hosts", "ok", f"{listed(sorted(host.name for host in hosts))} answered, after {seconds(hosts[-1].t)}"
    )
    yield from _versions(run)
    yield from _devices(run)
    yield from _workload(run)


def ending_code(run: Run) -> str:
    return ending.code if (ending := run.timeline.records.ending) else ""


def what_to_change(run: Run) -> str:
    if run.timeline.records.ending and run.timeline.records.ending.reason == "error":
        return _HOSTS[run.timeline.plan.profile.backend]
    failed = causes_first([check for check in run.result.checks if check.verdict == "fail"])
    return _AFTER_A_FAULT.get(failed[0].name if failed else "", "fix what that names")


def _versions(run: Run) -> Iterator[Line]:
    job = run.timeline.plan.job
    needed = ["torch", "torchft"]
    needed += ["torchmonarch"] * (job.restart_policy.uses_monarch) + ["torchtitan"] * (
        job.workload == "titan"
    )
    for name in ("python", *needed):
        hosts = defaultdict(list)
        for host in run.hosts:
            if not host.service or name in ("torchft", "torchmonarch"):
                hosts[host.versions.get(name)].append(host.name)
        if lacking := hosts.pop(None, None):
            # One that was installed from source may have no record.
            status: Status = "warning" if run.steps else "broken"
            advice = "install it there, as containers/install-stack does, or set the profile's python"
            yield Line("Versions", status, f"{name} was not found on {listed(lacking)}", advice)
        if len(hosts) > 1:
            found = "; ".join(f"{version} on {listed(names)}" for version, names in hosts.items())
            yield Line("Versions", "warning", f"{name} differs: {found}", "install one version on all hosts")
        else:
            yield from (version_line("Versions", name, version) for version in hosts if version)


def _devices(run: Run) -> Iterator[Line]:
    plan, ready = run.timeline.plan, [rank.ready for rank in run.timeline.records.ranks if rank.ready]
    wanted = plan.profile.device
    bare = [host.name for host in run.hosts if not host.service and not host.gpus]
    advice = f"give the hosts their GPUs and a {wanted} build of torch, or change the profile's device"
    if wanted != "cpu" and any(each.device != wanted for each in ready):
        yield Line(
            "Devices",
            "broken",
            f"the profile asks for {wanted}, and ranks ran on {run.result.device}",
            advice,
        )
    elif wanted != "cpu" and not ready and bare:
        yield Line("Devices", "broken", f"the driver shows no GPU on {listed(bare)}", advice)
    elif ready:
        gpus = Counter(each.gpu for each in ready if each.gpu and not each.attempt)
        loaded = [(name, ready[0].versions.get(name)) for name in ("rocm", "rccl", "cuda", "nccl")]
        facts = [f"{count} × {name}" for name, count in gpus.items()]
        facts += [f"{name} {version}" for name, version in loaded if version]
        yield Line("Devices", "ok", "; ".join([f"ranks ran {run.result.ran_on}", *facts]))
    if wanted == "rocm" and "HSA_NO_SCRATCH_RECLAIM" not in plan.variables:
        advice = f'unless the hosts set it, put HSA_NO_SCRATCH_RECLAIM = "1" in {plan.profile.backend}.env'
        yield Line("Devices", "warning", "the profile leaves out a variable that RCCL asks for", advice)


def _workload(run: Run) -> Iterator[Line]:
    timeline = run.timeline
    job, first = timeline.plan.job, [rank for rank in timeline.records.ranks if rank.ready]
    name = job.workload or "the command"
    see = f"The logs are in {run.folder / 'logs'}"
    if len({rank.replica for rank in first}) < job.replicas:
        slow = ending_code(run) == "start-timeout"
        advice = (
            "raise job.timeouts.start if it was only slow"
            if slow
            else "fix that, on the hosts, in [job] or in the profile's env"
        )
        yield Line("Workload", "broken", f"{name} did not start: {run.summary}", f"{advice}. {see}")
        return
    built = max(rank.ready.t for rank in first if rank.ready and not rank.ready.attempt)
    yield Line(
        "Workload", "ok", f"{name} was built on {counted(job.replicas, 'replica')}, after {seconds(built)}"
    )
    if timeline.surviving:
        yield Line("Workload", "ok", f"a step was committed, after {seconds(timeline.surviving[0].t)}")
    else:
        advice = (
            "let the hosts reach each other on any port, name their network in the profile's interface,"
            " and put job.timeouts.collective above the time of a first step"
        )
        yield Line("Workload", "broken", run.summary, f"{advice}. {see}")
    yield from (Line("Workload", "warning", text) for text in run.result.warnings)
