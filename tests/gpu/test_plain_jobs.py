"""A job with no torchft, and with the habits of GPU jobs. On the CPU it runs on `jobs/stand_in_gpu.py`."""

import contextlib
import sys

import pytest

import trainquake
from support import JOBS, events
from trainquake import Job, Kill, Scenario
from trainquake.history import events as ev
from warm_jobs import warm_job

pytestmark = pytest.mark.gpu

COMMAND = [sys.executable, str(JOBS / "gpu_trainer.py"), "{run_dir}/ck"]
KILL = Kill(target="all", at_step=11, phase="before-forward")


@pytest.fixture(scope="module")
def warm_on_the_cpu(tmp_path_factory):
    """Gives the job, which is started when it is first asked for."""
    started = []

    def job():
        if not started:
            started.append(stack.enter_context(warm_job(COMMAND, tmp_path_factory.mktemp("plain"))))
        return started[0]

    with contextlib.ExitStack() as stack:
        yield job


@pytest.fixture
def resumed(device, one_gpu, warm_on_the_cpu, tmp_path_factory):
    def run(**variables):
        if device == "cpu":
            return warm_on_the_cpu()(KILL, **variables)
        env = {name.upper(): value for name, value in variables.items()} | {"DEVICE": device}
        job = Job(stack="pytorch", command=COMMAND, replicas=1, env=env, timeouts={"start": "3m"})
        scenario = Scenario(job=job, faults=[KILL], expect={"max_stall": "1m", "max_recovery": "3m"})
        return trainquake.run(scenario, out=tmp_path_factory.mktemp("plain") / "run", profile=one_gpu)

    return run


def assert_exact(run, digests=14):
    run.assert_passed()
    assert run.steps == 22
    assert [event.step for event in events(run, ev.Resumed)] == [8]
    assert f"{digests} later steps gave the fault-free run's bits" in run.checks["resume-parity"].summary


def test_state_that_a_load_has_moved_to_the_gpu_is_still_the_same_state(resumed):
    assert_exact(resumed())
    resumed(bug="optimizer").assert_fails("resume-parity", match="`optimizer.*saved, and not loaded")


@pytest.mark.parametrize("graph", ["passes", "step", "two-steps"])
def test_steps_that_are_replayed_from_a_graph_are_followed(resumed, graph):
    run = resumed(graph=graph)
    assert_exact(run, digests=7 if graph == "two-steps" else 14)
    # After the resume, steps 9 and 10 are made without the graph. The first time, they were replayed.
    first, second = (
        {
            event.step: (event.loss, event.batches)
            for event in events(run, ev.StepEnded)
            if event.attempt == attempt
        }
        for attempt in (0, 1)
    )
    assert (first[9], first[10]) == (second[9], second[10])
    assert len({batches for _, batches in (first | second).values()}) == 22
    assert [event.values["doubled"] for event in events(run, ev.Metrics)] == pytest.approx(
        [2 * event.loss for event in events(run, ev.StepEnded)]
    )


def test_a_mistake_is_found_in_a_job_that_uses_a_graph(resumed):
    resumed(graph="step", bug="data").assert_fails("resume-parity", match="with `position` restored")


def test_copies_that_are_saved_too_early_are_not_made_right_by_the_probe(resumed, device):
    assert_exact(resumed(copies="awaited"))
    # A GPU's unfilled copy may hold the last save's weights, which reads as a resume from that step.
    said = "what was saved is not what the job held" if device == "cpu" else "resume"
    resumed(copies="too-early").assert_fails("resume-parity", match=said)
