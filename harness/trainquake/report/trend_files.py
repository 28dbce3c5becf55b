"""The output of `trainquake compare`. It replaces its own earlier files, and no others."""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainquake.errors import BadInput
from trainquake.history import store
from trainquake.history.events import FORMAT
from trainquake.report import html, markdown
from trainquake.report.trends import accepted, kept
from trainquake.report.trends.comparison import Comparison
from trainquake.report.trends.series import Series

JSON = "trends.json"
#: How each file begins.
_BEGINNINGS = {
    kept.FILE: f'{{"note":"{kept.MARK}"',
    JSON: f'{{\n "note": "{kept.MARK}"',
    markdown.FILE: f"<!-- {kept.MARK} -->",
    html.FILE: f"<!-- {kept.MARK} -->",
}


def is_output(folder: Path) -> bool:
    return _is_ours(folder / kept.FILE)


def _is_ours(path: Path) -> bool:
    beginning = _BEGINNINGS[path.name].encode()
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(beginning)) == beginning


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """A new folder, an empty one or an earlier output. Another `compare` waits its turn."""
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.callback(os.close, handle := os.open(folder, os.O_RDONLY))
        except OSError as error:
            problem = "is a file" if folder.is_file() else f"cannot be used: {error.strerror}"
            raise BadInput(f"{problem}; choose another folder", str(folder)) from None
        # Not every network file system can lock a folder.
        with contextlib.suppress(OSError):
            fcntl.flock(handle, fcntl.LOCK_EX)
        present = [folder / name for name in _BEGINNINGS if os.path.lexists(folder / name)]
        if foreign := next((path for path in present if not _is_ours(path)), None):
            problem = "is not as trainquake compare wrote it, so it is not replaced"
            raise BadInput(f"{problem}; move it away, or choose another folder", str(foreign))
        if not present and any(path.name != accepted.FILE for path in folder.iterdir()):
            problem = "is not empty, and is no earlier output of trainquake compare"
            raise BadInput(f"{problem}; choose a new folder", str(folder))
        yield


def write_comparison(folder: Path, comparison: Comparison) -> None:
    store.write_json(folder / JSON, _as_data(comparison))
    for name, text in (
        (markdown.FILE, markdown.for_comparison(comparison)),
        (html.FILE, html.comparison_page(comparison)),
    ):
        store.write_file(folder / name, f"{_BEGINNINGS[name]}\n{text}")


def _as_data(comparison: Comparison) -> dict[str, Any]:
    return {
        "note": kept.MARK,
        "format": FORMAT,
        "verdict": comparison.verdict,
        "summary": comparison.headline,
        "stopped": comparison.stopped,
        "regressions": comparison.regressions,
        "warnings": comparison.warnings,
        "tests": [_test(series) for series in comparison.series],
        "rivals": {
            name: [
                {"orchestrator": result.orchestrator, "verdict": result.verdict, "goodput": result.goodput}
                for result in results
            ]
            for name, results in comparison.rivals.items()
        },
    }


def _test(series: Series) -> dict[str, Any]:
    return {
        "name": series.name,
        "status": series.status,
        "nights": len(series.nights),
        "latest": series.nights[-1].started,
        "changed": series.changed_on(len(series.nights) - 1),
        "figures": {
            trend.measure.name: {
                "latest": trend.values[-1],
                "usual": trend.detector.usual if trend.judged else None,
                "limit": trend.detector.limit if trend.judged else None,
            }
            for trend in series.trends
        },
        "goodput": series.goodput[-1],
        "watch": list(series.suspicions),
        "accepted": [entry.model_dump(mode="json") for entry in series.accepted],
    }
