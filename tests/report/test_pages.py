"""The pages in real Chromium, and the other reports in their own parsers."""

import itertools
import json
import shutil
import sys
from collections import defaultdict

import msgspec
import pytest
from markdown_it import MarkdownIt
from playwright.sync_api import sync_playwright

from histories import Model
from support import ROOT, cli
from trainquake.history import events as ev
from trainquake.history.store import write_json
from trainquake.judge.facts import HostResult
from trainquake.report import html, markdown, trace
from trainquake.report.invocation import Invocation, JudgedResume, JudgedRun, Project
from trainquake.report.invocation import TestRecord as Record

sys.path.append(str(ROOT / "benchmarks"))
from generated import generate

HOSTILE = (
    '</pre></title></svg><script>document.title="owned"</script><img src=x onerror=alert(1)> |'
    " `a` [b](http://c) @d \x1b[31m\x00"
)
#: What Jenkins serves reports with.
JENKINS = "sandbox allow-same-origin; default-src 'none'; img-src 'self'; style-src 'self';"


def healthy(recovery=1.0):
    return Model().train(30).kill(2).wait(recovery).train(5).start(2).train(30).end()


def failing():
    model = Model().train(30).kill(2)
    model.add(ev.Crashed, 1, error=f"AssertionError in a.py:1: {HOSTILE}", traceback=f"Traceback\n{HOSTILE}")
    return model.die(1, code=1).train(10).start(1).start(2).train(20).end()


@pytest.fixture(scope="module")
def browser():
    if (program := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        pytest.skip("there is no chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def show(browser):
    """Serves one page, and fails the test if that asks for anything else or a script of it goes wrong."""
    wrong, contexts = [], []

    def open_page(text, policy="", **options):
        def serve(route):
            if route.request.url != "http://report.invalid/":
                wrong.append(route.request.url)
            route.fulfill(
                body=text,
                headers={"content-type": "text/html; charset=utf-8", "content-security-policy": policy},
            )

        contexts.append(browser.new_context(viewport={"width": 1200, "height": 900}, **options))
        page = contexts[-1].new_page()
        page.route("**/*", serve)
        page.on("pageerror", lambda error: wrong.append(error))
        page.goto("http://report.invalid/")
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not wrong


def page_of(model):
    return html.run_page(model.timeline(), model.result())


@pytest.mark.parametrize("policy", ["", JENKINS], ids=["plain", "jenkins"])
def test_a_failure_is_told_on_the_first_screen_and_its_text_stays_text(show, policy):
    page = show(page_of(failing()), policy)
    lead = page.locator("#lead")
    assert "replica 1 crashed at step 31" in lead.inner_text() and "<script>" in lead.inner_text()
    assert lead.bounding_box()["y"] < 200 and page.title().startswith("fail")
    assert page.locator("img").count() == 0 and page.locator("script").count() == 1
    for part in (
        "#lanes",
        "#participants",
        "#throughput",
        "#loss .band",
        "#percentiles",
        ".waterfall rect",
        "#goodput",
        "#deaths pre",
    ):
        assert page.locator(part).first.is_visible(), part
    assert [
        page.locator(f"#lanes {each}").count() for each in (".lane", ".death", ".transfer", ".quorum")
    ] == [4, 1, 2, 3]
    # One time axis: the failure's line is at one place in every chart.
    assert len({round(line.bounding_box()["x"]) for line in page.locator(".symptom").all()}) == 1


@pytest.mark.slow
def test_light_and_dark(show):
    for scheme, dark in (("light", False), ("dark", True)):
        page = show(page_of(healthy()), color_scheme=scheme)
        paper, ink = (
            int(page.evaluate(f"getComputedStyle(document.body).{name}")[4:].partition(",")[0])
            for name in ("backgroundColor", "color")
        )
        assert (paper < 60 and ink > 190) if dark else (paper > 190 and ink < 60)


def test_zoom_and_hover(show):
    page = show(page_of(healthy()))
    bar, lanes = page.locator("#lanes rect.restart").first, page.locator("#lanes").bounding_box()
    before = bar.bounding_box()
    bar.hover()
    assert "restart: " in page.locator("#tip").inner_text()
    page.mouse.move(before["x"] - 20, lanes["y"] + 5)
    page.mouse.down()
    page.mouse.move(before["x"] + before["width"] + 20, lanes["y"] + 5)
    page.mouse.up()
    assert bar.bounding_box()["width"] > 3 * before["width"]
    page.mouse.dblclick(lanes["x"] + 300, lanes["y"] + 5)
    assert bar.bounding_box() == pytest.approx(before)


@pytest.mark.slow
def test_32_replicas_and_500_faults_stay_readable(show, tmp_path):
    generate(tmp_path / "run", ranks=1, steps=4000, faults=500)
    assert cli("report", tmp_path / "run").returncode == 0
    text = (tmp_path / "run/report.html").read_text()
    page = show(text)
    assert len(text) < 5e6 and page.evaluate("document.documentElement.scrollHeight") < 4000
    assert page.evaluate("document.documentElement.scrollWidth") <= 1200
    labels = [label.bounding_box() for label in page.locator("#lanes > text").all()]
    assert len(labels) == 34 and all(
        a["y"] + a["height"] <= b["y"] + 1 for a, b in itertools.pairwise(labels)
    )


def records():
    project = Project(f"``` {HOSTILE}", f"\n```\n{HOSTILE}", has_command=True)
    resume = JudgedResume(folder="c", command=[HOSTILE], verdict="fail", summary=HOSTILE, details=HOSTILE)
    return [
        Record("test_good", "passed", runs=[JudgedRun("a", healthy().result(), [])], project=project),
        Record("test_resume", "failed", HOSTILE, resumes=[resume], project=project),
        Record(HOSTILE, "failed", HOSTILE, [JudgedRun("b", failing().result(), [])]),
    ]


def test_the_invocation_s_matrix_has_the_worst_verdict_of_each_fault_and_check(show):
    page = show(html.invocation_page(Invocation(records(), HOSTILE)))
    head, row = (
        [cell.inner_text() for cell in line.locator("th, td").all()]
        for line in page.locator("#matrix tr").all()
    )
    cells = dict(zip(head, row, strict=True))
    assert (cells["Fault"], cells["blast-radius"], cells["peer-heal"]) == ("kill", "fail 1/2", "pass 2/2")
    assert page.locator("img, script").count() == 0
    assert "<script>" in page.inner_text("#tested") and "resume: fail" in page.inner_text("#tests")


def test_markdown_has_no_markup_but_its_own():
    result = msgspec.structs.replace(failing().result(), name=HOSTILE, repeat=f"x ``` {HOSTILE}")
    for text in (markdown.for_run(result), markdown.for_invocation(Invocation(records(), HOSTILE))):
        tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(text)
        assert {child.type for token in tokens for child in token.children or ()} == {"text"}
        assert "html_block" not in {token.type for token in tokens}
        assert any(
            "<img src=x onerror=alert(1)> | `a`" in child.content
            for token in tokens
            for child in token.children or ()
        )
        assert text.startswith("## FAIL") and "\x1b" not in text and "\x00" not in text


def test_the_trace_has_each_step_and_no_overlapping_slices():
    events, threads = json.loads(trace.for_run(failing().timeline()))["traceEvents"], defaultdict(list)
    for event in (event for event in events if event["ph"] == "X"):
        threads[event["pid"], event["tid"]].append((event["ts"], event["ts"] + event["dur"]))
    for slices in threads.values():
        assert all(0 <= a[0] <= a[1] <= b[0] for a, b in itertools.pairwise(slices))
    names = [event["name"] for event in events]
    assert names.count("step 20") == 3 and "kill(replica:2) at step 31" in names and "participants" in names


def nights(*recoveries, torch=()):
    results = []
    for night, recovery in enumerate(recoveries):
        hosts = [HostResult("host-0", 0, [], {"torch": "2.14" if night in torch else "2.13"})]
        result = healthy(recovery).result()
        results.append(
            msgspec.structs.replace(result, started=f"2026-01-{night + 1:02}T00:00:00+00:00", hosts=hosts)
        )
    return results


@pytest.mark.slow
def test_compare_plots_the_nights_names_what_changed_and_exits_1(show, tmp_path):
    for night, result in enumerate(nights(1.0, 1.2, 0.9, 6.0, torch=[3])):
        (folder := tmp_path / "nights" / str(night)).mkdir(parents=True)
        (folder / "plan.json").touch()
        write_json(folder / "result.json", result)
    done = cli("compare", tmp_path / "nights", "--out", tmp_path / "out")
    assert done.returncode == 1 and "torch 2.13 → 2.14" in done.stdout
    page = show((tmp_path / "out/report.html").read_text())
    assert page.locator(".trend circle").count() == 28 and "torch 2.13 → 2.14" in page.inner_text("body")
    assert (
        cli(
            "compare", *(tmp_path / "nights" / night for night in "012"), "--out", tmp_path / "fine"
        ).returncode
        == 0
    )
    assert cli("compare", tmp_path / "nights/0").returncode == 2


def began_again():
    """The survivors crash too, and stay down for 2 s."""
    model = Model().train(30).kill(2).die(0, code=1).die(1, code=1).wait(2)
    return model.start(0).start(1).start(2).train(20)


def test_a_crashed_replica_is_drawn_as_down_and_the_steps_before_a_restart_are_drawn(show):
    page = show(page_of(began_again().end()))
    down = page.locator("#lanes rect.down")
    assert down.count() == 2
    down.first.hover()
    assert "down for 2 s" in page.locator("#tip").inner_text()
    for chart in ("#loss", "#participants", "#throughput"):
        before = page.locator(f"{chart} .discarded").bounding_box()
        assert before["width"] > 200 and before["x"] < down.first.bounding_box()["x"] - 200, chart


def test_held_out_losses_above_the_training_loss_keep_their_heights(show):
    model = Model()
    for loss in (40.0, 30.0, 20.0):
        model.train(10).add(ev.HeldOut, 0, loss=loss)
    dots = show(page_of(model.end()), JENKINS).locator("#loss path:has(title)")
    first, second, third = (each.bounding_box()["y"] for each in dots.all())
    assert second - first == pytest.approx(third - second, abs=1) and second - first > 30


def test_one_cause_is_told_once(show):
    model = Model().end("start-failed")
    rows = show(page_of(model)).locator("#checks tr")
    assert rows.count() == 1 and "faults-landed" in rows.inner_text() and "peer-heal" in rows.inner_text()
    assert markdown.for_run(model.result()).count("| inconclusive |") == 1


def test_stacks_saves_and_state_differences_are_shown_and_stay_text(show):
    model = Model(max_stall=1).train(10)
    model.add(ev.Layout, 0, id=1, parts=())
    model.add(ev.Saved, 0, step=10, file="ck-N.pt", path="/x/ck-10.pt", seconds=0.05, held=ev.Held(1, ""))
    model.train(5)
    model.events[-1].state = ev.State("other", "o15", model.events[-1].state.learning_rates)
    model.wait(5).add(ev.StacksWanted, number=0)
    model.add(
        ev.Stacks, 1, number=0, state="holds-gil", frames=(ev.Frame("/x/train.py", 7, "load", HOSTILE),)
    )
    for replica in (0, 2):
        frames = (ev.Frame("/x/torchft/manager.py", 9, "wait_quorum"), ev.Frame("/x/train.py", 20, "main"))
        model.add(ev.Stacks, replica, number=0, state="running", frames=frames)
    page = show(page_of(model.end("stalled")))
    assert "wait for replica 1 holding the GIL at train.py:7" in page.locator(".advice").inner_text()
    assert [each.inner_text().partition(":")[0] for each in page.locator(".stack summary").all()] == [
        "replica 1",
        "replica 0, replica 2",
    ]
    assert "<script>" in page.locator(".stack pre").first.inner_text() and not page.locator("img").count()
    assert "ck-10.pt" in page.locator("#saves").inner_text() and page.locator("#lanes rect.save").count() == 1
    assert "replica 2 differs" in page.locator("#differences").inner_text()
