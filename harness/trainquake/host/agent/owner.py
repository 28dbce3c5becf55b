"""In a container, the agent takes on the user's ids, so that the files that the job writes are the user's."""

from __future__ import annotations

import contextlib
import os
import pwd
from pathlib import Path

from trainquake.host.system import PACKAGE_ROOT, linux

_ACCOUNTS = "/etc/passwd"


def become(name: str, user: int, groups: list[int]) -> str:
    """Call it before any thread starts. Returns a warning, or nothing. The first group is the main one."""
    if _has_ids_of_its_own():
        return ""
    problem = f"its container runs as the user {os.getuid()}"
    if os.getuid() == 0:
        _add_account(name, user, groups[0])
        try:
            # Keeping root's rights lets the job use all of the image, such as a Python under /root.
            linux.change_user(user, groups[0], sorted({*os.getgroups(), *groups}))
        except OSError as error:
            problem = f"its container may not change its user ({error.strerror})"
        else:
            for path in (Path(PACKAGE_ROOT), *Path(PACKAGE_ROOT).rglob("*")):
                os.chown(path, user, groups[0], follow_symlinks=False)
    if os.getuid() != user:
        return f"the files that the job writes in its mounts will not be yours, since {problem}"
    # The image may not know this user, and torch asks for the name and for a home to cache in.
    os.environ.update(USER=name, LOGNAME=name)
    if not os.access(os.environ.get("HOME", ""), os.W_OK):
        os.environ["HOME"] = os.path.join(PACKAGE_ROOT, "home")
        os.mkdir(os.environ["HOME"])
    return ""


def _add_account(name: str, user: int, group: int) -> None:
    """Only to the container's own copy of the file. One that is mounted is the user's."""
    with contextlib.suppress(OSError):
        mounted = {line.split()[4] for line in Path("/proc/self/mountinfo").read_text().splitlines()}
        is_own = not mounted & {"/etc", _ACCOUNTS} and os.path.realpath(_ACCOUNTS) == _ACCOUNTS
        if is_own and all(account.pw_uid != user for account in pwd.getpwall()):
            with open(_ACCOUNTS, "a") as file:
                print(f"{name}:x:{user}:{group}::{os.environ.get('HOME', '/')}:/bin/sh", file=file)


def _has_ids_of_its_own() -> bool:
    """Under a rootless engine, the container's root is the user already."""
    ids = Path("/proc/self/uid_map")
    return ids.exists() and ids.read_text().split()[:2] != ["0", "0"]
