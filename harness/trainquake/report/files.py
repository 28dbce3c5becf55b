"""Writes all the reports of a run, or of a pytest invocation."""

from pathlib import Path

from trainquake.history import store
from trainquake.history.timeline import Timeline, without_collections
from trainquake.judge.result import Result
from trainquake.report import html, invocation, junit, markdown, trace


def write_reports(folder: Path, run: Timeline, result: Result) -> None:
    with without_collections():
        store.write_json(folder / store.RESULT, result)
        store.write_file(folder / junit.FILE, junit.for_run(result))
        store.write_file(folder / markdown.FILE, markdown.for_run(result))
        store.write_file(folder / trace.FILE, trace.for_run(run))
        store.write_file(folder / html.FILE, html.run_page(run, result))


def write_invocation_reports(folder: Path, whole: invocation.Invocation) -> None:
    store.write_json(folder / invocation.FILE, whole.stored())
    store.write_file(folder / junit.FILE, junit.for_invocation(whole))
    store.write_file(folder / html.FILE, html.invocation_page(whole))
    store.write_file(folder / markdown.FILE, markdown.for_invocation(whole))
