"""The pytest plugin. It loads in every project's pytest, so it does nothing until a test asks for `chaos`."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from trainquake.pytest_plugin.reporting import Reporter

if TYPE_CHECKING:
    from trainquake.pytest_plugin.fixture import Chaos

_FOLDER = pytest.StashKey[Path]()
_CHAOS = pytest.StashKey["Chaos"]()


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("chaos", "chaos testing with trainquake").addoption
    add(
        "--chaos-out",
        metavar="DIR",
        help="where each invocation gets its folder of reports (default: reports)",
    )
    add("--chaos-backend", metavar="NAME", help="where jobs run (default: local)")
    add("--chaos-cluster", metavar="FILE", help="a profile: backend, job defaults and budgets")
    add("--chaos-seed", metavar="N", type=int, help="replaces every scenario's seed")
    add("--chaos-time-scale", metavar="X", type=float, help="divides fault schedules and job durations")
    add(
        "--chaos-set",
        metavar="KEY=VALUE",
        action="append",
        default=[],
        help="changes a key of every scenario",
    )
    add(
        "--chaos-verbose",
        action="store_true",
        help="keep the controller's and the agents' logs in each run's folder",
    )
    parser.addini("chaos_cluster", "the profile to use when there is no --chaos-cluster")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "chaos(seed=, time_scale=): a test that uses the chaos fixture")
    config.addinivalue_line(
        "markers", "chaos_expect(fail=[], inconclusive=[]): checks that must end that way"
    )
    if config.getoption("chaos_verbose"):
        logging.getLogger("trainquake").setLevel(logging.DEBUG)
    if hasattr(config, "workerinput"):
        config.stash[_FOLDER] = Path(config.workerinput["chaos_folder"])
        return
    out = config.getoption("chaos_out")
    parent = config.invocation_params.dir / out if out else config.rootpath / "reports"
    config.stash[_FOLDER] = parent / f"pytest-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    config.pluginmanager.register(Reporter(config, config.stash[_FOLDER]))


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    node.workerinput["chaos_folder"] = str(node.config.stash[_FOLDER])


def pytest_itemcollected(item: pytest.Item) -> None:
    if _uses_our_fixture(item) and not item.get_closest_marker("chaos"):
        item.add_marker("chaos")


def _uses_our_fixture(item: pytest.Item) -> bool:
    # Another project may have a fixture of the same name.
    definitions = getattr(getattr(item, "_fixtureinfo", None), "name2fixturedefs", {}).get("chaos", ())
    if not definitions or definitions[0].func.__module__ != __name__:
        return False
    return len(definitions) == 1 or "chaos" in definitions[-1].argnames


@pytest.fixture
def chaos(request: pytest.FixtureRequest) -> Chaos:
    """Runs jobs under faults: `chaos.run(Job(...), Kill(...))`, or `chaos.run("scenario.toml")`."""
    from trainquake.pytest_plugin.fixture import Chaos

    made = request.node.stash[_CHAOS] = Chaos(request.node, request.config.stash[_FOLDER])
    return made


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    __tracebackhide__ = True
    yield
    if _CHAOS in item.stash:
        item.stash[_CHAOS]._fail_unless_declared()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Item) -> Generator[None, None, None]:
    __tracebackhide__ = True
    yield
    if _CHAOS in item.stash:
        item.stash[_CHAOS]._fail_unless_declared(late=True)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if _CHAOS in item.stash and (report.failed or hasattr(report, "wasxfail")):
        item.stash[_CHAOS]._excuse()
    if _CHAOS in item.stash and report.failed:
        crash = getattr(report.longrepr, "reprcrash", None)
        item.stash[_CHAOS]._note_failure(crash.message if crash else report.longreprtext)
    if _CHAOS in item.stash or _uses_our_fixture(item):
        # xdist carries a report's attributes from the worker.
        report.chaos_runs = item.stash[_CHAOS]._judged() if _CHAOS in item.stash else []  # type: ignore[attr-defined]
    return report
