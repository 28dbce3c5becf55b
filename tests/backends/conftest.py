"""These tests run inside a lab: `make test-docker` and so on.

Outside one, the contract runs locally, with the tests that need no lab.
"""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest
from sites import LAB, SITES

from support import CLI

_ELSEWHERE = [f"test_{name}.py" for name in SITES if name != LAB]
_NEED_NO_LAB = ["test_channel.py", "test_kubeconfig.py", "test_proxies.py"]
collect_ignore = _ELSEWHERE + (["test_remote.py"] if LAB == "local" else _NEED_NO_LAB)


@pytest.fixture
def site():
    """The lab's own view of its backend. It fails a test that leaves anything there, or misuses the proxy."""
    site = SITES[LAB]()
    earlier = site.proxy_mistakes()
    yield site
    assert site.proxy_mistakes()[len(earlier) :] == []
    assert site.ours() == []


@pytest.fixture
def controller(tmp_path):
    """Starts `trainquake run` on the lab, as a process of its own."""
    started = []

    def start(scenario, *more):
        (tmp_path / "scenario.toml").write_text(scenario)
        out = tmp_path / f"out-{len(started)}"
        argv = [*CLI, "run", tmp_path / "scenario.toml", "--out", out, "--cluster", os.environ["LAB_PROFILE"]]
        process = subprocess.Popen([*argv, *more], stdout=subprocess.PIPE, text=True, start_new_session=True)
        started.append(process)
        return process, out

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture
def odd_folder():
    with tempfile.TemporaryDirectory(prefix='it\'s a "$HOME" $(x) ', dir="/tmp") as folder:
        yield Path(folder)
