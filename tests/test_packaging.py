"""The installed package works away from the checkout, and its host side needs only the standard library."""

import json
import subprocess
import sys

import pytest

import trainquake
from support import ROOT, install


@pytest.mark.soak
def test_a_wheel_runs_a_ready_scenario_in_an_empty_folder(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT], check=True)
    command = install(tmp_path, next(tmp_path.glob("*.whl")))
    (tmp_path / "quick.toml").write_text('backend = "local"\nbaseline_runs = 1')
    subprocess.run(
        [command, "run", "rccl-every-180s", "--time-scale", "60", "--cluster", tmp_path / "quick.toml"],
        cwd=tmp_path / "empty",
        check=True,
    )
    (path,) = (tmp_path / "empty").glob("reports/*/result.json")
    faults = json.loads(path.read_text())["faults"]
    assert len(faults) == 4
    assert all(fault["recovery"]["restart"] and fault["recovery"]["phases"]["heal"] for fault in faults)
    assert "time scale 60" in path.with_name("report.html").read_text()


@pytest.mark.slow
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="not a git checkout")
def test_a_git_install_has_the_ready_scenarios(tmp_path):
    command = install(tmp_path, f"git+file://{ROOT}")
    shown = subprocess.check_output([command, "plan", "rccl-every-180s", "--json"], cwd=tmp_path / "empty")
    assert json.loads(shown)["folder"].startswith(str(tmp_path / "venv"))


def test_every_public_name_loads():
    assert all(callable(getattr(trainquake, name)) for name in trainquake.__all__)
