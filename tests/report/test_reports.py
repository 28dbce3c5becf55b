"""Run folders and the reports made from them."""

import json

import pytest
from lxml import etree, html

from histories import Model
from support import SHARED_DATA
from trainquake import BadInput, open_run
from trainquake.history import events as ev
from trainquake.history import store

HOSTILE = "<script>alert(1)</script> ]]> & \x00\x1b[31m\"'"


def stored(model, folder):
    timeline = model.timeline()
    store.write_json(folder / store.PLAN, timeline.plan.model_dump(mode="json") | {"name": HOSTILE})
    store.write_json(folder / store.BASELINE, timeline.baseline)
    writer = store.HistoryWriter(folder)
    for event in model.events:
        writer.append(event)
    writer.close()
    run = open_run(folder)
    run.write_reports()
    return run


@pytest.fixture
def failing(tmp_path):
    model = Model(skip=["peer-heal"]).train(10).kill(1).train(2).start(1).train(5)
    model.add(ev.Crashed, 0, error=HOSTILE, traceback=HOSTILE)
    return stored(model.die(0, code=1).train(5).end(), tmp_path)


@pytest.fixture
def passing(tmp_path):
    return stored(Model().train(10).kill(1).wait(2).start(1).train(5).end(), tmp_path)


def test_the_page_has_verdicts_lanes_and_charts_and_loads_nothing(failing):
    page = html.parse(failing.report).getroot()
    assert page.xpath("string(//h1)").startswith("FAIL <script>alert(1)</script>")
    assert not page.xpath("//script[contains(., 'alert(1)')] | //link | //*[@src]")
    assert page.xpath("//table[@id='checks']//td[2]/text()") == [
        check.verdict for check in failing.checks.values()
    ]
    lanes = page.xpath("//*[@class='lane']")
    assert page.xpath("//*[@id='lanes']/text/text()")[:4] == [
        "lighthouse",
        "replica 0",
        "replica 1",
        "replica 2",
    ]
    assert {"fault", "restart", "rejoin", "heal", "first-commit"} <= set(lanes[2].xpath("rect/@class"))
    assert lanes[1].xpath("path[@class='death']")
    assert page.xpath("//*[@id='loss']//polyline/@class") == ["baseline", "own"]
    assert page.xpath("//*[@id='participants']//polyline[@class='own']")


def test_junit_has_one_case_for_each_check(failing):
    cases = etree.parse(failing.folder / "junit.xml").findall(".//testcase")
    assert [case.get("name") for case in cases] == list(failing.checks)
    outcomes = {case.get("name"): case[0] for case in cases}
    assert (outcomes["blast-radius"].tag, outcomes["peer-heal"].tag) == ("failure", "skipped")
    assert "<script>alert(1)</script> ]]> &" in outcomes["blast-radius"].get("message")


def test_inconclusive_is_an_error_in_junit(tmp_path):
    run = stored(Model().train(20), tmp_path)
    assert int(etree.parse(run.folder / "junit.xml").getroot().get("errors")) >= 5


@pytest.mark.skipif(not SHARED_DATA.is_dir(), reason="the schema is not part of the project")
def test_junit_is_valid_for_ci_servers(failing):
    etree.XMLSchema(file=SHARED_DATA / "junit-10.xsd").assertValid(etree.parse(failing.folder / "junit.xml"))


@pytest.mark.parametrize(
    "damage",
    [
        lambda lines: lines[:-1],
        lambda lines: [*lines[:-1], lines[-1][:9]],
        lambda lines: lines[:40] + lines[41:],
        lambda lines: [*lines[:40], b"\xff{\n", *lines[41:]],
        lambda lines: [],
    ],
)
def test_a_damaged_history_is_read_and_is_inconclusive(passing, damage):
    assert passing.verdict == "pass"
    path = passing.folder / store.HISTORY
    path.write_bytes(b"".join(damage(path.read_bytes().splitlines(keepends=True))))
    damaged = open_run(passing.folder)
    damaged.write_reports()
    assert damaged.verdict == "inconclusive"


def test_a_newer_format_is_refused(passing):
    path = passing.folder / store.PLAN
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 2}))
    with pytest.raises(BadInput, match=r"has format 2.*upgrade"):
        open_run(passing.folder)


def test_a_tests_own_budget_goes_into_the_stored_verdict(passing):
    with pytest.raises(AssertionError, match=r"(?s)over the limit of 1 s.*report: "):
        passing.assert_recovery_time(within="1s")
    assert open_run(passing.folder).verdict == "fail"
    assert json.loads((passing.folder / "result.json").read_text())["verdict"] == "fail"
