"""A green pytest means that the user's trainer was tested: its profile, its skips, and `reports/latest`."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
from lxml import etree, html

# pytester forgets what is first imported inside it, and NumPy can be imported only once.
import trainquake.pytest_plugin.fixture  # noqa: F401
from support import JOBS, eventually
from trainquake.scenario import starter
from trainquake.scenario.profile_search import profiles_for

# It starts no job, and says which it would have.
ASKS = "def test_it(chaos):\n    print('would run', chaos.profile.job.command)\n"
UNIT = "def test_unit():\n    pass\n"
UNFIT = "from trainquake import Job\ndef test_ddp(chaos):\n    chaos.run(Job(sync='ddp'))\n"
# A job that ends at once is inconclusive, and takes a second to be so.
RUNS = """
import pytest
from trainquake import Job

@pytest.mark.xfail(strict=True)
def test_runs(chaos):
    chaos.run(Job(replicas=1))
"""
OLD = "pytest-20200101-000000-1"


@pytest.fixture
def project(pytester, monkeypatch):
    """Writes files, by their paths, into a repository with a pyproject.toml at its top."""
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)

    def write(files):
        for name, text in files.items():
            (path := pytester.path / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)

    write({"pyproject.toml": "[tool.pytest.ini_options]\n", ".git/HEAD": ""})
    return write


@pytest.fixture
def latest(pytester, project):
    """`reports/latest` after a green night."""
    project({f"reports/{OLD}/summary.md": "## PASS", "suites/test_it.py": ASKS, "unit/test_unit.py": UNIT})
    (link := pytester.path / "reports/latest").symlink_to(OLD)
    return link


def profile(script, more=""):
    return f'[job]\ncommand = ["python", "-c", "{script}"]\n{more}'


def says(folder):
    """The summary, once all the other reports are seen to have its verdict."""
    summary = (folder / "summary.md").read_text()
    verdict = summary.split()[1].rstrip(":")
    assert html.parse(folder / "report.html").xpath("string(//h1)").startswith(verdict)
    assert json.loads((folder / "invocation.json").read_text())["verdict"] == verdict.lower()
    assert bool(etree.parse(folder / "junit.xml").xpath("//failure | //error")) == (verdict != "PASS")
    return summary


@pytest.mark.parametrize("has_ini", [True, False])
@pytest.mark.parametrize("start", [".", "trainers/lm", "trainers/lm/suites", "docs"])
def test_the_profile_is_found_from_the_tests_wherever_pytest_starts(
    pytester, project, monkeypatch, start, has_ini
):
    project({"trainers/lm/chaos-profile.toml": profile("lm"), "trainers/lm/suites/test_it.py": ASKS})
    project({"docs/index.md": ""})
    if not has_ini:
        (pytester.path / "pyproject.toml").unlink()
    monkeypatch.chdir(start)
    result = pytester.runpytest("-s", os.path.relpath(pytester.path / "trainers/lm/suites"))
    header = ["trainquake profile: *chaos-profile.toml", "trainquake trainer: python -c lm"]
    result.stdout.fnmatch_lines(
        [*header, "*would run*'lm'*", "*trainquake reports*", "trainer: python -c lm"]
    )


def test_a_trainer_whose_tests_are_all_skipped_is_listed_as_not_run(pytester, project):
    skips = "import pytest\n@pytest.mark.skip\ndef test_it(chaos): pass"
    project({"chaos-profile.toml": profile("lm"), "suites/test_it.py": skips})
    pytester.runpytest("suites").stdout.fnmatch_lines(["*trainquake reports*", "not run: python -c lm"])
    assert "trainer: python" not in says(pytester.path / "reports/latest")


@pytest.mark.parametrize("workers", [[], pytest.param(["-n", "2"], marks=pytest.mark.slow)])
def test_each_sub_project_has_its_own_profile_though_their_files_have_one_name(pytester, project, workers):
    asserts = "def test_it(chaos):\n    assert chaos.profile.job.command[-1] == {!r}\n".format
    project(
        {
            "pyproject.toml": '[tool.pytest.ini_options]\nchaos_cluster = "ci/top.toml"',
            "ci/top.toml": profile("top"),
            "a/chaos-profile.toml": profile("a"),
            "b/pyproject.toml": '[tool.pytest.ini_options]\nchaos_cluster = "ci/b.toml"',
            "b/ci/b.toml": profile("b"),
            "c/setup.cfg": "[tool:pytest]\nchaos_cluster = c.toml",
            "c/c.toml": profile("c"),
            **{f"{name}/suites/test_it.py": asserts(name) for name in ("a", "b", "c", "top")},
            **{f"{name}/suites/conftest.py": "" for name in "ab"},
        }
    )
    result = pytester.runpytest(*workers)
    result.assert_outcomes(passed=4)
    folder = pytester.path / "reports/latest"
    for file, name in (("a/chaos-profile", "a"), ("b/ci/b", "b"), ("c/c", "c"), ("ci/top", "top")):
        result.stdout.fnmatch_lines([f"trainquake profile: {file}.toml", f"trainquake trainer: * {name}"])
        assert f"profile: {file}.toml\ntrainer: python -c {name}\n" in says(folder)
    assert (
        len({test["folder"] for test in json.loads((folder / "invocation.json").read_text())["tests"]}) == 4
    )
    assert not list(folder.glob(".*")) and len(list(folder.parent.iterdir())) == 2


@pytest.mark.parametrize(
    ("options", "named", "trainer"),
    [
        (["--chaos-cluster=ci.toml"], "ci.toml, in place of lm/chaos-profile.toml", "python -c ci"),
        (["-o", "chaos_cluster=ci.toml"], "ci.toml, in place of lm/chaos-profile.toml", "python -c ci"),
        (
            ["--chaos-backend=local"],
            "none (*), in place of lm/chaos-profile.toml",
            "the built-in tiny-llama*",
        ),
        (['--chaos-set=job.command=["python", "set.py"]'], "lm/chaos-profile.toml", "python set.py"),
    ],
)
def test_an_option_wins_and_the_header_says_over_what(pytester, project, options, named, trainer):
    project({"ci.toml": profile("ci"), "lm/chaos-profile.toml": profile("lm"), "lm/test_it.py": ASKS})
    result = pytester.runpytest(*options)
    result.stdout.fnmatch_lines([f"trainquake profile: {named}", f"trainquake trainer: {trainer}"])


def test_the_search_stays_in_the_repository_and_out_of_public_folders(tmp_path):
    (root := tmp_path / "repository/lm").mkdir(parents=True)
    (stray := tmp_path / starter.PROFILE).touch()
    assert list(profiles_for(root, root, "")) == [(stray, tmp_path)]
    (root.parent / ".git").mkdir()
    assert not list(profiles_for(root, root, ""))
    # A submodule below pytest's root folder belongs to the project around it.
    assert list(profiles_for(root, tmp_path, "")) == [(stray, tmp_path)]
    (root.parent / ".git").rmdir()
    tmp_path.chmod(0o1777)
    assert not list(profiles_for(root, root, ""))


@pytest.mark.parametrize("broken", ["link", "toml", "configuration"])
def test_a_profile_that_cannot_be_read_is_never_passed_over(pytester, project, broken):
    project({"chaos-profile.toml": profile("top"), "lm/test_it.py": ASKS})
    if broken == "link":
        (pytester.path / "lm/chaos-profile.toml").symlink_to("gone.toml")
    else:
        project({"lm/chaos-profile.toml" if broken == "toml" else "lm/pytest.toml": "chaos_cluster = ["})
    pytester.runpytest().assert_outcomes(errors=1)
    assert says(pytester.path / "reports/latest").startswith("## FAIL")


def test_the_command_is_named_without_its_secrets(pytester, project):
    command = '[job]\ncommand = ["python", "train.py", "--api-key", "hunter2hunter2"]'
    project({"chaos-profile.toml": command, "test_it.py": "def test_it(chaos): pass"})
    texts = [pytester.runpytest().stdout.str()]
    texts += [path.read_text() for path in pytester.path.glob("reports/latest/*")]
    assert sum("python train.py --api-key" in text for text in texts) == 4
    assert not any("hunter2" in text for text in texts)


@pytest.mark.parametrize("workers", [[], pytest.param(["-n", "2"], marks=pytest.mark.slow)])
def test_pytest_fails_if_no_test_fits_the_trainer(pytester, project, workers):
    project({"chaos-profile.toml": profile("pass", 'sync = "local-sgd"'), "test_ddp.py": UNFIT})
    # Neither of these tests the trainer.
    project({"test_unit.py": UNIT, "test_asks.py": ASKS})
    result = pytester.runpytest(*workers)
    reason = "1 test skipped: job.sync: is ddp, and the profile's command trains with local-sgd"
    result.stdout.fnmatch_lines(["the trainer was not tested*chaos-profile.toml*", f"  {reason}"])
    assert result.ret == 1
    summary = says(pytester.path / "reports/latest")
    assert summary.startswith("## INCONCLUSIVE") and reason in summary


def test_one_test_that_fits_is_enough_for_its_own_project_alone(pytester, project):
    for name in ("lm", "vision"):
        project(
            {f"{name}/chaos-profile.toml": profile("pass", 'sync = "diloco"'), f"{name}/test_a.py": UNFIT}
        )
    project({"lm/test_runs.py": RUNS})
    assert pytester.runpytest("lm").ret == 0
    folder = pytester.path / "reports/latest"
    assert says(folder).startswith("## PASS: 0 of 2 tests failed, 1 skipped")
    (run,) = folder.glob("lm.test_runs.test_runs")
    for name in ("summary.md", "report.html", "junit.xml"):
        text = (run / name).read_text()
        assert "python -c pass" in text and "lm/chaos-profile.toml" in text, name
    result = pytester.runpytest()
    assert result.ret == 1
    result.stdout.fnmatch_lines(["the trainer was not tested*vision/*"])
    result.stdout.no_fnmatch_line("the trainer was not tested*lm/*")


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ("chaos.run(Job(), RcclHang(at_step=1))", 1),
        ("chaos.skip('it is for GPUs')", 1),
        ("pytest.skip('not today')", 0),
    ],
)
def test_only_the_user_s_own_skips_leave_pytest_green(pytester, project, body, status):
    project(
        {"test_it.py": f"import pytest\nfrom trainquake import Job, RcclHang\ndef test_it(chaos): {body}"}
    )
    result = pytester.runpytest()
    result.assert_outcomes(skipped=1)
    assert result.ret == status and says(pytester.path / "reports/latest").startswith("## INCONCLUSIVE")


@pytest.mark.slow
def test_a_misfit_that_shows_only_once_the_job_has_started_fails_pytest_too(pytester, project):
    shutil.copy(JOBS / "trainer.py", pytester.path)
    test = (
        "from trainquake import Job\ndef test_it(chaos): chaos.run(Job(replicas=1, sync='diloco', steps=5))"
    )
    project({"chaos-profile.toml": '[job]\ncommand = ["python", "trainer.py"]', "test_it.py": test})
    result = pytester.runpytest()
    result.stdout.fnmatch_lines(["  1 test skipped: *is diloco, and the command trains with ddp*"])
    assert result.ret == 1


@pytest.mark.parametrize(
    ("files", "options", "said"),
    [
        ({"suites/test_it.py": f"import missing\n{ASKS}"}, ["suites"], "No module named 'missing'"),
        ({"unit/test_unit.py": "syntax error"}, [], "1 error during collection"),
        ({"suites/conftest.py": "raise KeyError('lr')"}, ["suites"], "could not start: KeyError: 'lr'"),
        ({"suites/test_it.py": f"import pytest\npytest.importorskip('no')\n{ASKS}"}, [], "1 skipped"),
        ({"suites/test_it.py": f"{ASKS}raise KeyboardInterrupt"}, ["suites"], "stopped early"),
        ({"suites/test_a.py": "import pytest\ndef test_a(): pytest.exit('bye', 0)"}, [], "1 not run"),
        ({"suites/test_a.py": "def test_a(): assert False"}, ["-x"], "stopping after 1 failures"),
        ({}, ["suites", "-k", "typo"], "no test was selected"),
        ({}, ["suites", "-k", "and and"], "Wrong expression"),
        ({}, ["suitez"], "not found: suitez"),
        ({}, ["suites", "--chaos-sed=1"], "--chaos-sed"),
        ({}, ["suites", "--chaos-seed=one"], "invalid int value"),
        pytest.param({}, ["suites", "-k", "typo", "-n", "1"], "no test was selected", marks=pytest.mark.slow),
    ],
)
def test_an_invocation_that_ends_early_replaces_the_last_verdict(
    pytester, project, latest, files, options, said
):
    project(files)
    pytester.runpytest(*options, no_reraise_ctrlc=True)
    assert not says(latest).startswith("## PASS") and said in says(latest)


@pytest.mark.parametrize(
    ("files", "options"),
    [
        ({}, ["unit"]),
        ({}, ["-m", "not chaos"]),
        ({}, ["-k", "test_unit"]),
        ({}, ["unit", "-k", "typo"]),
        ({}, ["unit", "--no-such-option"]),
        ({"unit/test_other.py": "syntax error"}, ["unit"]),
        (
            {"unit/test_other.py": "import pytest\npytest.importorskip('no')", "conftest.py": "# chaos"},
            ["unit"],
        ),
        ({"suites/test_it.py": f"import missing\n{ASKS}"}, ["--collect-only"]),
        *(
            ({}, [option])
            for option in ("--collect-only", "--setup-plan", "--fixtures", "--markers", "--help")
        ),
        pytest.param({}, ["unit", "-n", "1"], marks=pytest.mark.slow),
    ],
)
def test_an_invocation_of_no_chaos_test_leaves_the_reports_alone(pytester, project, latest, files, options):
    project(files)
    pytester.runpytest(*options).stdout.no_fnmatch_line("*trainquake profile*")
    assert os.readlink(latest) == OLD and sorted(os.listdir(latest.parent)) == ["latest", OLD]


def test_the_first_invocation_reports_too_and_only_of_chaos_tests(pytester, project):
    project(
        {"lm/chaos-profile.toml": profile("lm"), "lm/test_unit.py": UNIT, "test_other.py": "syntax error"}
    )
    assert pytester.runpytest("lm").ret == 0 and pytester.runpytest().ret == 2
    assert not (pytester.path / "reports").exists()
    project({"lm/test_it.py": f"from trainquake import Jbo\n{ASKS}"})
    pytester.runpytest()
    assert "cannot import name 'Jbo'" in says(pytester.path / "reports/latest")


def test_a_test_that_asks_for_the_fixture_as_it_runs_is_reported(pytester, project, latest):
    project({"unit/test_late.py": "def test_late(request):\n    assert not request.getfixturevalue('chaos')"})
    pytester.runpytest("unit")
    assert says(latest).startswith("## FAIL: 1 of 1 test failed")


def test_a_latest_that_is_somebody_s_file_is_kept(pytester, project):
    project({"reports/latest": "mine", "test_it.py": ASKS})
    assert pytester.runpytest().ret == 0
    assert (pytester.path / "reports/latest").read_text() == "mine"


def test_a_latest_that_has_become_a_copy_is_moved_aside(pytester, project):
    copy = {f"reports/latest/{name}": "PASS" for name in ("summary.md", "junit.xml", "report.html")}
    project(copy | {"test_it.py": "def test_it(chaos): assert False"})
    assert pytester.runpytest().ret == 1
    assert (pytester.path / "reports/latest/summary.md").read_text().startswith("## FAIL")
    assert [path.read_text() for path in pytester.path.glob("reports/latest-*/summary.md")] == ["PASS"]


WAITS = "import pathlib, time; pathlib.Path('waiting').touch(); time.sleep(60)"
IN_A_TEST = {"suites/test_later.py": f"def test_waits(chaos): {WAITS}\ndef test_last(chaos): pass"}
PROGRESS = "0 of 3 tests failed, 1 passed, 1 running, 1 not run; pytest is still running, or was killed"


@pytest.mark.parametrize(
    ("files", "options", "number", "said"),
    [
        ({"suites/conftest.py": WAITS}, [], signal.SIGKILL, "has not finished collecting"),
        ({"suites/test_slow.py": WAITS}, [], signal.SIGTERM, "has not finished collecting"),
        (IN_A_TEST, [], signal.SIGKILL, PROGRESS),
        pytest.param(IN_A_TEST, ["-n", "1"], signal.SIGTERM, PROGRESS, marks=pytest.mark.slow),
    ],
    ids=["conftest", "collection", "test", "xdist"],
)
def test_a_killed_pytest_leaves_reports_that_say_how_far_it_came(
    pytester, project, latest, files, options, number, said
):
    project(files)
    process = subprocess.Popen([sys.executable, "-m", "pytest", "suites", *options], start_new_session=True)
    try:
        eventually((pytester.path / "waiting").exists)
        # A worker does not wait for the controller to write.
        eventually(lambda: not options or said in (latest / "summary.md").read_text())
    finally:
        os.killpg(process.pid, number)
        process.wait()
    assert says(latest).startswith("## INCONCLUSIVE") and said in says(latest)
    assert len(os.listdir(latest.parent)) == 3


def test_a_resume_is_in_every_report_of_its_invocation(pytester, project):
    project({"test_it.py": "def test_it(chaos):\n    chaos.resume('python -c exit(7) {run_dir}')"})
    pytester.runpytest().assert_outcomes(failed=1)
    folder = pytester.path / "reports/latest"
    assert "trainer: python -c 'exit(7)'" in says(folder) and "tiny-llama" not in says(folder)
    assert etree.parse(folder / "junit.xml").xpath("//testcase[error]/@name") == ["resume"]
    (link,) = set(html.parse(folder / "report.html").xpath("//a/@href"))
    assert (folder / link).is_file()


@pytest.mark.slow
def test_a_worker_s_crash_and_its_collection_errors_are_reported(pytester, project, latest):
    project({"suites/test_dies.py": "import os\ndef test_dies(chaos): os._exit(1)"})
    pytester.runpytest("suites", "-n", "1")
    assert says(latest).startswith("## FAIL: 1 of 2 tests failed") and "crashed" in says(latest)
    project({"suites/test_dies.py": f"import missing\n{ASKS}"})
    pytester.runpytest("suites/test_dies.py", "-n", "2")
    assert says(latest).startswith("## FAIL") and "No module named 'missing'" in says(latest)
    assert len(os.listdir(latest.parent)) == 4


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["0", "2"])
def test_a_broken_cluster_stops_the_night_early(pytester, project, workers):
    tests = RUNS.replace("xfail(strict=True)", "parametrize('n', range(9))").replace("(chaos)", "(chaos, n)")
    project({"chaos-profile.toml": profile("exit(3)"), "test_it.py": tests})
    done = pytester.runpytest_subprocess("--chaos-max-dead-jobs=2", "-n", workers, "--maxschedchunk=1")
    assert done.ret != 0 and 2 <= done.parseoutcomes()["failed"] < 9
    summary = says(pytester.path / "reports/latest")
    assert "FAIL" in summary and "no job committed a step in" in summary
