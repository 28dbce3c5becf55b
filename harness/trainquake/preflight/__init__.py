"""`doctor --cluster`: a profile's job, briefly, on its own cluster, through one fault of each family."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from trainquake.checks.symptom import first_symptom
from trainquake.doctor import Line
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
    waiting, results = [], {}
    for family in FAMILIES:
        if refusal := _refusal(profile, family):
            results[family] = refusal
        else:
            waiting.append(family)

    has_trained = False
    while True:
        run = carry_out(_plan(profile, waiting))
        # A host says what it lacks before anything starts, which ends the run.
        if lacking := next(
            (each for each in waiting if f"cannot apply {each.fault.kind}:" in run.summary), None
        ):
            results[lacking] = Line("Faults", "broken", f"{lacking.title}: {run.summary}", lacking.advice)
            waiting.remove(lacking)
            continue
        if not has_trained:
            yield from findings.of_the_start(run)
            has_trained = run.steps > 0
        if not run.steps:
            why = "the job did not train" + f" the second time: {run.summary}" * has_trained
            status: findings.Status = "broken" if has_trained else "missing"
            results |= {each: Line("Faults", status, f"{each.title}: not tried", why) for each in waiting}
            break
        tried = list(_outcomes(run, waiting))
        results |= dict(zip(waiting, tried, strict=False))
        # Those after a failure get a run of their own.
        if not (waiting := waiting[len(tried) :]):
            break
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
        status: findings.Status = "broken" if family.is_claimed(profile) else "missing"
        return Line("Faults", status, family.title, error.problems[0][1])
    return None


def _outcomes(run: Run, families: list[Family]) -> Iterator[Line]:
    """A line for each family, up to the first that went wrong."""
    timeline, by_kind = run._timeline, {fault.kind: fault for fault in run.faults}
    symptom = first_symptom(timeline, run._result)
    blamed = timeline.hit_before(symptom.t) if symptom else None
    for family in families:
        fault = by_kind[family.fault.kind]
        recovered = fault.recovery is not None and fault.recovery.status == "recovered"
        # Whatever else went wrong must not go unreported.
        is_blamed = blamed.fault.kind == fault.kind if blamed else family is families[-1]
        if not recovered or (is_blamed and run.verdict != "pass"):
            cause = run.summary if fault.landed or timeline.gaps else fault.proof
            advice = findings.what_to_change(run) if fault.landed else family.advice
            yield Line("Faults", "broken", f"{family.title}: {cause}", f"{advice}. See {run.report}")
            return
        assert fault.recovery is not None
        took = seconds(fault.recovery.seconds or 0)
        yield Line("Faults", "ok", f"{family.title} landed, and the job recovered in {took}")
