"""The pytest plugin. It loads in every project's pytest, so it leaves alone those with no chaos test."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from trainquake.pytest_plugin import intent, selection
from trainquake.pytest_plugin.dead_jobs import DeadJobs
from trainquake.pytest_plugin.latest import InvocationFolder
from trainquake.pytest_plugin.profiles import make_way_for
from trainquake.pytest_plugin.reporting import Reporter
from trainquake.scenario.profile_search import KEY

if TYPE_CHECKING:
    from trainquake.pytest_plugin.fixture import Chaos

_FOLDER = pytest.StashKey[Path]()
_CHAOS = pytest.StashKey["Chaos"]()
_REPORTER = pytest.StashKey[Reporter]()


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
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
    add("--chaos-label", metavar="TEXT", default="", help="stored with each run, for trainquake compare")
    add(
        "--chaos-verbose",
        action="store_true",
        help="keep the controller's and the agents' logs in each run's folder",
    )
    add(
        "--chaos-max-dead-jobs",
        metavar="N",
        type=int,
        help="stop after N chaos tests in a row have failed with no step committed",
    )
    parser.addini(KEY, "the profile of those tests that have no nearer one")
    # This is a plug-in's first moment: a wrong option or a conftest.py may end pytest before the next hook.
    config = pluginmanager.get_plugin("pytestconfig")
    # xdist tells a worker that it is one only later.
    is_worker = "PYTEST_XDIST_WORKER" in os.environ and sys.argv[:1] == ["-c"]
    if (
        config
        and hasattr(config, "known_args_namespace")
        and not (is_worker or intent.is_only_looking(config))
    ):
        config.stash[_REPORTER] = Reporter(config)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "chaos(seed=, time_scale=): a test that uses the chaos fixture")
    config.addinivalue_line(
        "markers", "chaos_expect(fail=[], inconclusive=[]): checks that must end that way"
    )
    if config.getoption("chaos_verbose"):
        logging.getLogger("trainquake").setLevel(logging.DEBUG)
    if hasattr(config, "workerinput"):
        config.stash[_FOLDER] = Path(config.workerinput["chaos_folder"])
        if _REPORTER in config.stash:
            config.stash[_REPORTER].dismiss()
            del config.stash[_REPORTER]
    elif intent.is_only_looking(config):
        config.stash[_FOLDER] = InvocationFolder(intent.reports_folder(config)).path
    else:
        if _REPORTER not in config.stash:
            config.stash[_REPORTER] = Reporter(config)
        config.stash[_FOLDER] = config.stash[_REPORTER].folder.path
        config.pluginmanager.register(config.stash[_REPORTER])
        if (most := config.getoption("chaos_max_dead_jobs")) is not None:
            config.pluginmanager.register(DeadJobs(most))


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    node.workerinput["chaos_folder"] = str(node.config.stash[_FOLDER])


def pytest_itemcollected(item: pytest.Item) -> None:
    if selection.uses_our_fixture(item) and not item.get_closest_marker("chaos"):
        item.add_marker("chaos")


def pytest_collectstart(collector: pytest.Collector) -> None:
    if isinstance(collector, pytest.Module):
        make_way_for(collector)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session: pytest.Session) -> None:
    worker = getattr(session.config, "workerinput", {}).get("workerid")
    if not worker or intent.is_only_looking(session.config):
        return
    if selected := selection.select(filter(selection.uses_our_fixture, session.items)):
        selection.leave_for_the_controller(selected, session.config.stash[_FOLDER], worker)


@pytest.fixture
def chaos(request: pytest.FixtureRequest) -> Chaos:
    """Runs jobs under faults: `chaos.run(Job(...), Kill(...))`, or `chaos.run("scenario.toml")`."""
    from trainquake.pytest_plugin.fixture import Chaos

    if _REPORTER in request.config.stash:
        request.config.stash[_REPORTER].adopt(request.node)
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
    if _CHAOS in item.stash or selection.uses_our_fixture(item):
        from trainquake.pytest_plugin.secrets import hide_secrets

        hide_secrets(report)
    if _CHAOS in item.stash:
        # xdist carries a report's attributes from the worker.
        report.chaos = selection.select([item])[item.nodeid] | item.stash[_CHAOS]._judged()  # type: ignore[attr-defined]
    return report
