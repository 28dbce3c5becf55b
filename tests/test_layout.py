"""The package's shape. import-linter holds its layers, in `make lint`."""

import ast
import inspect
import os
import re
import subprocess
import sys
import typing
from collections import Counter

import trainquake
from support import ROOT
from trainquake.backends.boot import host_side_files
from trainquake.history.events import BY_TAG
from trainquake.host.protocol import EventType
from trainquake.host.protocol.connection import decode, encode
from trainquake.host.protocol.messages import RunOnHosts, Spawn
from trainquake.pytest_plugin.fixture import Chaos
from trainquake.strategies import fault_plans

PACKAGE = ROOT / "harness/trainquake"


def test_a_host_gets_one_package_and_needs_only_the_standard_library_for_it_and_for_a_plugin(tmp_path):
    files = host_side_files()
    assert {name for name in files if not name.startswith("trainquake/host/")} == {
        "sitecustomize.py",
        "trainquake/__init__.py",
    }
    for name, source in files.items():
        ast.parse(source, feature_version=(3, 10))
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(source)
    script = (
        "import runpy, sys, trainquake.host.agent.main, trainquake.host.adapters.torchft.hooks;"
        "import trainquake.host.probe.observer; trainquake.record(loss=1, mine=2);"
        "assert trainquake.__file__.startswith(sys.argv[1]); runpy.run_path(sys.argv[2])"
    )
    command = [sys.executable, "-S", "-c", script, tmp_path, ROOT / "examples/plugin/mine.py"]
    subprocess.run(command, env={**os.environ, "PYTHONPATH": tmp_path}, check=True)


def test_no_two_classes_have_one_name():
    names = Counter(
        name
        for path in PACKAGE.rglob("*.py")
        for name in re.findall(r"^class _?(\w+)", path.read_text(), re.M)
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_every_public_name_has_a_docstring_with_its_arguments():
    classes = (trainquake.Run, Chaos)
    members = [each for kind in classes for name, each in inspect.getmembers(kind) if name[0] != "_"]
    named = [getattr(trainquake, name) for name in trainquake.__all__ if name != "Seconds"]
    for each in (*named, fault_plans, *members):
        text = each.__doc__
        assert text, each
        arguments = getattr(each, "model_fields", None) or getattr(each, "__dataclass_fields__", ())
        if inspect.isfunction(each):
            arguments = inspect.signature(each).parameters
        shared = trainquake.Kill.model_fields if each is trainquake.Mix else ("self", "kind")
        assert [name for name in arguments if name not in shared and name not in text] == [], each


def test_the_manual_says_where_each_folder_runs():
    page = (ROOT / "docs/how-it-works.md").read_text()
    folders = [
        path.parent for pattern in ("*/__init__.py", "host/*/__init__.py") for path in PACKAGE.glob(pattern)
    ]
    assert [each for each in folders if f"`{each.relative_to(PACKAGE)}/`" not in page] == []


def test_every_event_that_a_host_sends_is_one_that_the_history_has():
    assert {tag for group in typing.get_args(EventType) for tag in typing.get_args(group)} <= BY_TAG.keys()


def test_a_message_comes_back_from_the_wire_as_it_was_and_shows_no_secret():
    spawn = Spawn(component="lighthouse", argv=["--token", "hush"], env={"op": "hush"}, log="log")
    message = RunOnHosts(0, ["a"], [spawn])
    assert decode(encode(message)) == message and "hush" not in repr(message)
