"""Users' own checks, faults and metrics."""

import os
import shutil
import sys
from typing import Literal

import pytest
import tomlkit

import trainquake
from histories import Model
from support import JOBS, TIMEOUTS, cli
from trainquake import BadInput, Command, Expect, Job, Scenario, load_scenario
from trainquake.host.plugins import registry
from trainquake.runs.plugin_checks import run_plugin_checks
from trainquake.runs.rerun import plan_to_repeat
from trainquake.scenario.faults.declared import model_of
from trainquake.scenario.plan import make_plan
from trainquake.scenario.plugins import PluginCheck

PLUGIN = JOBS / "plugin.py"


def with_plugin(quake, *faults, plugin=PLUGIN, **job):
    return quake(*faults, plugins=[plugin], options={"metrics": True}, min_replicas=2, **job)


def on_replica_1(kind, **keys):
    return {"kind": kind, "target": "replica:1", "at_step": 4, "phase": "before-quorum", **keys}


@pytest.mark.slow
def test_a_plugin_runs_shows_in_every_report_and_is_not_executed_by_opening_its_run(quake, tmp_path):
    mark, note, plugin = tmp_path / "imported", tmp_path / "note", tmp_path / "my plug-in.py"
    plugin.write_text(PLUGIN.read_text() + f"\nPath({str(mark)!r}).touch()\n")
    faults = [
        on_replica_1("pause", duration="200ms", note=note),
        on_replica_1("scale-weights", unused="1m", when="after-recovery"),
        on_replica_1("abort", when="after-recovery"),
    ]
    run = with_plugin(quake, *faults, plugin=plugin)
    run.assert_passed()
    run.assert_check("weights-stay-small")
    assert [fault.proof for fault in run.faults] == [
        "stopped 1 <processes> of replica 1",
        "4 tensors of 1 optimizer scaled after 60.0 s",
        "rank 0 calls _exit",
    ]
    assert note.read_text() == "undone" and run.faults[2].recovery.restart

    # A metric belongs to its step, whether it is recorded before the update or after it.
    steps = run.history.steps
    assert [step.number for step in steps] == list(range(1, len(steps) + 1)) and len(steps) >= 12
    assert all(step.metrics["done"] == step.number for step in steps)
    assert all(
        rank.metrics["doing"] == step.number for step in steps for rank in step.ranks if not rank.healed
    )
    assert run.metrics["done"].least == 1
    for name in ("report.html", "junit.xml", "summary.md"):
        text = (run.folder / name).read_text()
        assert "weights-stay-small" in text and "norm" in text and "<processes>" not in text
    assert "metric norm" in (run.folder / "trace.json").read_text()
    assert [fault.kind for fault in plan_to_repeat(run.folder, None).faults] == [
        "pause",
        "scale-weights",
        "abort",
    ]

    mark.unlink()
    twin = shutil.copytree(run.folder, tmp_path / "twin")
    for command in (["report", twin], ["compare", run.folder, twin, "--out", tmp_path / "trend"]):
        assert (done := cli(*command)).returncode == 0, done.stderr
    assert "weights-stay-small" in cli("check", twin).stdout and not mark.exists()

    (twin / "plugin-checks.json").unlink()
    assert trainquake.open_run(twin).checks["weights-stay-small"].verdict == "inconclusive"
    plugin.write_text(PLUGIN.read_text().replace("< 100", "< 0"))
    trainquake.open_run(twin, plugins=[plugin]).assert_fails("weights-stay-small")
    plugin.write_text(PLUGIN.read_text().replace("weights-stay-small", "renamed"))
    again = plan_to_repeat(run.folder, None).plugins.checks
    assert run_plugin_checks(run.timeline, again).checks["weights-stay-small"].verdict == "inconclusive"
    assert "weights-stay-small" not in [each.name for each in make_plan(Scenario()).plugins.checks]


def test_a_fault_inside_a_rank_is_caught_by_the_plugins_check(quake):
    run = with_plugin(quake, on_replica_1("scale-weights", factor=1000))
    run.assert_fails("weights-stay-small", match=r"the norm is \d+ on replica 1")


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ({"kind": "pause", "mistake": "crash"}, r"its code crashed: KeyError: 'oops' (plugin.py:"),
        ({"kind": "pause", "mistake": "no-proof"}, "it gave no proof; yield"),
        ({"kind": "pause", "mistake": "undo"}, "pause may not have been undone"),
        ({"kind": "scale-weights", "factor": 0}, "its code crashed: AssertionError"),
    ],
)
def test_a_fault_that_goes_wrong_is_inconclusive_and_hurts_nobody(quake, tmp_path, fault, said):
    keys = {"note": tmp_path / "note", "duration": "100ms"} if fault["kind"] == "pause" else {}
    run = with_plugin(quake, on_replica_1(**fault, **keys))
    assert run.verdict == "inconclusive" and said in run.summary
    assert not run.crashes and run.steps >= 12


@pytest.mark.parametrize(("note", "verdict"), [("note", "pass"), ("no/such/folder", "inconclusive")])
def test_a_fault_inside_a_rank_is_undone_when_the_run_ends(quake, tmp_path, note, verdict):
    run = with_plugin(quake, on_replica_1("note-in-rank", note=tmp_path / note, duration="forever"))
    assert run.verdict == verdict and (tmp_path / note).exists() == (verdict == "pass")


@pytest.mark.slow
def test_a_job_that_ends_by_itself_keeps_its_last_metric_and_undoes_its_fault(tmp_path):
    job = Job(command=[sys.executable, JOBS / "trainer.py", "--steps=6", "--metrics=1"], replicas=1)
    fault = {"kind": "note-in-rank", "at_step": 2, "note": tmp_path / "note", "duration": "forever"}
    scenario = Scenario(plugins=[PLUGIN], job=job, faults=[fault], expect=Expect(skip=["loss-parity"]))
    run = trainquake.run(scenario, out=tmp_path / "run")
    assert (run.metrics["final"].last, run.metrics["final"].not_finite_at) == (None, 6)
    assert (tmp_path / "note").exists()


def test_a_file_that_hosts_cannot_import_is_named(quake, tmp_path):
    (tmp_path / "beside_it.py").write_text("")
    (plugin := tmp_path / "mine.py").write_text(PLUGIN.read_text() + "\nimport beside_it\n")
    run = with_plugin(quake, on_replica_1("pause", note="x"), plugin=plugin)
    assert run.verdict == "inconclusive"
    assert "mine.py cannot be imported there: ModuleNotFoundError" in run.summary


def test_a_command_is_run_and_undone_even_if_it_outlasts_the_job(quake, tmp_path):
    def say(word):
        return ["sh", "-c", f'echo {word} $TRAINQUAKE_REPLICA "$0" | tee -a said', "$(x) y"]

    kill = ["sh", "-c", "sleep 0.2; kill -9 $TRAINQUAKE_PIDS", "--hf-token", "hush-hush-hush"]
    run = quake(
        Command(target="replica:0", at_step=2, run=say("on"), undo=say("off"), duration="100ms"),
        Command(target="replica:1", at_step=2, when="after-recovery", run=kill),
        Command(
            target="replica:2",
            at_step=2,
            when="after-recovery",
            run=say("on"),
            undo=say("off"),
            duration="forever",
        ),
        folder=tmp_path,
        min_replicas=2,
        expect={"max_stall": "2s"},
    )
    run.assert_passed()
    assert (tmp_path / "said").read_text().splitlines() == [
        f"{word} {n} $(x) y" for n in "02" for word in ("on", "off")
    ]
    assert run.faults[0].proof.startswith("sh exited with status 0: on 0") and run.faults[1].recovery.restart
    assert "hush-hush" not in (run.folder / "plan.json").read_text()


@pytest.mark.parametrize(
    ("run", "undo", "said"),
    [
        ("false", "touch undone", "false exited with status 1"),
        ("touch undone", "./absent", "may not have been undone"),
    ],
)
def test_a_command_that_fails_is_inconclusive(quake, tmp_path, run, undo, said):
    found = quake(Command(at_step=2, run=run, undo=undo, duration="50ms"), folder=tmp_path)
    assert found.verdict == "inconclusive" and said in found.summary
    assert (tmp_path / "undone").exists()


def test_a_command_lasts_only_if_it_has_an_undo():
    assert [Command(at=1, run="a", **keys).lasts for keys in ({}, {"undo": "b"}, {"duration": 2})] == [
        0,
        5,
        2,
    ]
    with pytest.raises(BadInput, match="run: is empty"):
        Command(at=1, run=[])


@pytest.mark.parametrize(
    ("body", "verdict", "said"),
    [
        ("assert len(history.steps) == 10; return 'ten'", "pass", "ten"),
        ("import pytest; pytest.fail('bad')", "fail", "bad"),
        ("assert history.faults", "fail", "assert history.faults"),
        ("raise trainquake.NotApplicable('no EMA')", "skipped", "no EMA"),
        ("raise trainquake.Inconclusive('too short')", "inconclusive", "too short"),
        ("history.steps[0].metrics['ema']", "inconclusive", "were recorded are: none"),
        ("history.steps[0].loss = 0", "inconclusive", "FrozenInstanceError"),
        ("raise SystemExit(0)", "inconclusive", "crashed"),
        ("return False", "inconclusive", "returned bool"),
        ("yield; assert False", "inconclusive", "returned generator"),
    ],
)
def test_what_a_check_does_gives_its_verdict(tmp_path, body, verdict, said):
    (path := tmp_path / "mine.py").write_text(
        f"import trainquake\n@trainquake.check('c')\ndef c(history):\n {body}\n"
    )
    found = run_plugin_checks(Model().train(10).end().timeline(), [PluginCheck(name="c", file=str(path))])
    assert found.checks["c"].verdict == verdict and said in found.checks["c"].summary


@pytest.mark.parametrize(
    ("source", "keys", "said"),
    [
        (None, {}, "there is no file"),
        ("@trainquake.check('c')\ndef c(): pass", {}, r"one argument, the history.*mine.py:2"),
        ("@trainquake.fault('f')\nasync def f(injection): pass", {}, "cannot be async"),
        (
            "import contextlib\n@trainquake.fault('f')\n@contextlib.contextmanager\ndef f(i): yield",
            {},
            "remove @contextm",
        ),
        (
            "@trainquake.fault('f')\ndef f(i): pass",
            {"faults": [{"kind": "f", "at": 1, "duration": 1}]},
            "only if its function yields",
        ),
        ("1 +", {}, "cannot be imported: SyntaxError"),
        ("def forgot(history): pass", {}, "declares no check and no fault"),
        ("@trainquake.check\ndef c(history): pass", {}, "needs a name in lower case"),
        (
            "@trainquake.check('peer-heal')\ndef c(history): pass",
            {},
            "trainquake has a check named peer-heal",
        ),
        (
            "@trainquake.fault('host-loss')\ndef f(injection): pass",
            {},
            "trainquake has a fault named host-loss",
        ),
        (
            "@trainquake.check('c')\ndef c(h): pass\n@trainquake.check('c')\ndef d(h): pass",
            {},
            "named c already",
        ),
        (
            "@trainquake.fault('f')\ndef f(injection, target=1): pass",
            {},
            "name of a key that trainquake uses",
        ),
        ("@trainquake.fault('f')\ndef f(injection, x: bytes): pass", {}, "cannot be sent to a host"),
        (
            "@trainquake.fault('f')\ndef f(injection, x: int): pass",
            {"faults": [{"kind": "f", "at": 1}]},
            "x: is missing",
        ),
        (
            "@trainquake.check('mine')\ndef c(history): pass",
            {"expect": {"skip": ["mien"]}},
            "did you mean 'mine'",
        ),
    ],
)
def test_a_mistake_in_a_plugin_is_refused_with_its_cause(tmp_path, source, keys, said):
    if source is not None:
        (tmp_path / "mine.py").write_text(f"import trainquake\n{source}\n")
    (tmp_path / "scenario.toml").write_text(tomlkit.dumps({"plugins": ["mine.py"], **keys}))
    with pytest.raises(BadInput, match=said):
        load_scenario(tmp_path / "scenario.toml")


def test_keys_are_parsed_by_their_annotations():
    def function(injection, a: Literal["x-y"], b: "list[trainquake.Seconds] | None" = None, c=0.5, d=None):
        pass

    traits = {"where": "host", "fatal": False, "blocks": True, "duration": None}
    model = model_of(registry.FaultKind(name="f", function=function, file="mine.py", **traits))
    assert model(at=1, a="X_Y", b=["1m"], c=2).settings() == {"a": "x-y", "b": [60.0], "c": 2.0, "d": None}


@pytest.mark.slow
def test_a_conftest_and_an_entry_point_declare_plugins_too(pytester, monkeypatch):
    check = "import trainquake\n@trainquake.check('{}')\ndef check(history):\n    assert history.steps\n"
    (info := pytester.mkdir("site") / "ours-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: ours\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[trainquake.plugins]\nours = ours\n")
    (info.parent / "ours.py").write_text(check.format("installed"))
    monkeypatch.setenv("PYTHONPATH", str(info.parent), prepend=os.pathsep)
    test = f"""
from conftest import touch
from trainquake import Expect, Job
def test_it(chaos):
    job = Job(replicas=1, steps=4, timeouts={TIMEOUTS})
    run = chaos.run(job, touch(at_step=2), expect=Expect(skip=["loss-parity"]))
    assert {{name for name, found in run.checks.items() if found.plugin}} == {{"installed", "here"}}
"""
    fault = "from trainquake import Job\n@trainquake.fault('touch')\ndef touch(it):\n    return 'yes'\n"
    pytester.makepyfile(
        conftest=check.format("here") + fault, test_one=test, test_other=check.format("other")
    )
    pytester.runpytest_subprocess("--chaos-verbose").assert_outcomes(passed=1)
    assert "installed" in (pytester.path / "reports/latest/report.html").read_text()
    (logs,) = pytester.path.glob("reports/latest/*/logs")
    assert "FaultLanded" in (logs / "controller.log").read_text()
    assert "received Inject" in (logs / "agent.host-0.log").read_text()
    (info.parent / "ours.py").write_text("")
    assert "(ours) declares no check" in cli("plan", "kill-one-replica").stderr


def test_a_metric_that_is_no_number_is_named(quake):
    run = quake(options={"metrics": "high"}, steps=3, replicas=1)
    assert run.verdict == "inconclusive" and "record(more=...) takes a number" in run.summary
    assert not list(run.folder.glob("logs/controller*"))
