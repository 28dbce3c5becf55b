"""These tests run in a virtual machine with Soft-RoCE: `make test-rdma`."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support import JOBS, ROOT

collect_ignore_glob = [] if os.environ.get("LAB") == "rdma" else ["test_*.py"]


@pytest.fixture(scope="session")
def clients():
    """The folder of `dlvsym.so` and `linked.so`, which an ordinary user can read, as they can our Python."""
    for folder in {*Path(sys.base_prefix).parents, *Path(sys.prefix).parents, *ROOT.parents}:
        folder.chmod(folder.stat().st_mode | 0o001)
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        for name, flags in {"dlvsym": [], "linked": ["-DLINKED", "-libverbs"]}.items():
            build = ["cc", "-O1", "-shared", "-fPIC", JOBS / "verbs_client.c", *flags]
            subprocess.run([*build, "-o", f"{folder}/{name}.so"], check=True)
        yield Path(folder)
