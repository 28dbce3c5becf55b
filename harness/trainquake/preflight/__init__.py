"""`doctor --cluster`: a profile's job, briefly, on its own cluster, through one fault of each family."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from trainquake.doctor import Line, Status
from trainquake.errors import BadInput, Unsupported
from trainquake.preflight import findings
from trainquake.preflight.families import FAMILIES, Family
from trainquake.runner.outcome import Run
from trainquake.runner.run import prepare
from trainquake.scenario.models import Expect, Job, Profile, Scenario
from trainquake.scenario.plan import Plan
from trainquake.words import seconds

#: The most that a test of the suites asks for, the campaigns aside.
_SUITES_REPLICAS = 4
#: Nothing here is silent for long, and a lost host would take all of the profile's patience to notice.
_PATIENCE = 20.0


def examine_cluster(profile: Profile, carry_out: Callable[[Plan], Run]) -> Iterator[Line]:
    try:
        _plan(profile, [], reach=True)
    except BadInput as error:
        yield Line("Profile", "broken", f"no job can start on {profile.backend}", str(error))
        return
    yield Line("Profile", "ok", f"{profile.backend} takes jobs on {profile.device}")
    yield from _room(profile)
    results = {family: line for family in FAMILIES if (line := _refusal(profile, family))}
    waiting = [family for family in FAMILIES if family not in results]

    def attempt(families: list[Family]) -> Run:
        return carry_out(_plan(profile, families))

    run = attempt(waiting)
    # A host says what it lacks before anything starts, which ends the run.
    while lacking := next(
        (each for each in waiting if f"cannot apply {each.fault.kind}:" in run.summary), None
    ):
        results[lacking] = Line("Faults", "broken", f"{lacking.title}: {run.summary}", lacking.advice)
        waiting.remove(lacking)
        run = attempt(waiting)
    yield from (start := list(findings.of_the_start(run)))

    if any(line.status == "broken" for line in start):
        results |= {each: Line("Faults", "missing", f"{each.title}: not tried") for each in waiting}
    elif run.verdict == "pass":
        results |= {each: _outcome(run, each) for each in waiting}
    else:
        # Which fault did it cannot be told from one run, since harm may show much later.
        alone = {each: _outcome(attempt([each]), each) for each in waiting}
        results |= alone
        if all(line.status == "ok" for line in alone.values()):
            yield _went_wrong("all of them in one run", run, findings.what_to_change(run))
    yield from (results[family] for family in FAMILIES)


def _plan(profile: Profile, families: list[Family], replicas: int = 2, reach: bool = False) -> Plan:
    job: dict[str, Any] = {"steps": len(families) + 3, "monarch": {"patience": _PATIENCE}}
    # A command may depend on the number of replicas that its profile gives.
    if profile.job.command is None:
        job |= {"replicas": replicas, "min_replicas": replicas}
    if profile.job.orchestrator == "none":
        job["orchestrator"] = "restart"
    faults = [each.fault.model_copy(update={"at_step": step}) for step, each in enumerate(families, 2)]
    expect = Expect(skip=[*profile.expect.skip, "loss-parity", "exact-replay"], min_participants=None)
    scenario = Scenario(name="doctor", job=Job(**job), faults=faults, expect=expect)
    return prepare(scenario, profile, seed=None, time_scale=1.0, repeat="", reach=reach)


def _room(profile: Profile) -> Iterator[Line]:
    try:
        _plan(profile, [], _SUITES_REPLICAS)
    except BadInput as error:
        yield Line("Profile", "warning", f"some of the suites need {_SUITES_REPLICAS} replicas", str(error))


def _refusal(profile: Profile, family: Family) -> Line | None:
    try:
        _plan(profile, [family])
    except Unsupported as error:
        status: Status = "broken" if family.is_claimed(profile) else "missing"
        return Line("Faults", status, family.title, error.problems[0][1])
    return None


def _outcome(run: Run, family: Family) -> Line:
    fault = next(each for each in run.faults if each.kind == family.fault.kind)
    if run.verdict != "pass":
        advice = family.advice if run.steps and not fault.landed else findings.what_to_change(run)
        return _went_wrong(family.title, run, advice)
    assert fault.recovery is not None
    took = (
        ""
        if fault.recovery.seconds is None
        else f", and the job recovered in {seconds(fault.recovery.seconds)}"
    )
    return Line("Faults", "ok", f"{family.title} landed{took}")


def _went_wrong(what: str, run: Run, advice: str) -> Line:
    return Line("Faults", "broken", f"{what}: {run.summary}", f"{advice}. See {run.report}")
