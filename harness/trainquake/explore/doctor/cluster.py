"""`doctor --cluster`: a profile's job, briefly, on its own cluster, through one fault of each family."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from trainquake.errors import BadInput, Unsupported
from trainquake.explore.doctor import findings
from trainquake.explore.doctor.families import FAMILIES, RDMA, Family
from trainquake.explore.doctor.machine import Line, Status
from trainquake.runs.run import Run
from trainquake.runs.running import prepare
from trainquake.scenario.models import Expect, Job, Profile, Scenario
from trainquake.scenario.plan import Plan
from trainquake.words import seconds

#: The most that a test of the suites asks for, the campaigns aside.
_SUITES_REPLICAS = 4
#: Nothing here is silent for long, and a lost host would take all of the profile's patience to notice.
_PATIENCE = 20.0


def examine_cluster(profile: Profile, carry_out: Callable[[Plan], Run]) -> Iterator[Line]:
    try:
        _plan(profile, [], preflight=True)
    except BadInput as error:
        yield Line("Profile", "broken", f"no job can start on {profile.backend}", str(error))
        return
    yield Line("Profile", "ok", f"{profile.backend} takes jobs on {profile.device}")
    yield from _room(profile)
    results = {family: line for family in FAMILIES if (line := _refusal(profile, family))}
    waiting = [family for family in FAMILIES if family not in results]

    def try_out(families: list[Family]) -> Run:
        return carry_out(_plan(profile, families))

    run = try_out(waiting)
    # A fault that the hosts cannot apply ends the run.
    while lacking := next((each for each in waiting if _cannot_be_applied(run, each)), None):
        results[lacking] = _outcome(run, lacking)
        waiting.remove(lacking)
        run = try_out(waiting)
    yield from (start := list(findings.of_the_start(run)))

    if any(line.status == "broken" for line in start):
        results |= {each: Line("Faults", "missing", f"{each.title}: not tried") for each in waiting}
    elif run.verdict == "pass":
        results |= {each: _outcome(run, each) for each in waiting}
    else:
        # Which fault did it cannot be told from one run, since harm may show much later.
        alone = {each: _outcome(try_out([each]), each) for each in waiting}
        results |= alone
        if all(line.status == "ok" for line in alone.values()):
            yield _went_wrong("all of them in one run", run, findings.what_to_change(run))
    yield from (results[family] for family in FAMILIES)
    if not any(host.rdma for host in run.timeline.records.hosts):
        yield Line("Faults", "missing", RDMA.title, "no host was seen to have an RDMA device")
    elif not run.steps:
        yield Line("Faults", "missing", f"{RDMA.title}: not tried")
    else:
        yield _refusal(profile, RDMA) or _outcome(try_out([RDMA]), RDMA)


def _plan(profile: Profile, families: list[Family], replicas: int = 2, preflight: bool = False) -> Plan:
    job: dict[str, Any] = {"steps": len(families) + 3, "monarch": {"patience": _PATIENCE}}
    # A command may depend on the number of replicas that its profile gives.
    if profile.job.command is None:
        job |= {"replicas": replicas, "min_replicas": replicas}
    if not profile.job.restart_policy.restarts:
        job["orchestrator"] = "restart"
    faults = [each.fault.model_copy(update={"at_step": step}) for step, each in enumerate(families, 2)]
    expect = Expect(skip=[*profile.expect.skip, "loss-parity", "exact-replay"], min_participants=None)
    scenario = Scenario(name="doctor", job=Job(**job), faults=faults, expect=expect)
    return prepare(scenario, profile, seed=None, time_scale=1.0, repeat="", preflight=preflight)


def _room(profile: Profile) -> Iterator[Line]:
    try:
        _plan(profile, [], _SUITES_REPLICAS, preflight=True)
    except BadInput as error:
        yield Line("Profile", "warning", f"some of the suites need {_SUITES_REPLICAS} replicas", str(error))


def _refusal(profile: Profile, family: Family) -> Line | None:
    try:
        _plan(profile, [family])
    except Unsupported as error:
        status: Status = "broken" if family.is_claimed(profile) else "missing"
        return Line("Faults", status, family.title, error.problems[0][1])
    return None


def _cannot_be_applied(run: Run, family: Family) -> bool:
    return findings.ending_code(run).partition(":")[2] == family.fault.kind


def _outcome(run: Run, family: Family) -> Line:
    if _cannot_be_applied(run, family):
        if findings.ending_code(run).startswith("refused"):
            return Line("Faults", "missing", family.title, run.summary)
        return Line("Faults", "broken", f"{family.title}: {run.summary}", family.advice)
    fault = next(each for each in run.faults if each.kind == family.fault.kind)
    if family is RDMA and run.steps and not fault.landed:
        return Line("Faults", "warning", f"{family.title}: {run.summary}", family.advice)
    if run.verdict != "pass":
        advice = family.advice if run.steps and not fault.landed else findings.what_to_change(run)
        return _went_wrong(family.title, run, advice)
    assert fault.recovery is not None
    took = (
        ""
        if fault.recovery.seconds is None
        else f", and the job recovered in {seconds(fault.recovery.seconds)}"
    )
    how = f" by the {fault.mechanism}" if fault.mechanism else ""
    said = f"{family.title} landed{how}{took}"
    if fault.mechanism == "interposer" and family.is_claimed(run.timeline.plan.profile):
        return Line("Faults", "warning", said, f"the profile expects the kernel to apply it: {family.advice}")
    return Line("Faults", "ok", said)


def _went_wrong(what: str, run: Run, advice: str) -> Line:
    return Line("Faults", "broken", f"{what}: {run.summary}", f"{advice}. See {run.report}")
