"""Install the pinned releases that a bug needs, each set in a folder of its own.

A folder is an overlay: on PYTHONPATH it hides the same packages of the project's environment and takes
everything else from there, torch and numpy included. Nothing is installed that the list does not name.
"""

import hashlib
import re
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

CACHE = Path.home() / ".cache" / "trainquake-bugs"
#: By this name a library is told from the user's own code.
_PACKAGES = "site-packages"


def folder_for(packages: list[str]) -> Path:
    """Return the folder to put on PYTHONPATH, installing `packages` there the first time."""
    if not packages or any("==" not in package for package in packages):
        raise ValueError(f"expected a list of name==version, got {packages}")
    identity = "\n".join([str(sys.implementation.cache_tag), *sorted(packages)])
    name = re.sub(r"[^\w.]+", "-", packages[0])
    folder = CACHE / f"{name}-{hashlib.sha256(identity.encode()).hexdigest()[:10]}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            partial = Path(f"{folder}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
            subprocess.run([*pip, "--target", str(partial / _PACKAGES), *packages], check=True)
            partial.rename(folder)
    return folder / _PACKAGES
