"""A user's command, unchanged, gets the same faults and checks. These start cold."""

import itertools
import json
import shutil
import sys
from xml.etree import ElementTree

import pytest

import trainquake
from support import JOBS, cli, events, verdicts
from trainquake import Exit, Expect, Job, Kill, Scenario
from trainquake.history import events as ev


def run_command(tmp_path, command, *faults, expect=None, **job):
    scenario = Scenario(
        job=Job(command=command, **{"replicas": 1, **job}),
        faults=faults,
        expect=Expect(**{"skip": ["loss-parity"], "max_recovery": 90, **(expect or {})}),
        source=tmp_path / "scenario.toml",
    )
    return trainquake.run(scenario, out=tmp_path / "out")


@pytest.mark.soak
def test_a_plain_script_that_ends_by_itself(tmp_path):
    shutil.copy(JOBS / "trainer.py", tmp_path / "my trainer.py")
    (tmp_path / "mine.toml").write_text(
        '[job]\ncommand = ["python", "my trainer.py", "--steps", "20", "--seed", "{seed}"]\nreplicas = 2\n'
        '[[faults]]\nkind = "Kill"\ntarget = "replica:1"\nat_step = 5\n'
        '[expect]\nskip = ["loss-parity"]\nmax_recovery = "90s"\n'
    )
    done = cli("run", tmp_path / "mine.toml", "--out", tmp_path / "out")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "kill(replica:1) landed at step 5" in done.stdout
    assert "\x1b" not in done.stdout
    result = json.loads((tmp_path / "out" / "result.json").read_text())
    (fault,) = result["faults"]
    assert (result["format"], result["verdict"], result["steps"]) == (1, "pass", 20)
    assert (fault["kind"], fault["target"], fault["landed"]) == ("kill", "replica:1", True)
    assert fault["recovery"]["restart"] == "cold"
    assert len(ElementTree.parse(tmp_path / "out" / "junit.xml").findall(".//testcase")) == 10
    assert all(vote.inferred for vote in events(tmp_path / "out", ev.StepEnded))


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param(["--standalone"], marks=pytest.mark.slow),
        pytest.param(["--max-restarts=1"], marks=pytest.mark.soak),
    ],
)
def test_under_torchrun(tmp_path, flags):
    ranks = 2 if flags == ["--standalone"] else 1
    command = ["torchrun", *flags, f"--nproc-per-node={ranks}", JOBS / "trainer.py"]
    fault = Kill(target=f"replica:1/rank:{ranks - 1}", at_step=5, phase="before-commit")
    run = run_command(tmp_path, command, fault, replicas=2, steps=10, timeouts={"start": 200})
    run.assert_passed()
    assert run.checks["peer-heal"].figures["heals"] == ranks
    assert run.checks["blast-radius"].summary.startswith("1 crash")


@pytest.mark.slow
def test_torchrun_s_report_does_not_hide_the_trainer_s_error(tmp_path):
    (tmp_path / "train.py").write_text("raise TypeError('my own mistake')")
    run = run_command(tmp_path, ["torchrun", "train.py"], steps=5)
    assert run.verdict == "inconclusive" and run.summary.endswith("TypeError: my own mistake")
    assert "TypeError: my own mistake" in run.result.log_tail


@pytest.mark.soak
def test_a_command_gets_its_baseline_by_itself(tmp_path):
    command = ["python", JOBS / "trainer.py", "--sync=diloco", "--steps=25", "--seed={seed}"]
    run = run_command(tmp_path, command, Exit(target="replica:0", at_step=5), replicas=2, expect={"skip": []})
    run.assert_passed()
    assert verdicts(run)["loss-parity"] == "pass"
    assert "inferred" in run.checks["loss-parity"].summary


def test_what_a_command_is_given(tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("import builtins; builtins.CUSTOMISED = True")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    script = (
        "import json, os, sys; print(json.dumps([sys.argv[1:], os.getcwd(), dict(os.environ), CUSTOMISED]))"
    )
    words = ["{replica}/{replicas}/{seed}", "{run_dir}", '{"a": 1}', "$HOME; `x` 'y'"]
    run = run_command(tmp_path, ["python", "-c", script, *words], env={"MINE": 1}, timeouts={"quorum": 7})
    argv, folder, env, customised = json.loads((run.folder / "logs" / "replica-0.0.log").read_text())
    assert (argv, folder, customised) == (["0/1/0", str(run.run_dir), *words[2:]], str(tmp_path), True)
    expected = {
        "REPLICA_GROUP_ID": "0",
        "NUM_REPLICA_GROUPS": "1",
        "RANK": "0",
        "WORLD_SIZE": "1",
        "MINE": "1",
    }
    assert expected.items() <= env.items()
    assert env["TORCHFT_LIGHTHOUSE"].startswith("http://")
    assert (env["TORCHFT_QUORUM_TIMEOUT_SEC"], env.get("TORCHFT_TIMEOUT_SEC")) == ("7", None)


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (
            "print('last words'); raise KeyError('lr')",
            "replica 0 crashed at start-up with exit status 1: KeyError: 'lr'",
        ),
        ("print('last words')", "replica 0 ended without using torchft"),
        ("print('last words'); import time; time.sleep(999)", "replica 0 built no torchft Manager within"),
    ],
)
def test_a_job_that_never_trains_ends_with_the_cause_and_its_log(tmp_path, script, cause):
    start = 3 if "sleep" in script else 60
    run = run_command(tmp_path, [sys.executable, "-c", script], Kill(at_step=1), timeouts={"start": start})
    assert run.verdict == "inconclusive"
    assert run.summary.startswith(cause)
    assert "last words" in run.result.log_tail
    assert "last words" in run.report.read_text()


def test_secrets_never_reach_a_stored_file(tmp_path, monkeypatch):
    secrets = ["hf_inherited123", "from-the-scenario", "url-password", "line-one-of-key", "line-two-of-key"]
    monkeypatch.setenv("HF_TOKEN", secrets[0])
    monkeypatch.setenv("DATABASE", f"postgres://me:{secrets[2]}@db/x")
    monkeypatch.setenv("SIGNING_KEY", "\n".join(secrets[3:]))
    script = (
        "import os; print(os.environ, *os.environ.values()); raise ValueError(os.environ['WANDB_API_KEY'])"
    )
    run = run_command(
        tmp_path, ["python", "-c", script, secrets[0]], env={"WANDB_API_KEY": secrets[1], "LR": "0.00125"}
    )
    stored = "".join(path.read_text() for path in run.folder.rglob("*") if path.is_file())
    assert [secret for secret in secrets if secret in stored] == []
    assert "ValueError: [redacted]" in run.summary
    assert "0.00125" in (run.folder / "plan.json").read_text()


def test_secrets_in_a_command_and_in_what_it_prints_are_not_stored(tmp_path):
    words = ["--hf-token", "hf_first1", "--api_key=second22", "https://hub/x?v=1&token=third333"]
    words += ["AccountName=me;AccountKey=Zm91cnRo/4==;Suffix=x", "WANDB_API_KEY=fifth5555 ./train"]
    words += [
        "db://me:six@th6666@db/x",
        "HF_TOKEN='seven 7777777'",
        "Authorization: Basic ZWlnaHRo",
        "--pwd",
        "ninth999",
    ]
    words += ["--user", "me:tenth1010", "login", "ab12" * 10, "hf_" + "A" * 34]
    kept = ["--text-key", "content", "--eos-token", "<|endoftext|>", "--max-tokens", "1000000"]
    (tmp_path / "tell.py").write_text(
        "import sys; print(*sys.argv, sys.argv[2], 'http://a/?token=' + 'x' * 9)"
    )
    run = run_command(tmp_path, ["python", "tell.py", *words, *kept])
    stored = "".join(path.read_text() for path in run.folder.rglob("*") if path.is_file())
    secrets = ["hf_first1", "second22", "third333", "Zm91cnRo", "fifth5555", "xxxxxxxxx"]
    secrets += ["th6666", "7777777", "ZWlnaHRo", "ninth999", "tenth1010", "ab12ab12", "A" * 34]
    assert [secret for secret in secrets if secret in stored] == []
    assert json.loads((run.folder / "plan.json").read_text())["job"]["command"][-6:] == kept


@pytest.mark.slow
def test_a_wrapper_script_s_flags_and_variables_and_an_installed_file_key_the_cache(tmp_path):
    (installed := tmp_path / "site-packages").mkdir()
    (installed / "recipe.py").write_text("rate = 1")
    script = "import recipe, trainquake.host.probe as probe; print(probe._observer._inputs.fingerprint())"
    (tmp_path / "run.sh").write_text(f'. ./settings; exec python -c "{script}" $flags "$1"')
    numbers = itertools.count()

    def fingerprint(settings):
        (tmp_path / "settings").write_text(settings)
        job = Job(command=["sh", "run.sh", "{run_dir}"], replicas=1, env={"PYTHONPATH": installed})
        run = trainquake.run(Scenario(job=job, source=tmp_path / "s.toml"), out=tmp_path / f"{next(numbers)}")
        return (run.folder / "logs" / "replica-0.0.log").read_text()

    first = fingerprint("flags=--lr=1")
    assert len(first) == 65 and fingerprint("flags=--lr=1") == first
    assert first not in (fingerprint("flags=--lr=2"), fingerprint("flags=--lr=1; export LR=2"))
    (installed / "recipe.py").write_text("rate = 2")
    assert fingerprint("flags=--lr=1") != first


@pytest.mark.parametrize("line", ["export PYTHONPATH=$PWD", "unset PYTHONPATH"])
def test_a_wrapper_that_replaces_pythonpath_keeps_the_probe_and_its_own_path(tmp_path, line):
    script = "import sys, trainquake.host.probe as p; print(p._observer is not None, sys.argv[1] in sys.path)"
    (tmp_path / "run.sh").write_text(f'{line}; cd /; {sys.executable} -c "{script}" "$OLDPWD"')
    run = run_command(tmp_path, ["bash", "run.sh"])
    assert (run.folder / "logs/replica-0.0.log").read_text().split() == ["True", str("export" in line)]
