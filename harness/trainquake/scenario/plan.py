"""Resolves a scenario, a profile and a seed to a plan, in which nothing is left open."""

from __future__ import annotations

import itertools
import math
import os
import random
from collections.abc import Iterator
from typing import Any

from pydantic import Field, PrivateAttr

from trainquake import words
from trainquake.errors import BadInput, Unsupported
from trainquake.host.protocol import Component, is_service
from trainquake.host.protocol.settings import Experiment
from trainquake.scenario import validation
from trainquake.scenario.backend_configs import BACKENDS
from trainquake.scenario.base import Model, merged
from trainquake.scenario.faults import KINDS, AnyFault, Fault
from trainquake.scenario.models import FORMAT, Expect, Format, Job, Profile, Scenario, Schedule
from trainquake.scenario.plugins import PluginCheck, PluginFault, Plugins, declared
from trainquake.scenario.profile_commands import fitted
from trainquake.scenario.schedules import Entry
from trainquake.scenario.secret_references import SecretsRead
from trainquake.scenario.timeouts import monarch_patience, resolve_timeouts
from trainquake.scenario.values import LONGEST
from trainquake.scenario.workloads import DEFAULT_WORKLOAD, WORKLOADS, workload_named

MAX_OCCURRENCES = 100_000
DEFAULT_STEPS = 50


class Occurrence(Model):
    """One firing of an entry of `faults`."""

    entry: int
    #: Seconds on the fault clock, or None where the entry has `at_step`.
    at: float | None = None
    #: Seeds the victim of a `random` target, and the moment in the step where there is no phase.
    draw: int = 0
    #: Which member of a mix it is, and its place in a burst.
    choice: int = 0
    place: int = 0
    #: What a trace has decided.
    replica: int | None = None
    duration: float | None = None

    @property
    def moment(self) -> float:
        return random.Random(self.draw).random()

    def preference(self, replicas: int) -> list[int]:
        """The order in which `random` tries the replicas."""
        order = random.Random(f"victim/{self.draw}").sample(range(replicas), replicas)
        return order[self.place :] + order[: self.place]


class Plan(Model):
    format: Format = FORMAT
    name: str
    description: str = ""
    seed: int
    time_scale: float
    folder: str
    profile: Profile
    #: The file that the profile was read from, if it was.
    profile_file: str = ""
    job: Job
    expect: Expect
    faults: list[AnyFault]
    occurrences: list[Occurrence]
    schedule: Schedule = Field(default_factory=Schedule)
    warnings: list[str]
    #: How each trace or failure rate became occurrences.
    notes: list[str] = Field(default_factory=list)
    #: The command that repeats the run.
    repeat: str = ""
    #: The trainer's git commit, and what the user calls this run. Neither decides anything.
    commit: str = ""
    label: str = ""
    plugins: Plugins = Field(default_factory=Plugins)
    #: Whether the job's `steps` or `duration` only stop a job that goes on, and it may end long before them.
    length_is_a_limit: bool = False
    #: Of a reference run.
    experiment: Experiment = Field(default_factory=Experiment)
    #: A stored plan has the references in place of these.
    _secrets: SecretsRead = PrivateAttr(default_factory=SecretsRead)

    def __init__(self, /, **given: Any) -> None:
        __tracebackhide__ = True
        # A stored plan describes its plug-ins' faults, and their files are not read.
        described = given.get("plugins")
        faults = Plugins(**described).faults if isinstance(described, dict) else []
        with KINDS.including({each.name: each.model() for each in faults}):
            super().__init__(**given)

    @property
    def services(self) -> tuple[str, ...]:
        return self.job.terms.services

    @property
    def components(self) -> list[Component]:
        return [*self.services, *range(self.job.replicas)]

    @property
    def min_replicas(self) -> int:
        return self.job.min_replicas or 1

    def expecting(self, budgets: dict[str, Any]) -> Plan:
        """The same plan, with those keys of `expect` replaced."""
        if not budgets:
            return self
        return self.model_copy(update={"expect": Expect(**self.expect.model_dump() | budgets)})

    @property
    def reads_variables(self) -> bool:
        """Whether the trainer may keep state that only a search of its variables finds."""
        workload = WORKLOADS.get(self.job.workload or "")
        return not (workload and workload.has_known_state)

    def fault_of(self, occurrence: int) -> Fault:
        """What an occurrence injects, with what its mix or its trace has decided filled in."""
        each = self.occurrences[occurrence]
        fault = self.faults[each.entry].choices[each.choice][0]
        decided: dict[str, Any] = {} if each.replica is None else {"target": f"replica:{each.replica}"}
        decided |= {} if each.duration is None else {"duration": each.duration}
        return fault.model_copy(update=decided) if decided else fault

    def kinds(self) -> Iterator[tuple[int, Fault]]:
        """Every fault that an entry could inject, with the entry's number."""
        return ((entry, fault) for entry, each in enumerate(self.faults) for fault, _ in each.choices)

    @property
    def loses_hosts(self) -> bool:
        return any(fault.kind == "host-loss" for _, fault in self.kinds())

    @property
    def needs_file_operations(self) -> bool:
        return any(fault.needs_file_operations for _, fault in self.kinds())

    def name_of(self, component: Component) -> str:
        """Such as "replica 2", "node 0" or "the lighthouse"."""
        if is_service(component):
            return words.component(component)
        terms = self.job.terms
        return terms.sole_replica if self.job.replicas == 1 else f"{terms.replica} {component}"

    @property
    def command_folder(self) -> str:
        """Where the user's commands run on the hosts."""
        return getattr(self.profile.backend_config, "workdir", None) or self.folder

    @property
    def runs_commands(self) -> bool:
        """Whether a fault runs a command of the user's on the hosts."""
        return any(fault.kind == "command" for _, fault in self.kinds())

    @property
    def hosts_per_replica(self) -> int:
        return getattr(self.profile.backend_config, "nodes_per_replica", 1)

    @property
    def gpus_per_host(self) -> int:
        if self.profile.device == "cpu":
            return 0
        return self.profile.backend_config.gpus_per_host or max(1, self.most_ranks // self.hosts_per_replica)

    @property
    def most_ranks(self) -> int:
        """That a replica has at any start, as far as the plan says."""
        return max([self.job.ranks_per_replica or 1, *self.job.ranks])

    @property
    def disturbs_the_job(self) -> bool:
        return bool(self.faults) or self.job.restart_when_finished

    @property
    def variables(self) -> dict[str, str]:
        """What the user has set for the job, in the profile and in the scenario."""
        passed = {
            name: os.environ[name]
            for name in getattr(self.profile.backend_config, "pass_env", ())
            if name in os.environ
        }
        return passed | self.profile.backend_config.env | self.job.env

    @property
    def workload_settings(self) -> dict[str, Any]:
        """What a built-in workload is started with."""
        return {
            **self.job.options,
            **self.job.model_dump(include={"replicas", "min_replicas", "sync", "sync_every"}),
            **self.job.timeouts.model_dump(include={"collective", "quorum"}),
            "seed": self.seed,
            "device": self.profile.device,
        }

    def timeout(self, name: str) -> float:
        return float(getattr(self.job.timeouts, name))


def make_plan(
    scenario: Scenario,
    profile: Profile | None = None,
    *,
    seed: int | None = None,
    time_scale: float = 1.0,
    repeat: str = "",
) -> Plan:
    profile = profile or Profile()
    profile_file = str(profile._file or "")
    if not (math.isfinite(time_scale) and time_scale > 0):
        raise BadInput(f"must be a number above 0, not {time_scale}", "time scale")
    seed = scenario.seed if seed is None else Scenario(seed=seed).seed
    try:
        if not scenario.folder.is_dir() and scenario.job.folder:
            raise BadInput(f"there is no folder {scenario.folder}", "job.folder")
        scenario, folder = fitted(scenario, profile)
        scenario, profile = _fitted_to_the_stack(scenario, profile)
        entries = list(_entries(scenario, profile, seed, time_scale))
        job = _resolve_job(scenario, profile, time_scale, entries)
        expect = scenario.expect.over(profile.expect)
        checks = declared(scenario.plugin_files).checks
        expect.refuse_unknown_checks(checks)
        validation.refuse_mismatches(job, scenario.faults, expect, scenario.schedule.max_down)
        occurrences = _occurrences(entries, job)
        # Its defaults are in `job` and `expect` by now, and the other backends' tables play no part.
        profile = Profile(**profile.model_dump(exclude={"job", "expect", *set(BACKENDS) - {profile.backend}}))
        profile = _with_the_network(job, profile)
        scenario, profile, secrets = _with_secrets(scenario.model_copy(update={"job": job}), profile)
    except BadInput as error:
        raise (error.inside(scenario.source) if scenario.source else error) from None
    first_due = {occurrence.entry: occurrence.at for occurrence in reversed(occurrences)}
    outages = sorted((each.duration, each.entry) for each in occurrences if each.duration is not None)
    longest_outage = {entry: duration for duration, entry in outages}
    own_kinds = {
        fault.kind: PluginFault.of(fault)
        for entry in scenario.faults
        for fault, _ in entry.choices
        if fault.plugin
    }
    plan = Plan(
        name=scenario.name,
        description=scenario.description,
        seed=seed,
        time_scale=time_scale,
        folder=str(folder),
        profile=profile,
        profile_file=profile_file,
        job=scenario.job,
        expect=expect,
        faults=scenario.faults,
        occurrences=occurrences,
        warnings=list(validation.warnings(job, scenario.faults, expect, first_due, longest_outage)),
        schedule=scenario.schedule,
        notes=[f"faults[{index}]: {entry.note}" for index, entry in enumerate(entries) if entry.note],
        repeat=repeat,
        plugins=Plugins(
            checks=[PluginCheck(name=each.name, file=each.file) for each in checks.values()],
            faults=list(own_kinds.values()),
        ),
    )
    plan._secrets = secrets
    return plan


def _with_the_network(job: Job, profile: Profile) -> Profile:
    """A local host that has namespaces reaches nothing but the run's other hosts."""
    if not job.uses_network:
        return profile
    if profile.backend == "docker" and profile.docker.internal:
        raise Unsupported("is true, and the profile has docker.internal = true", "job.uses_network")
    if profile.backend != "local":
        return profile
    if profile.local.namespaces == "on":
        raise Unsupported('is true, and the profile has local.namespaces = "on"', "job.uses_network")
    return profile.model_copy(update={"local": profile.local.model_copy(update={"namespaces": "off"})})


def _with_secrets(scenario: Scenario, profile: Profile) -> tuple[Scenario, Profile, SecretsRead]:
    """With each `{secret:NAME}` filled in."""
    given, place = scenario.given(), profile.given()
    own = {key: given[key] for key in ("job", "faults")}
    secrets = SecretsRead.for_tables(own, place)
    if not secrets.values:
        return scenario, profile, secrets
    return Scenario(**given | secrets.filled(own)), Profile(**secrets.filled(place)), secrets


def _fitted_to_the_stack(scenario: Scenario, profile: Profile) -> tuple[Scenario, Profile]:
    """With the keys that the job's stack implies. Raises `BadInput` for those that it refuses."""
    own, defaults = scenario.job.given(), profile.job.given()
    job = Job(**{key: defaults[key] for key in ("stack", "nodes") if key in defaults} | own)
    command = job.command or (profile.job.command if job.workload is None else None)
    if problems := list(job.terms.wrong_keys(job.given() | {"command": command})):
        raise BadInput(problems=[(f"job.{key}", text) for key, text in problems])
    scenario = scenario.model_copy(update={"job": Job(**{**own, **job.terms.implied_keys(own, defaults)})})
    if job.terms.hosts_per_replica and hasattr(profile.backend_config, "nodes_per_replica"):
        config = profile.backend_config.model_copy(update={"nodes_per_replica": job.terms.hosts_per_replica})
        profile = profile.model_copy(update={profile.backend: config})
    return scenario, profile


def _entries(scenario: Scenario, profile: Profile, seed: int, time_scale: float) -> Iterator[Entry]:
    replicas = (scenario.job if "replicas" in scenario.job.model_fields_set else profile.job).replicas
    for index, fault in enumerate(scenario.faults):
        entry = Entry(fault, f"{seed}/{index}", time_scale, replicas, scenario.schedule.max_down)
        try:
            entry.prepare(scenario.folder)
        except BadInput as error:
            raise error.inside(f"faults[{index}].trace") from None
        yield entry


def _resolve_job(scenario: Scenario, profile: Profile, time_scale: float, entries: list[Entry]) -> Job:
    own, defaults = scenario.job, profile.job.given()
    spans = [entry.outages[: entry.fault.count][-1].start for entry in entries if entry.outages]
    if spans and own.steps is None and own.duration is None:
        # The job lasts until a second after the last fault of its traces.
        own = Job(**{**own.given(), "duration": min(max(spans) + time_scale, LONGEST)})
    for key in _overridden(own, profile.job):
        defaults.pop(key, None)
    try:
        job = Job(**merged(defaults, own.given()))
        filled: dict[str, Any] = {"min_replicas": job.min_replicas or job.replicas // 2 + 1}
        if job.is_launcher:
            # Its lighthouse has its own.
            filled["min_replicas"] = job.min_replicas or 1
        if job.restart_policy.restarts_whole_job:
            filled["min_replicas"] = job.replicas
        if job.duration is not None:
            filled["duration"] = job.duration / time_scale
        if job.command is None:
            filled |= _workload_defaults(job, scenario)
            if filled["options"].get("process_group") == "nccl" and profile.device == "cpu":
                raise BadInput('needs a GPU; use "gloo", or a profile with a device', "options.process_group")
        job = Job(**{**job.given(), **filled})
        timeouts = resolve_timeouts(job)
        monarch = job.monarch.given() | {"patience": monarch_patience(job, timeouts)}
        return Job(**{**job.given(), "timeouts": timeouts, "monarch": monarch})
    except BadInput as error:
        raise BadInput(problems=[(f"job.{key}", text) for key, text in error.problems]) from None


def _overridden(own: Job, defaults: Job) -> Iterator[str]:
    """The profile's keys that make no sense beside what the scenario chose."""
    if own.command is not None:
        yield from ("workload", "sync", "sync_every", "options", "ranks_per_replica")
    elif own.workload is not None:
        yield "command"
        if defaults.command is not None:
            yield from ("sync", "ranks_per_replica", "folder", *["orchestrator"] * defaults.is_launcher)
        if own.workload != (defaults.workload or DEFAULT_WORKLOAD):
            yield "options"
    if own.steps is not None or own.duration is not None:
        yield from ("steps", "duration")
    if "replicas" in own.model_fields_set:
        yield "min_replicas"


def _workload_defaults(job: Job, scenario: Scenario) -> dict[str, Any]:
    sync = job.sync or "ddp"
    filled: dict[str, Any] = {
        "workload": job.workload or DEFAULT_WORKLOAD,
        "ranks_per_replica": job.ranks_per_replica or workload_named(job.workload or DEFAULT_WORKLOAD).ranks,
        "sync": sync,
        "sync_every": 1 if sync == "ddp" else job.sync_every or 20,
    }
    if job.steps is None and job.duration is None:
        if any(fault.at_step is None for fault in scenario.faults):
            raise BadInput('is missing; timed faults need it, as in duration = "30m"', "duration")
        filled["steps"] = max([DEFAULT_STEPS, *(fault.at_step or 0 for fault in scenario.faults)])
    workload = workload_named(filled["workload"])
    filled["options"] = workload.resolve_options(job.model_copy(update=filled), scenario.folder)
    return filled


def _occurrences(entries: list[Entry], job: Job) -> list[Occurrence]:
    horizon = job.duration or job.timeouts.run
    assert horizon is not None
    due: list[dict[str, Any]] = []
    for index, entry in enumerate(entries):
        room = MAX_OCCURRENCES - len(due)
        due += [{"entry": index, **each} for each in itertools.islice(entry.occurrences(horizon), room + 1)]
        if len(due) > MAX_OCCURRENCES:
            raise BadInput(
                f"takes the plan past its limit of {MAX_OCCURRENCES:,} faults in {words.seconds(horizon)};"
                " space them out, give a count or shorten job.duration",
                f"faults[{index}]",
            )
    due.sort(
        key=lambda each: (each["at"] is not None, each["at"] or entries[each["entry"]].fault.at_step or 0)
    )
    return [Occurrence(**each) for each in due]
