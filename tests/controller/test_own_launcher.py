"""A command that starts its own lighthouse and all replicas, and restarts them itself."""

import pytest

import trainquake
from support import JOBS, marked_processes
from trainquake import BadInput, Expect, Job, Kill, Partition, Profile, Scenario
from trainquake.errors import Unsupported
from trainquake.scenario.plan import make_plan

LAUNCH = [JOBS / "launch.sh", JOBS / "trainer.py"]


def launch(tmp_path, *faults, arguments=(), command=LAUNCH, skip=("loss-parity",), **job):
    job = {"replicas": 2, "orchestrator": "own", "env": {"MARK": str(tmp_path)}, **job}
    scenario = Scenario(
        job=Job(command=[*command, *arguments], **job),
        faults=faults,
        expect=Expect(skip=list(skip), max_recovery=120, max_stall=60),
        source=tmp_path / "scenario.toml",
    )
    run = trainquake.run(scenario, out=tmp_path / "out")
    assert not marked_processes(f"MARK={tmp_path}")
    return run


@pytest.mark.slow
def test_its_replicas_and_its_lighthouse_are_found_and_hit_and_it_restarts_them(tmp_path):
    faults = [
        Kill(target="replica:1", at_step=5, phase="before-allreduce"),
        Kill(target="lighthouse", at_step=6, when="after-recovery"),
    ]
    run = launch(tmp_path, *faults, steps=10, timeouts={"start": 200})
    run.assert_passed()
    assert [(each.victim, each.recovery.restart) for each in run.faults] == [
        ("replica:1", "cold"),
        ("lighthouse", "cold"),
    ]
    assert (run.heals[0].replica, run.heals[0].donor) == (1, 0)
    assert run.timeline.records.service_settings == {"min_replicas": 1, "join": 3, "heartbeat": 1.5}


@pytest.mark.soak
def test_a_planted_bug_fails_under_it(tmp_path):
    run = launch(
        tmp_path, Kill(target="replica:0", at_step=5), arguments=["--bug=unsaved-optimizer"], steps=10
    )
    run.assert_fails("peer-heal", match="replica 0 healed .* optimizer state")


@pytest.mark.soak
def test_a_job_that_ends_by_itself_gets_its_baseline_from_the_same_launcher(tmp_path):
    slow = {"kind": "slow", "target": "replica:0", "at_step": 5, "duration": 0.3}
    run = launch(tmp_path, slow, arguments=["--steps=100"], skip=())
    run.assert_passed()
    run.assert_loss_parity()
    assert run.steps == 100


@pytest.mark.soak
@pytest.mark.parametrize(
    ("job", "said"),
    [
        ({"orchestrator": "restart", "replicas": 1}, 'set job.orchestrator = "own"'),
        ({"replicas": 1}, "runs more replicas than job.replicas"),
    ],
)
def test_a_launcher_that_is_not_described_as_one_is_told_so(tmp_path, job, said):
    run = launch(tmp_path, steps=1000, **job)
    assert run.verdict == "inconclusive" and said in run.summary


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("sleep 99 &", "it has to wait for what it starts"),
        ("echo no GPU; exit 4", "exit status 4 .*: no GPU"),
    ],
)
def test_a_launcher_that_ends_too_soon(tmp_path, script, said):
    launch(tmp_path, command=["sh", "-c", script]).assert_inconclusive("faults-landed", match=said)


def test_what_cannot_run_under_it_is_refused_beforehand(tmp_path):
    own = Job(command=["sh"], orchestrator="own")
    with pytest.raises(Unsupported, match='partition cannot run under orchestrator = "own"'):
        make_plan(Scenario(job=own, faults=[Partition(at_step=1)]))
    with pytest.raises(Unsupported, match="not on docker"):
        trainquake.run(Scenario(job=own), out=tmp_path, profile=Profile(backend="docker"))
    with pytest.raises(BadInput, match=r'submits a whole job.*orchestrator = "own"'):
        make_plan(Scenario(job=Job(command=["sbatch", "job.sh"])))
    with pytest.raises(BadInput, match="needs a command"):
        make_plan(Scenario(job=Job(orchestrator="own")))
