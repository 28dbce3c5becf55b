"""No secret is in a file that trainquake writes, and what it writes still gives the job its secrets."""

import itertools
import json
import random
import shlex
import socketserver
import string
import threading
import tomllib
from collections import namedtuple

import pytest

import trainquake
from support import JOBS, cli
from trainquake import BadInput, Job, Profile, Scenario, load_profile, load_scenario
from trainquake.controller.journal import Journal
from trainquake.controller.secrets import Redactor
from trainquake.errors import Unsupported
from trainquake.explore.fit.files import files_for
from trainquake.explore.fit.settings import Fit, Setting
from trainquake.explore.search import findings
from trainquake.runs.rerun import plan_to_repeat
from trainquake.scenario import starter
from trainquake.scenario.loading import with_settings
from trainquake.scenario.plan import Plan, make_plan
from trainquake.scenario.secret_references import names_in


def made_up(length, alphabet=string.ascii_letters + string.digits):
    return "".join(random.Random(length).choices(alphabet, k=length))


X = "v4lue" + made_up(15)
DIGEST = made_up(64, "0123456789abcdef")


def text_under(folder):
    return "".join(path.read_text(errors="replace") for path in folder.rglob("*") if path.is_file())


def stored(plan):
    return Redactor.of(plan).plan(plan.model_dump(mode="json"))


@pytest.mark.parametrize(
    "line",
    [
        f"tracker:\n  api_key: {X}\n",
        f"--db-pass {X[:9]} smtp_pwd={X}",
        f"  password: my dog {X}  # from the vault",
        f'{{"password": "a;b \\" c {X}"}}',
        f"[rank0]: client_secret = '{X}'",
        f"  wandb_api_key ................... {X}",
        f"│ hf_token │ {X} │",
        f"\x1b[32mapi_key\x1b[0m: \x1b[1m{X}\x1b[0m",
        json.dumps(json.dumps({"accessToken": X})),
        f"send: b'GET / HTTP/1.1\\r\\nX-Api-Key: {X}\\r\\n'",
        f"[('X-Auth-Token', '{X}')]",
        f"Authorization: Token {X}",
        f"Cookie: theme=dark; session={X}",
        f"Your API key: {X}",
        f"posting to https://chat.invalid/api/webhooks/123456/{X} failed",
        f"https://hooks.chat.invalid/T1/{X}",
        f"Namespace(alert_webhook='https://alerts.invalid/{X}')",
        f"cloning with ghp_{X}{made_up(16)}",
        f"glpat-{X}",
        f"[('api_key', '{X}'), ('lr', 0.1)]",
        f"Using token {X}",
        f"opts: HUB.TOKEN {X} SOLVER.LR 0.1",
        f"hub:\n  token:\n    {X}\n",
        f"password: >-\n  {X}\n",
        f"s3://AKID:abc/{X}@bucket.invalid/data",
        f"db_password=abcdef&{X}",
    ],
)
def test_a_secret_in_output_is_hidden(line):
    hidden = Redactor({}).text(line)
    assert X not in hidden and "[redacted]" in hidden


@pytest.mark.parametrize(
    "line",
    [
        f"step 12 loss: 0.123456 tokens: 1048576 ms/token: 12.345678 sha256={DIGEST}",
        f"fx graph cache key: f{DIGEST[:50]} cache_key={DIGEST}",
        f"saved /data/{DIGEST}/step-000012/model-00001-of-00004.safetensors",
        "--forward-pass compiled --first-pass encoder time_per_pass=12.345678",
        "Missing key: model.layers.10.self_attn.q_proj.weight",
        "eos_token: <|endoftext|>\ntokenizer: meta-llama/Llama-3.1-8B\npassword: null",
        "SyntaxError: unexpected token: lambda_",
        "login(token=args.hf_token, api_key=api_key); sorted(found, key=operator.itemgetter(1))",
        "keys: ['api_key', 'learning_rate'] --credentials creds/service.json --token $HUB_TOKEN",
        "https://docs.invalid/generated/torch.nn.modules.module.register_module_forward_hook.html",
        "tied token embeddings, token model.layers.10.weight, ('api_key', 'learning_rate')",
        "credentials:\n  username: nobody\n    if password:\n        return None",
        "oci://registry.invalid:5000/team/image@sha256 http://[::1]:8080/models/name@main",
        "--hf-token {secret:HF_TOKEN} api_key={secret:MY_KEY}",
    ],
)
def test_ordinary_output_is_left_as_it_is(line):
    assert Redactor({}).text(line) == line


@pytest.mark.parametrize(
    "words",
    [
        ["--opts", "HUB.TOKEN", X, "SOLVER.LR", "0.1"],
        ["DB.PASSWORD", X[:9]],
        ["with", "token", X],
        [f"s3://AKID:abc/{X}@bucket.invalid/data"],
        [f"db://me:a@b/{X}@db.invalid/runs"],
        [f"+db.password=a,b&c={X}"],
        [f"--set=db_password=abcdef;{X}"],
    ],
)
def test_no_part_of_a_secret_in_a_command_is_stored(words):
    command = stored(make_plan(Scenario(job=Job(command=["train", *words]))))["job"]["command"]
    assert X[:9] not in str(command) and len(names_in(command)) == 1


@pytest.mark.parametrize("user", ["me", "", "me@team.invalid"])
@pytest.mark.parametrize("rest", ["db", "db:5432/runs", "git.invalid/team/repo.git@main"])
def test_a_password_in_a_url_is_hidden_whole_whatever_signs_it_holds(user, rest):
    for first, second in itertools.product("@/:#?$+=", repeat=2):
        url = f"db://{user}:Zq{first}{X[:8]}{second}{X[8:]}@{rest}"
        assert Redactor({}).text(f"opening {url} now") == f"opening db://{user}:[redacted]@{rest} now"


def test_an_ordinary_command_is_stored_as_it_is():
    command = ["train", "--level", "token", "train_data", "--mode", "BY_TOKEN", "--verbose", "key=a.b.weight"]
    assert stored(make_plan(Scenario(job=Job(command=command))))["job"]["command"] == command


def test_a_secret_is_hidden_though_it_comes_a_line_after_its_name(tmp_path):
    journal = Journal(make_plan(Scenario()), tmp_path)
    for line in ("hub:", "  token:", f"    {X}", "password:"):
        journal.log("job.log", line + "\n")
    journal.close()
    assert (tmp_path / "logs/job.log").read_text() == "hub:\n  token:\n    [redacted]\npassword:\n"


def test_a_secret_is_remembered_and_a_key_is_hidden_though_it_comes_line_by_line(tmp_path):
    journal, body = Journal(make_plan(Scenario()), tmp_path), [made_up(64), made_up(63) + "Q", made_up(22)]
    key = ["-----BEGIN PRIVATE KEY-----", *body, "-----END PRIVATE KEY-----"]
    for line in (f"api_key: {X}", f"401 for {X}", *key, "trained", key[0], "the last words"):
        journal.log("job.log", line + "\n")
    event = journal.parse(
        {"type": "metrics", "t": 0.0, "replica": 0, "attempt": 0, "rank": 0, "step": 1}
        | {"values": {"password": "swordfish", "loss": 0.5}}
    )
    journal.close()
    log = (tmp_path / "logs/job.log").read_text()
    assert [secret for secret in (X, *body) if secret in log] == []
    assert "401 for [redacted]" in log and "trained" in log and log.endswith("the last words\n")
    assert event.values == {"password": "[redacted]", "loss": 0.5}


def test_a_reference_is_filled_in_and_stored_as_it_was_written(monkeypatch):
    monkeypatch.setenv("PLAIN", "it's {secret:PIN} \\ here")
    monkeypatch.setenv("PIN", "42")
    words = ["python", "--a={secret:PLAIN}", "{ Secret: PIN }", "420", "${secret:db}", "{secret: true}"]
    fault = {"mix": [{"kind": "command", "run": ["notify", "{secret:PIN}"]}], "at_step": 1}
    profile = Profile(backend="slurm", slurm={"flags": ["--comment={secret:PIN}"]})
    job = Job(command=words, env={"DB": "db://me:{secret:PIN}@db"})
    plan = make_plan(Scenario(job=job, faults=[fault]), profile)
    assert plan.job.command == ["python", "--a=it's {secret:PIN} \\ here", "42", *words[3:]]
    assert (plan.variables["DB"], plan.fault_of(0).run) == ("db://me:42@db", ["notify", "42"])
    assert plan.profile.slurm.flags == ["--comment=42"]
    again = Plan(**stored(plan))
    assert again.job.command[:2] + again.job.command[3:] == words[:2] + words[3:]
    assert again.job.env == job.env and again.profile.slurm.flags == profile.slurm.flags
    assert names_in([again.job.command[2], again.fault_of(0).run]) == ["PIN"]
    assert Redactor.of(plan).text("got it's {secret:PIN} \\ here") == "got [redacted]"


@pytest.mark.parametrize(
    ("job", "said"),
    [
        ({"command": ["train", "{secret:UNSET}"], "env": {"A": "{secret:EMPTY}"}}, "from UNSET and EMPTY"),
        ({"command": ["train", "{secret:hub-token}"]}, "takes the name of a variable"),
        ({"command": ["train"], "checkpoint_folder": "/{secret:HOME}"}, "cannot stand in that key"),
    ],
)
def test_a_reference_that_cannot_be_filled_in_is_bad_input_and_no_skip(monkeypatch, job, said):
    monkeypatch.setenv("EMPTY", "")
    with pytest.raises(BadInput, match=said) as raised:
        make_plan(Scenario(job=job))
    assert not isinstance(raised.value, Unsupported)


def test_the_files_of_init_hold_no_secret_and_give_the_job_the_same_command(tmp_path, monkeypatch):
    monkeypatch.setenv("MINE", "from-the-shell-1")
    monkeypatch.setenv("HUB_TOKEN", "another-one-2")
    quoted = "pa'ss phrase-6"
    command = ["sh", "--api-key", "from-the-shell-1", f"--hub-token={X}", "--pwd", "swordfish", "--lr", "0.1"]
    command += ["-H", "X-Api-Key: in-a-header-3", "--password", quoted, f"echo {shlex.quote(quoted)}"]
    env = {"TRACKER_API_KEY": "of-the-profile-4", "USE_AUTH": "false"}
    profile = Profile(local={"env": env}, backend="local", ssh={"env": {"DB_PASSWORD": "unused-table-5"}})
    found = Fit(job={"steps": Setting(5)}, fault={"kind": Setting("kill"), "at_step": Setting(2)})
    files, variables = files_for(command, found, profile, tmp_path)
    starter.write(tmp_path, files)
    values = {
        "MINE": "from-the-shell-1",
        "HUB_TOKEN_2": X,
        "JOB_PWD": "swordfish",
        "X_API_KEY": "in-a-header-3",
        "JOB_PASSWORD": quoted,
        "JOB_ARGUMENT": command[-1],
        "TRACKER_API_KEY": "of-the-profile-4",
        "DB_PASSWORD": "unused-table-5",
    }
    assert set(variables) == set(values)
    assert [value for value in values.values() if value in text_under(tmp_path)] == []
    scenario, profile = load_scenario(tmp_path / starter.SCENARIO), load_profile(tmp_path / starter.PROFILE)
    with pytest.raises(BadInput, match="HUB_TOKEN_2"):
        make_plan(scenario, profile)
    for name, value in values.items():
        monkeypatch.setenv(name, value)
    for plan in (make_plan(scenario, profile), make_plan(Scenario(), profile)):
        assert (plan.job.command, plan.variables) == (command, env)


def test_a_repeat_line_reads_its_secrets_from_the_environment(monkeypatch):
    settings = ["job.env.A_TOKEN=abc", f'job.command=["train", "--hub-token", "{X}"]', "job.env.LR=0.125"]
    repeat = shlex.join(["trainquake", "run", "x", *(word for each in settings for word in ("--set", each))])
    first = make_plan(with_settings(Scenario(), settings), repeat=repeat)
    line = stored(first)["repeat"]
    assert X not in line and "abc" not in line
    monkeypatch.setenv("A_TOKEN", "abc")
    monkeypatch.setenv("HUB_TOKEN", X)
    assert make_plan(with_settings(Scenario(), shlex.split(line)[4::2])).job == first.job


def test_a_rerun_gives_the_job_its_secrets_and_an_export_has_none_of_the_job_s_files(tmp_path, monkeypatch):
    (tmp_path / "tell.py").write_text(
        "import pathlib, sys\nprint(sys.argv[3])\n"
        "for name in ('args.json', 'job/result.json', 'job/logs/a.log', 'private/report.html'):\n"
        "    (path := pathlib.Path(sys.argv[1], name)).parent.mkdir(parents=True, exist_ok=True)\n"
        "    path.write_text(sys.argv[3])\n"
    )
    command = ["python", "tell.py", "{run_dir}", "--hub-token", X]
    (tmp_path / "s.toml").write_text(f"job = {{ command = {json.dumps(command)}, replicas = 1 }}")
    cli("run", tmp_path / "s.toml", "--verbose", "--out", tmp_path / "reports/run")
    assert X in text_under(tmp_path / "reports")
    assert cli("export", tmp_path / "reports", "--out", tmp_path / "upload").returncode == 0
    copy = tmp_path / "upload/run"
    assert X not in text_under(copy) and "[redacted]" in (copy / "logs/replica-0.0.log").read_text()
    assert (copy / "logs/controller.log").is_file()
    assert trainquake.open_run(copy).summary == trainquake.open_run(tmp_path / "reports/run").summary
    with pytest.raises(BadInput, match="HUB_TOKEN"):
        plan_to_repeat(copy, None)
    monkeypatch.setenv("HUB_TOKEN", X)
    assert plan_to_repeat(copy, None).job.command == command


def test_an_export_takes_our_files_at_every_depth_and_nothing_else(tmp_path):
    runs = ["pytest-1/t", "pytest-1/t/baselines/twin", "pytest-1/r/tries/001", "doctor-1/run", "s/runs/0001"]
    ours = {f"{run}/{name}" for run in runs for name in ("history.jsonl", "result.json", "logs/a.log")}
    ours |= {"pytest-1/junit.xml", "pytest-1/r/findings/1.toml", "s/search.json", "s/findings/a.md"}
    homes = [f"{run}/{name}" for run in runs for name in ("job", "private", "new")]
    homes += ["pytest-1/r/run_dir", "pytest-1/r/snapshots"]
    inside = ("result.json", "history.jsonl", "logs/a.log", "tries/1/history.jsonl")
    theirs = {f"{home}/{name}" for home in homes for name in inside} | {"other/result.json"}
    for name in ours | theirs:
        (path := tmp_path / "reports" / name).parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    (tmp_path / "reports/latest").symlink_to("pytest-1")
    (tmp_path / "reports/pytest-1/t/logs/link.log").symlink_to("../job/result.json")
    assert cli("export", tmp_path / "reports", "--out", out := tmp_path / "upload").returncode == 0
    assert {str(path.relative_to(out)) for path in out.rglob("*") if path.is_file()} == ours


@pytest.mark.slow
def test_pytest_s_own_output_has_no_secret_even_from_a_worker(pytester):
    pytester.makepyfile(
        f"""
        from trainquake import Job

        WORD = {X[:8]!r} + {X[8:]!r}

        def test_it(chaos):
            chaos.run(Job(command=["true", "--hub-token", WORD], replicas=1))
            print("sent", WORD)
            raise ValueError("401 for " + WORD)
        """
    )
    done = pytester.runpytest_subprocess("-n1", "--junitxml=reports/own.xml", "-o", "junit_logging=all")
    done.assert_outcomes(failed=1)
    assert X not in text_under(pytester.path / "reports") + done.stdout.str()
    own = (pytester.path / "reports/own.xml").read_text()
    assert "401 for [redacted]" in own and "sent [redacted]" in own


def test_doctor_does_not_quote_a_profile_s_secret(tmp_path):
    (tmp_path / "p.toml").write_text(f'job = {{ command = ["train --hub-token {X}"] }}')
    done = cli("doctor", "--cluster", tmp_path / "p.toml", "--out", tmp_path / "out")
    assert "cannot find the program" in done.stdout and X not in done.stdout + done.stderr


def test_a_search_s_finding_plans_as_its_run_did_with_the_profile_or_without(tmp_path, monkeypatch):
    local = {"namespaces": "off", "env": {"DATA": "/data", "A_TOKEN": "abcdefgh"}}
    profile = Profile(local=local, job={"restart_delay": 5}, expect={"max_stall": 99})
    job = Job(command=["train", "--hub-token", X], restart_delay=0, steps=5)
    first = make_plan(Scenario(job=job, expect={"max_stall": 10}), profile)
    symptom = namedtuple("Symptom", "name")("a crash")
    finding = findings.SearchFinding(symptom, (), None, Plan(**stored(first)), 0.0)
    data = findings._scenario(finding, profile)
    assert set(names_in(data)) == {"HUB_TOKEN", "A_TOKEN"}
    monkeypatch.setenv("A_TOKEN", "abcdefgh")
    monkeypatch.setenv("HUB_TOKEN", X)
    for again in (make_plan(Scenario(**data)), make_plan(Scenario(**data), profile)):
        assert (again.job.command, again.variables) == (first.job.command, first.variables)
        assert (again.job.restart_delay, again.expect.max_stall) == (0, 10)
        assert again.profile.local.namespaces == "off"


def test_a_job_that_uses_the_network_gets_no_namespaces_and_a_profile_may_refuse_it():
    scenario = Scenario(job=Job(uses_network=True))
    assert make_plan(scenario).profile.local.namespaces == "off"
    assert make_plan(Scenario()).profile.local.namespaces == "auto"
    for profile in (
        Profile(local={"namespaces": "on"}),
        Profile(backend="docker", docker={"internal": True}),
    ):
        with pytest.raises(Unsupported, match="uses_network"):
            make_plan(scenario, profile)


@pytest.fixture
def port_of_a_server():
    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            self.wfile.write(b"yes" if self.rfile.readline().decode().strip() == X else b"no")

    with socketserver.TCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield server.server_address[1]
        server.shutdown()


@pytest.mark.slow
def test_a_finding_of_resume_repeats_for_a_job_that_needs_a_secret_and_the_network(
    tmp_path, monkeypatch, port_of_a_server
):
    command = ["python", JOBS / "needs_a_server.py", "{run_dir}", port_of_a_server, "--hub-token", X]
    done = cli("resume", "--out", tmp_path / "out", "--", *command, timeout=600)
    assert done.returncode == 1, done.stdout + done.stderr
    assert X not in text_under(tmp_path / "out") + done.stdout
    finding = json.loads((tmp_path / "out/result.json").read_text())["findings"][0]
    assert "optimizer" in finding["cause"] and "first set: HUB_TOKEN" in done.stdout
    repeat = shlex.split(finding["repeat"])[1:]
    with open(repeat[-1], "rb") as file:
        assert tomllib.load(file)["job"]["command"][-1] == "{secret:HUB_TOKEN}"
    refused = cli(*repeat, cwd=tmp_path)
    assert refused.returncode == 2 and "export HUB_TOKEN=" in refused.stderr
    monkeypatch.setenv("HUB_TOKEN", X)
    assert cli(*repeat, "--out", "again", cwd=tmp_path).returncode == 1
    assert trainquake.open_run(tmp_path / "again").checks[finding["check"]].cause == finding["cause"]
