"""Lists the files that may be shared: those that trainquake wrote itself, with the secrets taken out."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from trainquake.history import store
from trainquake.report import html, invocation, junit, markdown, trace

_FILES = (
    *(html.FILE, junit.FILE, markdown.FILE, trace.FILE, invocation.FILE, "search.json"),
    *(store.RESULT, store.PLAN, store.HISTORY, store.BASELINE, store.REPLAY, store.REFERENCES, store.BUDGETS),
    *(store.PLUGIN_CHECKS, store.TEST_FAILURE),
)
#: The folders of a run that have files of ours, and how those files' names end.
_FILES_INSIDE = {store.LOGS: (".log",), "findings": (".toml", ".md")}
#: Where a run and `resume` keep further runs. Any other folder of theirs may be the job's.
_RUNS_INSIDE = ("baselines", "tries")


def shareable_files(folder: Path) -> Iterator[Path]:
    """Of a run, of a command or a pytest invocation, or of a folder that has any of those."""
    # Not by its result, which a command that was killed does not have.
    has_a_job = (folder / store.HISTORY).is_file() or (folder / "tries").is_dir()
    # `search` and `tune` have runs/.
    is_ours = has_a_job or (folder / "runs").is_dir() or folder.resolve().name.startswith("pytest-")
    if is_ours:
        yield from (path for path in _files(folder) if path.name in _FILES)
    for inner in _folders(folder):
        if is_ours and inner.name in _FILES_INSIDE:
            yield from (path for path in _files(inner) if path.suffix in _FILES_INSIDE[inner.name])
        elif not has_a_job or inner.name in _RUNS_INSIDE:
            yield from shareable_files(inner)


def _files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_file() and not path.is_symlink())


def _folders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and not path.is_symlink())
