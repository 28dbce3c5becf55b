"""Keeps secrets from the environment out of every stored file."""

from __future__ import annotations

import json
import os
import re
import shlex
from collections.abc import Mapping
from typing import Any

HIDDEN = "[redacted]"
_SECRET_NAME = re.compile(
    r"SECRET|PASSW(OR)?D|PASSPHRASE|CREDENTIAL|COOKIE|PRIVATE|WEBHOOK|(API|ACCESS|AUTH)_?(KEY|TOKEN)|AUTHORIZATION"
    r"|(^|_)(TOKEN|KEY|AUTH|PASS|PAT|DSN)(_|$)|TOKEN$|_PWD$",
    re.IGNORECASE,
)
_NOT_SECRET = re.compile(r"_(FILE|PATH|DIR|SOCK)$", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"://[^/\s:@]*:([^/\s@]+)@|://([^/\s:@]{16,})@")
#: Shorter values would match all over a log.
_SHORTEST = 6


def _is_secret(name: str, value: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not (_NOT_SECRET.search(name) and value.startswith("/"))


class Redactor:
    def __init__(self, job_env: Mapping[str, str]) -> None:
        values = set()
        for name, value in (*os.environ.items(), *job_env.items()):
            if _is_secret(name, value):
                # Logs arrive line by line.
                values |= {value, *map(str.strip, value.splitlines())}
            values |= {part for match in _URL_PASSWORD.findall(value) for part in match}
        values = {value for value in values if len(value) >= _SHORTEST}
        # A job that prints its environment may escape the values.
        spellings = {
            form
            for v in values
            for form in (v, repr(v)[1:-1], json.dumps(v)[1:-1], shlex.quote(v).strip("'"))
        }
        ordered = sorted(spellings, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, ordered))) if ordered else None

    def text(self, text: str) -> str:
        return self._pattern.sub(HIDDEN, text) if self._pattern else text

    def data(self, value: Any) -> Any:
        """A copy of plain data, with the secrets out of its text."""
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, list):
            return [self.data(item) for item in value]
        if isinstance(value, dict):
            return {key: self.data(item) for key, item in value.items()}
        return value

    def plan(self, plan: dict[str, Any]) -> dict[str, Any]:
        """Only users' own text: a password such as "replica" must not break the plan's keywords."""
        job, profile = plan["job"], plan["profile"]
        env, place = self._variables(job["env"]), dict(profile[profile["backend"]])
        place["env"] = self._variables(place["env"])
        place |= {
            key: self.data(place[key]) for key in ("flags", "container_flags", "annotations") if key in place
        }
        repeat = plan["repeat"]
        for name, value in job["env"].items():
            repeat = repeat.replace(f"{name}={value}", f"{name}={env[name]}")
        own = {"env": env, "command": self.data(job["command"]), "options": self.data(job["options"])}
        texts = {key: self.text(plan[key]) for key in ("name", "description")}
        return {
            **plan,
            **texts,
            "repeat": self.text(repeat),
            "job": {**job, **own},
            "profile": {**profile, profile["backend"]: place},
        }

    def _variables(self, env: dict[str, str]) -> dict[str, str]:
        return {name: HIDDEN if _is_secret(name, value) else self.text(value) for name, value in env.items()}
