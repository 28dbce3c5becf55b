"""The pytest plugin, in a project of its own."""

import pytest
from lxml import etree, html

import trainquake

# A job that ends at once is inconclusive, and takes a second to be so.
PROJECT = """
import pytest
from trainquake import Job, Kill
from trainquake import Scenario
from trainquake.runs.judging import check_names
from trainquake.scenario.plan import make_plan

JOB = Job(command=["python", "-c", "pass"], replicas=1)
ALL = check_names(make_plan(Scenario()))

def test_unasserted(chaos):
    chaos.run(JOB, Kill(at_step=1))

def test_declared(chaos):
    run = chaos.run(JOB)
    for name in ALL:
        run.assert_inconclusive(name, match="without using torchft")

@pytest.mark.chaos_expect(inconclusive=ALL)
@pytest.mark.chaos(seed=5)
def test_marked(chaos):
    run = chaos.run(JOB)
    assert (run.result.seed, run.timeline.plan.expect.max_stall) == (5, 77)

@pytest.mark.chaos_expect(inconclusive=ALL[1:])
def test_partly_declared(chaos):
    chaos.run(JOB)

def test_bad_input(chaos):
    chaos.run(Job(replicas=2), Kill(target="replica:9", at_step=1))

@pytest.fixture
def late(chaos):
    yield
    chaos.run(JOB)

def test_run_in_teardown(late):
    pass

def test_unrelated():
    pass
"""


@pytest.mark.parametrize("workers", [pytest.param([], marks=pytest.mark.soak), ["-n", "2"]])
def test_only_declared_outcomes_are_green_and_one_report_has_them_all(pytester, workers):
    pytester.makepyfile(test_mine=PROJECT)
    result = pytester.runpytest_subprocess("-m", "chaos", "--chaos-set", "expect.max_stall=77", *workers)
    result.assert_outcomes(passed=3, failed=3, errors=1)
    result.stdout.fnmatch_lines_random(
        [
            "*report: *test_mine.test_unasserted/report.html",
            "*repeat: pytest test_mine.py::test_unasserted --chaos-set=expect.max_stall=77",
            "*there is no replica 9 of 2*",
            "*/reports/pytest-*/report.html",
        ]
    )
    latest = pytester.path / "reports" / "latest"
    page = html.parse(latest / "report.html").getroot()
    assert page.xpath("string(//h1)").startswith("FAIL")
    assert [(latest / link).is_file() for link in set(page.xpath("//a/@href"))] == [True] * 5
    suites = etree.parse(latest / "junit.xml").getroot()
    red = {suite.get("name").partition("::")[2] for suite in suites if suite.xpath(".//failure | .//error")}
    assert red == {"test_unasserted", "test_partly_declared", "test_bad_input", "test_run_in_teardown"}


def test_other_projects_are_left_alone(pytester):
    pytester.makepyfile(
        """
        import sys, pytest

        @pytest.fixture
        def chaos():
            return "theirs"

        def test_theirs(chaos, request):
            assert chaos == "theirs"
            assert not list(request.node.iter_markers())
            assert not {"torch", "pydantic", "rich", "trainquake.controller"} & set(sys.modules)
        """
    )
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=1)
    result.stdout.no_fnmatch_line("*trainquake reports*")
    assert not (pytester.path / "reports").exists()


def test_the_controller_never_imports_torch(pytester):
    pytester.makepyfile("import sys, trainquake.cli\ndef test_it(chaos): assert 'torch' not in sys.modules")
    pytester.runpytest_subprocess().assert_outcomes(passed=1)


def test_a_mistyped_key_shows_no_secret_of_the_job(pytester):
    pytester.makepyfile(
        """
        from trainquake import Job, Kill

        ENV = {"HF_TOKEN": "hf_" + "hidden"}

        def test_key(chaos): chaos.run(Job(env=ENV, replicsa=2))
        def test_type(chaos): chaos.run(Job(env=list(ENV.values())))
        def test_plan(chaos): chaos.run(Job(env=ENV), Kill(target="replica:9", at_step=1))
        """
    )
    result = pytester.runpytest_subprocess("--junitxml=own.xml")
    result.assert_outcomes(failed=3)
    files = [path for path in pytester.path.rglob("*") if path.suffix in (".xml", ".html", ".md")]
    assert not any(
        "hf_hidden" in text for text in (result.stdout.str(), *(each.read_text() for each in files))
    )


@pytest.mark.slow
def test_a_run_s_own_reports_fail_if_its_test_does_and_an_expected_failure_hides_no_other(pytester):
    pytester.makepyfile(
        """
        from trainquake import Expect, Job, Kill

        JOB = Job(replicas=2, steps=20, restart_delay=3, options={"layers": 1, "pause": "20ms"})

        def test_mine(chaos):
            run = chaos.run(JOB, expect=Expect(skip=["loss-parity"]))
            assert run.steps == 999, "too few steps"

        def test_expected(chaos):
            # Below the delay, and far above a round that the survivor may miss.
            expect = Expect(max_recovery=2, min_loss_drop=0.99)
            chaos.run(JOB, Kill(at_step=3), expect=expect).assert_fails("recovery-time")
        """
    )
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(failed=2)
    result.stdout.fnmatch_lines(["*loss-parity: fail: *min_loss_drop is 99.0%*"])
    (folder,) = (pytester.path / "reports/latest").glob("*test_mine")
    assert (folder / "summary.md").read_text().startswith("## FAIL")
    assert "too few steps" in html.parse(folder / "report.html").getroot().xpath("string(//*[@id='lead'])")
    assert etree.parse(folder / "junit.xml").xpath("//testcase[failure]/@name") == ["test"]
    assert trainquake.open_run(folder).verdict == "fail"
