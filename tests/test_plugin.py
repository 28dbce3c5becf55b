"""The pytest plugin, in a project of its own."""

import pytest
from lxml import etree, html

# A job that ends at once is inconclusive, and takes a second to be so.
PROJECT = """
import pytest
from trainquake import Job, Kill
from trainquake.checks import CHECKS

JOB = Job(command=["python", "-c", "pass"], replicas=1)
ALL = list(CHECKS)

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
    assert (run._result.seed, run._timeline.plan.expect.max_stall) == (5, 77)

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
            assert not {"torch", "pydantic", "rich", "trainquake.runner"} & set(sys.modules)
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
