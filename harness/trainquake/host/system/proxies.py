"""Keeps traffic between the run's hosts away from a proxy. Whatever else the job sends may still use one."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping

#: The file in an agent's folder that lists the run's hosts.
_HOSTS = "run-hosts"
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


def add_hosts(folder: str, names: Iterable[str]) -> None:
    with open(os.path.join(folder, _HOSTS), "ab", buffering=0) as file:
        file.write("".join(f"{name}\n" for name in names).encode())


def exemptions(env: Mapping[str, str], folder: str) -> dict[str, str]:
    """The `no_proxy` that a process with these variables needs, or nothing if they name no proxy."""
    proxies = {name.lower() for name, value in env.items() if value and name.lower().endswith("_proxy")}
    if proxies <= {"no_proxy"}:
        return {}
    # Some programs read only one of the two.
    lower, upper = env.get("no_proxy", ""), env.get("NO_PROXY", "")
    return {"no_proxy": _with_hosts(lower or upper, folder), "NO_PROXY": _with_hosts(upper or lower, folder)}


def keep_urllib_current() -> None:
    """A host may join after a process has started, and a script may have set `no_proxy` anew.

    torchft heals through urllib. requests, httpx and aiohttp ask urllib for the proxies too.
    """
    urllib = vars(sys.modules["urllib.request"])
    read_variables = urllib["getproxies_environment"]

    def getproxies() -> dict[str, str]:
        proxies: dict[str, str] = read_variables()
        if proxies.keys() - {"no"} and (agent := os.environ.get("TRAINQUAKE_AGENT")):
            proxies["no"] = _with_hosts(proxies.get("no", ""), os.path.dirname(agent))
        return proxies

    urllib["getproxies"] = urllib["getproxies_environment"] = getproxies


def _with_hosts(listed: str, folder: str) -> str:
    # It means every host only while it stands alone.
    if listed.strip() == "*":
        return listed
    try:
        with open(os.path.join(folder, _HOSTS), encoding="utf-8") as file:
            hosts = file.read().split("\n")[:-1]
    except OSError:
        hosts = []
    return ",".join(dict.fromkeys(filter(None, (*listed.split(","), *_LOOPBACK, *hosts))))
