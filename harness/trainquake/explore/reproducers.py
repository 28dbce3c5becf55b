"""What the scenarios that `init`, `resume` and `search` write have in common."""

from __future__ import annotations

from typing import Any

from trainquake.scenario.plan import Plan
from trainquake.scenario.secret_references import names_in
from trainquake.words import listed


def keys_from_the_profile(stored: Plan) -> dict[str, Any]:
    """The keys of `Job` that make a run with no profile start the job as that local run did."""
    if stored.profile.backend != "local":
        return {}
    keys: dict[str, Any] = {}
    if stored.profile.local.namespaces == "off":
        keys["uses_network"] = True
    if env := stored.profile.local.env | stored.job.env:
        keys["env"] = env
    return keys


def comment_on_secrets(data: Any) -> str:
    """A line for the top of a file that has that data, if it reads any secret."""
    names = names_in(data)
    return f"# It reads secrets from the environment: set {listed(names)}.\n" if names else ""
