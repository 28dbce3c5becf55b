"""Files as people save them, and the messages for those that cannot be used."""

import sys

import pytest

from trainquake import BadInput, CollectiveAbort, Job, Kill, cli, load_scenario
from trainquake.scenario.loading import ready_scenarios, with_settings
from trainquake.scenario.plan import make_plan

GOOD = """[job]
replicas = 4
duration = "30m"

[[faults]]
kind = "collective-abort"
target = "replica:2"
every = "180s"
"""


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs the command line in this process, in an empty folder."""

    def run(*arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["trainquake", *arguments])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    "saved",
    [
        GOOD.encode("utf-8-sig"),
        GOOD.encode("utf-16"),
        GOOD.replace("\n", "\r\n").encode(),
        *(
            GOOD.replace("collective-abort", kind).encode()
            for kind in ("collective_abort", "CollectiveAbort")
        ),
        *(
            GOOD.replace('"180s"', time).encode()
            for time in ("180", '"180"', '"180 s"', '"3m"', '"1m120s"', '"3 Minutes"')
        ),
        GOOD.replace("replica:2", "Replica: 2").replace("every", "Every").encode(),
    ],
)
def test_spellings_that_mean_the_same(tmp_path, saved):
    (tmp_path / "night.toml").write_bytes(saved)
    scenario = load_scenario(tmp_path / "night.toml")
    assert (scenario.name, scenario.job) == ("night", Job(replicas=4, duration=1800))
    assert scenario.faults == [CollectiveAbort(target="replica:2", every=180)]


def test_a_scenario_in_a_windows_code_page_is_refused_and_not_guessed_at(tmp_path):
    (tmp_path / "night.toml").write_bytes(f'description = "café"\n{GOOD}'.encode("cp1252"))
    with pytest.raises(BadInput, match="is not UTF-8 text; save it as UTF-8"):
        load_scenario(tmp_path / "night.toml")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("replicas", "replcas", "job.replcas: unknown key; did you mean 'replicas'?"),
        ("collective-abort", "kil", "faults[0].kind: unknown kind 'kil'; did you mean 'kill'?"),
        ("replica:2", "replica:9", "faults[0].target: there is no replica 9 of 4; use 0 to 3"),
        ("replica:2", "lighthouse/stage:1", "faults[0].target: the lighthouse has no stages"),
        ("replica:2", "replica:2/rank:1", "faults[0].target: there is no rank 1 of 1"),
        ("replica:2", "lighthouse", "faults[0].target: collective-abort acts inside a rank"),
        ("replica:2", "donr", "faults[0].target: unknown target 'donr'; did you mean 'donor'?"),
        ('"180s"', '"soon"', "faults[0].every: 'soon' is not a duration"),
        ('"180s"', "-1", "faults[0].every: -1 is out of range"),
        ('"180s"', "nan", "faults[0].every: nan is not a duration"),
        ('"180s"', "180s", "is not valid TOML"),
        ('"180s"', "1\nat = 2", "faults[0]: has at and every; give exactly one"),
        ('"180s"', "1\nduration = 2", "faults[0].duration: collective-abort takes no duration"),
        (
            '"collective-abort"',
            '"partition"\ncut_from = "replica:7"',
            "faults[0].cut_from: there is no replica 7",
        ),
        (
            '"collective-abort"',
            '"partition"\ncut_from = "replica:2"',
            "faults[0].cut_from: overlaps the target",
        ),
        ('"collective-abort"', '"bandwidth"\nrate = "10MB"', "faults[0].rate: '10MB' is not a rate"),
        ('"collective-abort"', '"packet-loss"\nloss = 5', "faults[0].loss: 5 is out of range"),
        ('"collective-abort"', '"rccl-error"', "faults[0]: rccl-error acts inside RCCL or NCCL"),
        ('kind = "collective-abort"', "mix = { kil = 1 }", "faults[0].mix[0].kind: unknown kind 'kil'"),
        ('"180s"', "1\nburst = 2", "faults[0].target: burst picks the victims"),
        ('every = "180s"', "per_node_day = 0.1", "faults[0].nodes: is missing"),
        ("= 4", "= true", "job.replicas: must be a number"),
        ("= 4", "= 4\nmin_replicas = 5", "job.min_replicas: is 5, but the job has 4 replicas"),
        ("= 4", "= 1000", "job.replicas: makes 1,000 ranks, and one machine takes at most 256"),
        (
            "= 4",
            '= 4\ncommand = ["no-such-program"]',
            "job.command: cannot find the program 'no-such-program'",
        ),
        ("= 4", '= 4\ncommand = ["python", "absent.py"]', "job.command: cannot find 'absent.py'"),
        (
            "= 4",
            "= 4\noptions = { fragmnts = 2 }",
            "job.options.fragmnts: unknown key; did you mean 'fragments'?",
        ),
        ("= 4", '= 4\noptions = { text = "absent.txt" }', "job.options.text:"),
        ('duration = "30m"', "", "job.duration: is missing"),
        ("[[faults]]", "[faults]", "faults: write [[faults]]"),
        ("[job]", "format = 2\n[job]", "format: this release reads format 1, not 2"),
        (
            "[job]",
            '[expect]\nskip = ["faults-landed"]\n[job]',
            "expect.skip: faults-landed cannot be skipped",
        ),
        ("[job]", '[expect]\nbaseline = "nowhere"\n[job]', "expect.baseline:"),
        pytest.param("[job]", "#" * 10**6 + "\n[job]", "is larger than the limit of 1 MB", id="size"),
        pytest.param(
            "[job]",
            '[[faults]]\nkind="kill"\nat=1\n' * 1000 + "[job]",
            "faults: has 1,001 entries",
            id="count",
        ),
    ],
)
def test_bad_input_gets_exit_2_with_the_file_the_key_and_the_fix(command, tmp_path, old, new, message):
    (tmp_path / "bad.toml").write_text(GOOD.replace(old, new))
    status, _, errors = command("run", "bad.toml")
    assert status == 2
    assert f"error: bad.toml: {message}" in errors
    assert [path.name for path in tmp_path.iterdir()] == ["bad.toml"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "rccl-every-18"], "did you mean 'rccl-every-180s'?"),
        (["run", "kill-one-replica", "--time-scale", "0"], "time scale: must be a number above 0"),
        (["run", "kill-one-replica", "--backend", "locl"], "did you mean 'local'?"),
        (["run", "kill-one-replica", "--set", "faults.3.at=1"], "there is no entry 3"),
        (["check", "."], "it is not a run folder"),
    ],
)
def test_bad_options(command, arguments, message):
    status, _, errors = command(*arguments)
    assert status == 2
    assert message in errors


def test_out_never_overwrites(command, tmp_path):
    (tmp_path / "earlier").mkdir()
    (tmp_path / "earlier" / "result.json").write_text("precious")
    status, _, errors = command("run", "kill-one-replica", "--out", "earlier")
    assert (status, "is not empty" in errors) == (2, True)
    assert [path.read_text() for path in (tmp_path / "earlier").iterdir()] == ["precious"]


def test_plan_and_list(command):
    status, output, errors = command(
        "plan", "rccl-every-180s", "--time-scale", "60", "--set", "job.timeouts.join=1s"
    )
    assert status == 0
    assert [line.split()[0] for line in output.splitlines() if "collective-abort" in line] == [
        "3",
        "6",
        "9",
        "12",
    ]
    assert errors.startswith("warning: job.timeouts.join")
    listing = command("list")[1]
    assert all(name in listing for name in ("rccl-every-180s", "gil-hold"))


def test_set_reaches_any_key():
    settings = ["job.replicas=5", "faults[0].at-step=3", "job.env.Mixed_Case=007", "expect.max_stall=1m"]
    scenario = with_settings(load_scenario("kill-one-replica"), settings)
    assert (scenario.job.replicas, scenario.faults[0].at_step, scenario.expect.max_stall) == (5, 3, 60)
    assert scenario.job.env == {"Mixed_Case": "007"}


def test_python_objects_are_checked_at_the_door():
    with pytest.raises(
        BadInput, match="phase: unknown phase 'before-alreduce'; did you mean 'before-allreduce'"
    ):
        Kill(at_step=1, phase="before-alreduce")


@pytest.mark.parametrize("name", ready_scenarios())
def test_ready_scenarios_plan_without_warnings(name):
    plan = make_plan(load_scenario(name))
    assert plan.description
    # Some defects need no fault, or timeouts that are warned of.
    assert name.startswith("defect-") or (plan.occurrences and not plan.warnings)


@pytest.mark.parametrize("part", ["a", '"a"', " 'a' "])
def test_a_key_of_many_parts_is_refused_before_it_is_parsed(tmp_path, part):
    (tmp_path / "s.toml").write_text("seed = 1\n" + ".".join([part] * 30_000) + " = 1\n")
    with pytest.raises(BadInput, match="line 2 has a key of more than the limit of 32 parts"):
        load_scenario(tmp_path / "s.toml")
