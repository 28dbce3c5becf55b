"""A version of the stack that is not understood is refused at once, by name."""

import ast
import importlib.util
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import torchft

import trainquake
from support import JOBS, ROOT, events
from trainquake import Job, Scenario
from trainquake.history import events as ev
from trainquake.host.adapters.torchft import names
from trainquake.host.adapters.torchft.names import NotUnderstood, imported, instance, unknown_names
from trainquake.host.system.machine import versions

#: A run that waited for any of these would fail its test by its summary.
PATIENT = {"start": "20m"}


def test_the_installed_torchft_has_every_name():
    assert unknown_names() == []


@pytest.mark.parametrize("kind", [name for name in names._PLACES if "Client" not in name])
def test_the_loss_of_any_declared_name_is_seen(kind, monkeypatch):
    place = names._PLACES[kind]
    needed = [each for each in names._IMPORTED[place].split() if not each.endswith("?")]
    with pytest.raises(NotUnderstood) as caught:
        names.View(None, kind, names._IMPORTED[place])
    # Every object has an __init__.
    assert len(caught.value.missing) == len(set(needed) - {"__init__"})
    module, _, member = place.partition(":")
    if member:
        monkeypatch.delattr(f"{module}.{member}")
        assert unknown_names() == [f"{module}.{member}"]


def test_a_name_that_is_not_declared_cannot_be_used():
    assert imported("Manager").target is torchft.Manager
    with pytest.raises(KeyError, match="num_participants"):
        imported("Manager").num_participants()
    with pytest.raises(KeyError, match="shutdown"):
        instance(torchft.ProcessGroupGloo(), "ProcessGroup").replace("shutdown", print)


def test_the_probe_imports_torchft_only_through_those_names():
    for path in [*(ROOT / "harness/trainquake").glob("probe/*.py"), *ROOT.glob("harness/*/injectors/*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                modules = [getattr(node, "module", None) or alias.name for alias in node.names]
                assert "torchft" not in {module.split(".")[0] for module in modules}, path


def test_a_nightly_build_counts_as_the_package_and_the_later_install_wins(tmp_path):
    for age, name in enumerate(["torchft_nightly-2026.10.26", "torchft-0.2.0", "torchvision-1"]):
        (folder := tmp_path / f"{name}.dist-info").mkdir()
        os.utime(folder, (1000 - age, 1000 - age))
    assert versions([str(tmp_path)]).keys() - {"python", "rocm"} == {"torchft"}
    assert versions([str(tmp_path), *sys.path])["torchft"] == "2026.10.26"


def future(tmp_path, package, version):
    """A copy of an installed package, under a later version."""
    found = Path(importlib.util.find_spec(package).origin).parent
    (tmp_path / "site" / f"{package}-{version}.dist-info").mkdir(parents=True)
    return Path(shutil.copytree(found, tmp_path / "site" / package))


def refused(tmp_path, **job):
    job = Job(replicas=1, steps=3, env={"PYTHONPATH": str(tmp_path / "site")}, timeouts=PATIENT, **job)
    run = trainquake.run(Scenario(job=job), out=tmp_path / "run")
    assert run.verdict == "inconclusive"
    assert not [each for each in events(run, ev.Spawned) if each.attempt]
    return run.summary


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "sync", "missing"),
    [
        ("(?:re)?configure", "ddp", "torchft.process_group.ProcessGroup.configure or reconfigure"),
        ("_group_world_size", "ddp", "Manager._group_world_size"),
        ("original_parameters", "diloco", "_StreamingDiLoCoFragment.original_parameters"),
    ],
)
def test_a_torchft_that_has_renamed_something_is_refused(tmp_path, old, sync, missing):
    for path in future(tmp_path, "torchft", "9.1").rglob("*.py"):
        path.write_text(re.sub(rf"(?<=[. ]){old}\b", "renamed_since", path.read_text()))
    summary = refused(tmp_path, command=[sys.executable, str(JOBS / "trainer.py"), f"--sync={sync}"])
    assert f"does not understand torchft 9.1, which lacks {missing};" in summary


@pytest.mark.slow
def test_a_torchtitan_that_has_moved_something_is_refused(tmp_path):
    (future(tmp_path, "torchtitan", "0.9.0") / "tools" / "logging.py").unlink()
    summary = refused(tmp_path, workload="titan", ranks_per_replica=1)
    assert "does not understand TorchTitan 0.9.0: No module named 'torchtitan.tools.logging'" in summary
