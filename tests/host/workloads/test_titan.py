"""Real TorchTitan."""

import json
import re
import subprocess
import sys
from collections import defaultdict

import pytest

import trainquake
from support import JOBS, ROOT, events, verdicts
from trainquake import BadInput, Expect, HostLoss, Job, Kill, Profile, Scenario, load_profile
from trainquake.history import events as ev
from trainquake.history.timeline import Timeline
from trainquake.runs.titan_log import baseline_from
from trainquake.scenario.plan import make_plan

STACK = load_profile(ROOT / "containers/profiles/cpu-stack.toml")
KILL = Kill(target="replica:1", at_step=4, phase="before-allreduce")
NO_BASELINE = Expect(skip=["loss-parity"])


def on_the_stack(folder, *faults, expect=None, **job):
    scenario = Scenario(
        job=Job(**{"replicas": 2, "min_replicas": 2, **job}), faults=faults, expect=expect or Expect()
    )
    return trainquake.run(scenario, out=folder / "run", profile=STACK)


@pytest.mark.slow
def test_monarch_torchft_and_titan_survive_a_kill(tmp_path):
    run = trainquake.run("whole-stack", out=tmp_path / "run", profile=STACK)
    run.assert_passed()
    for check in ("recovery-time", "loss-parity", "replica-agreement", "peer-heal"):
        assert verdicts(run)[check] == "pass"
    # Each rank holds a shard of its own.
    digests = {each.rank: each.state.parameters for each in events(run, ev.Digest)[::-1]}
    assert digests[0] != digests[1]

    # TorchTitan's own log of the baseline tells the same story as the probe.
    (log,) = run.folder.glob("baselines/*/logs/replica-0.0.rank-0.log")
    assert "\x1b[" in log.read_text()
    (imported,) = baseline_from(log, run.timeline.plan).curves
    probed = Timeline.read(log.parents[1]).curve().loss
    assert len(shared := imported.loss.keys() & probed.keys()) > 15
    assert [imported.loss[step] for step in shared] == pytest.approx(
        [probed[step] for step in shared], rel=1e-3
    )


@pytest.mark.slow
def test_without_its_workaround_a_heal_during_warm_up_uses_a_stale_rate(tmp_path):
    options = {"without": ["titan-stale-lr"], "layers": 1, "warmup": 2000}
    run = on_the_stack(
        tmp_path,
        KILL,
        orchestrator="restart",
        min_replicas=1,
        ranks_per_replica=1,
        steps=6,
        options=options,
        expect=NO_BASELINE,
    )
    run.assert_fails("replica-agreement", match="learning rate")
    assert [each.name for each in run.known_defects] == ["titan-stale-lr"]


@pytest.mark.soak
@pytest.mark.parametrize("without", [[], ["titan-scheduler-drift"]])
def test_a_replica_that_misses_an_aborted_step_keeps_its_place_in_the_schedule(tmp_path, without):
    scenario = trainquake.load_scenario("defect-titan-scheduler-drift")
    scenario.job.options["without"] = without
    run = trainquake.run(scenario, out=tmp_path / "run")
    assert {each.replica for each in events(run, ev.StepEnded) if not each.committed} == {0, 1}
    assert not events(run, ev.Healed)
    if without:
        run.assert_fails("replica-agreement", match="learning rate|scheduler")
        assert [each.name for each in run.known_defects] == without
    else:
        run.assert_passed()


@pytest.mark.soak
@pytest.mark.parametrize("without", [[], ["titan-data-position"]])
def test_a_replica_keeps_its_place_in_the_data_when_its_host_is_lost(tmp_path, without):
    job = {"orchestrator": "restart", "ranks_per_replica": 1, "steps": 14, "options": {"without": without}}
    run = on_the_stack(tmp_path, HostLoss(target="replica:1", at_step=10), expect=NO_BASELINE, **job)
    if without:
        run.assert_fails("data-accounting", match="batches were repeats, from step .* on replica 1")
    else:
        run.assert_passed()
        run.assert_data_accounting()


@pytest.mark.soak
@pytest.mark.parametrize("sync", ["diloco", "local-sgd"])
def test_the_other_sync_modes(tmp_path, sync):
    on_the_stack(tmp_path, KILL, sync=sync).assert_peer_heal()


@pytest.mark.soak
def test_checkpoint_restart_resumes_from_titan_s_own_checkpoint(tmp_path):
    run = on_the_stack(
        tmp_path, KILL, orchestrator="checkpoint-restart", checkpoint_every=2, steps=8, expect=NO_BASELINE
    )
    run.assert_passed()
    assert [each.step for each in events(run, ev.Ready) if each.attempt] == [2] * 4
    assert any("layers" in read.parts for read in run.disk_reads)
    run.assert_resume_parity()
    assert "gave the fault-free run's bits" in run.checks["resume-parity"].summary


@pytest.mark.slow
def test_data_is_streamed_on_a_host_that_has_no_home_to_write_in(tmp_path):
    """No step gets as far as the last file, which a conversion would stumble on."""
    (data := tmp_path / "data").mkdir()
    for shard in range(3):
        lines = (json.dumps({"text": f"{row * 7919 + shard} is line {row} of {shard}"}) for row in range(900))
        (data / f"part-{shard}.jsonl").write_text("\n".join(lines))
    (data / "part-3.jsonl").write_text("{ not JSON")
    options = {"layers": 1, "data": str(data)}
    env = {"HOME": "/proc/no-home", "HF_HUB_OFFLINE": "1"}
    job = Job(workload="titan", replicas=1, ranks_per_replica=1, steps=6, options=options, env=env)
    run = trainquake.run(Scenario(job=job, expect=NO_BASELINE), out=tmp_path / "run")
    run.assert_passed()
    assert len({event.batches for event in events(run, ev.StepEnded)}) >= 6


@pytest.mark.soak
def test_a_config_and_flags_of_one_s_own(tmp_path):
    options = {"module": "titan_config", "config": "tiny", "flags": ["--lr_scheduler.warmup_steps=4"]}
    env = {"PYTHONPATH": str(JOBS), "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    job = Job(workload="titan", replicas=2, ranks_per_replica=1, steps=4, options=options, env=env)
    run = trainquake.run(Scenario(job=job, expect=NO_BASELINE), out=tmp_path / "run")
    run.assert_passed()
    assert events(run, ev.StepEnded)[0].learning_rates == pytest.approx((1e-3 / 4,))


@pytest.mark.soak
def test_llama_3_8b_builds_and_the_probe_stays_small_beside_it(tmp_path):
    """It has never trained. Here one rank holds all of it."""
    night = load_profile(ROOT / "containers/profiles/mi300-docker.toml")
    settings = make_plan(trainquake.load_scenario("llama3-8b-every-180s"), night).workload_settings
    command = [sys.executable, str(JOBS / "hollow_8b.py"), json.dumps(settings), str(tmp_path)]
    timeouts = {"heartbeat": "30s", "collective": "5m", "join": "6m", "start": "10m"}
    job = Job(command=command, replicas=1, steps=3, timeouts=timeouts, env={"HF_HUB_OFFLINE": "1"})
    expect = Expect(skip=["loss-parity"], max_stall="10m")
    run = trainquake.run(Scenario(job=job, expect=expect), out=tmp_path / "run")
    log = "".join(path.read_text() for path in run.folder.glob("logs/replica-0*"))
    assert "weights: 8030261248" in log
    assert "fused: False" in log and events(run, ev.Digest)
    grown = max(map(int, re.findall(r"grown by MB: (\d+)", log)))
    sizes = defaultdict(int)
    for event in map(json.loads, (run.folder / "history.jsonl").read_text().splitlines()):
        # A command's variables are capped in number, and are read ever less often.
        sizes["variables"] = max(sizes["variables"], len(json.dumps(event.pop("variables", ""))))
        sizes[event["type"]] = max(sizes[event["type"]], len(json.dumps(event)))
    print(f"the probe took {grown} MB; the largest events, in bytes: {dict(sizes)}")
    assert grown < 300
    assert sizes.pop("variables") < 200_000 and sizes.pop("layout") < 50_000 and max(sizes.values()) < 10_000


@pytest.mark.slow
def test_a_gpu_s_config_differs_from_the_cpu_s_only_in_what_a_cpu_cannot_do(tmp_path):
    """So whatever else is in a GPU's config has run here."""
    settings = []
    for profile, scenario in (("mi300-docker", "whole-stack"), ("mi300-slurm", "campaign-slurm")):
        place = load_profile(ROOT / f"containers/profiles/{profile}.toml")
        on_gpu = make_plan(trainquake.load_scenario(scenario), place).workload_settings
        settings += [on_gpu, on_gpu | {"device": "cpu"}]
    command = [sys.executable, JOBS / "titan_config.py", json.dumps(settings), tmp_path]
    configs = [json.loads(text) for text in subprocess.check_output(command, text=True).splitlines()[-4:]]
    for gpu, cpu in (configs[:2], configs[2:]):
        assert len(gpu) > 200
        differing = {re.sub(r".*\.(inner_attention).*", r"\1", key) for key, _ in gpu.items() ^ cpu.items()}
        assert differing == {"inner_attention", "fault_tolerance.process_group"}
        assert gpu["fault_tolerance.process_group"] == "'nccl'"
        assert gpu["parallelism.spmd_backend"] == "'partial_dtensor'"


def with_a_slow_first_pass(tmp_path, *without):
    """As a GPU's is, while it compiles. It outlasts the collective's timeout."""
    options = {"module": "titan_config", "config": "slow_to_compile", "without": without}
    env = {"PYTHONPATH": str(JOBS), "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    env["TORCHFT_TIMEOUT_SEC"] = "300"
    timeouts = {"collective": "4s", "join": "6s"}
    job = {"orchestrator": "restart", "ranks_per_replica": 1, "min_replicas": 1, "steps": 6}
    kill = Kill(target="replica:1", at_step=4, phase="after-commit")
    scenario = Scenario(
        job=Job(**job, replicas=2, options=options, env=env, timeouts=timeouts),
        faults=[kill],
        expect=NO_BASELINE,
    )
    profile = Profile(job=Job(workload="titan"), expect=STACK.expect)
    run = trainquake.run(scenario, out=tmp_path / "run", profile=profile)
    back = next(each.t for each in events(run, ev.Ready) if each.attempt)
    return run, [vote for vote in events(run, ev.StepEnded) if vote.t > back and not vote.committed]


@pytest.mark.slow
def test_nobody_waits_for_a_restart_to_compile_or_for_one_donor_at_step_0(tmp_path):
    run, refused = with_a_slow_first_pass(tmp_path)
    run.assert_passed()
    assert not refused
    assert [(each.replica, each.attempt) for each in events(run, ev.Healed)] == [(1, 1)]
    assert "locks: 300.0 300.0" in (run.folder / "logs/replica-0.0.rank-0.log").read_text()


@pytest.mark.soak
def test_without_their_workarounds_they_do(tmp_path):
    run, refused = with_a_slow_first_pass(tmp_path, "titan-late-compile", "titan-init-sync")
    assert refused
    assert [each.replica for each in events(run, ev.Healed) if not each.attempt] == [1]


@pytest.mark.soak
def test_the_first_pass_leaves_no_trace(tmp_path):
    curves = []
    for name, without in (("with", []), ("without", ["titan-late-compile"])):
        options = {"layers": 1, "without": without}
        run = on_the_stack(tmp_path / name, steps=5, options=options, expect=NO_BASELINE)
        curves.append([(each.rank, each.state) for each in events(run, ev.Digest) if each.replica == 0])
    first, second = ([state for rank, state in curve if rank == 0][:5] for curve in curves)
    assert first == second and len(first) == 5


@pytest.mark.soak
def test_without_its_workaround_torchtitan_s_default_backend_does_not_start(tmp_path):
    run = on_the_stack(tmp_path, orchestrator="none", options={"layers": 1, "without": ["titan-spmd-types"]})
    assert run.verdict == "inconclusive" and "crashed at start-up" in run.summary


def line(step, loss, colour=False):
    red, green = ("\x1b[31m", "\x1b[32m") if colour else ("", "")
    return (
        f"[rank0]:[titan] 2026-12-25 04:08:32,953 - root - INFO - {red}step:"
        f" {step:2}  {green}loss: {loss:8.5f}  grad_norm:  2.4\n"
    )


def imported(tmp_path, text, **job):
    (tmp_path / "titan.log").write_text(text)
    return baseline_from(tmp_path / "titan.log", make_plan(Scenario(job=Job(**job)))).curves[0].loss


@pytest.mark.parametrize("colour", [False, True])
def test_a_log_is_a_baseline(tmp_path, colour):
    log = (
        "".join(line(step, 10 - step / 10, colour) for step in (1, 10, 20))
        + "validate step: 20  loss:  1.0  \n"
    )
    assert imported(tmp_path, log) == pytest.approx({step: 10 - step / 10 for step in range(1, 21)})
    assert imported(tmp_path, log, sync="diloco", sync_every=10) == pytest.approx({1: 9.45, 2: 8.45})


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "neither a run folder nor a log"),
        (line(1, 3) + line(2, float("nan")), "loss of nan at step 2"),
        (
            "Training starts at step 1\n" + line(1, 3) + "Training starts at step 9\n" + line(9, 2),
            "restarted",
        ),
        ("Staging torchft checkpoint\n" + line(1, 3) + line(2, 3), "lacks its first lines"),
    ],
)
def test_a_log_that_cannot_serve_is_refused(tmp_path, text, said):
    with pytest.raises(BadInput, match=said):
        imported(tmp_path, text)
