"""Keeps secrets from the environment and from commands out of every stored file."""

from __future__ import annotations

import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from trainquake.scenario.faults.base import BUILT_IN, Fault
from trainquake.scenario.plan import Plan

HIDDEN = "[redacted]"
_CONFIG_TEXT = ("flags", "container_flags", "annotations")
_SECRET_NAME = re.compile(
    r"SECRET|PASSW(OR)?D|PASSPHRASE|CREDENTIAL|COOKIE|PRIVATE|WEBHOOK|(API|ACCESS|AUTH)_?(KEY|TOKEN)|AUTHORIZATION"
    r"|(^|_)(TOKEN|KEY|AUTH|PASS|PAT|DSN)(_|$)|TOKEN$|_PWD$",
    re.IGNORECASE,
)
_NOT_SECRET = re.compile(r"_(FILE|PATH|DIR|SOCK)$", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"://[^/\s:@]*+:([^/\s]+)@|://([^/\s:@]{16,})@")
#: Secrets with no name: Hugging Face's tokens, `wandb login KEY` and `curl --user me:PASSWORD`.
_UNNAMED = re.compile(
    r"(?:\b(?=hf_[A-Za-z0-9]{30})|login (?=[0-9a-f]{40})|--user[ =]['\"]?[^\s:]{1,80}:)"
    r"([^\s'\"]{6,})"
)
#: `--name value`, `name=value` as in a URL or a connection string, `'name': 'value'`, and `Bearer value`.
_NAMED_VALUE = re.compile(
    r"""(?<![\w-])(?:--(?P<flag>[\w.-]{1,80}+)(?:[ \t]++|['"], ['"])"""
    r"""|(?P<scheme>Bearer|Authorization: Basic)[ \t]++"""
    r"""|(?P<name>[\w-]{1,80}+)(?:=|['"]: ?(?=['"])))['"]?+"""
    r"""(?=(?P<value>(?<=['"])[^\n'"]{1,200}+(?=['"])|[^\s'"&;,-][^\s'"&;]{0,4000}+))"""
)
#: How the name of a flag or a parameter ends if it is a secret's, and if it only may be.
_SECRET_ENDING = re.compile(
    r"(SECRET|PASSW(OR)?D|PASSPHRASE|CREDENTIALS?|TOKEN|(API|ACCESS|ACCOUNT|AUTH|PRIVATE|SECRET)[_-]?KEY"
    r"|BEARER|^Authorization: Basic|^-*pwd)$",
    re.IGNORECASE,
)
_DOUBTFUL_ENDING = re.compile(r"(KEY|AUTH|PASS|PWD|SIG|SIGNATURE)$", re.IGNORECASE)
_SPECIAL_TOKEN = re.compile(r"(PAD|BOS|EOS|UNK|MASK|SEP|CLS|STOP|PER|USE)[_-]?TOKEN$", re.IGNORECASE)
#: Shorter values would match all over a log.
_SHORTEST = 6


def _is_secret(name: str, value: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not (_NOT_SECRET.search(name) and value.startswith("/"))


def _is_named_secret(name: str, value: str) -> bool:
    """Stricter than for a variable, since `--text-key content` and `--eos-token </s>` are no secrets."""
    if _SECRET_ENDING.search(name):
        return len(value) >= _SHORTEST and not _SPECIAL_TOKEN.search(name)
    return bool(_DOUBTFUL_ENDING.search(name) and len(value) >= 16 and re.search(r"\d", value))


def _secrets_in(text: str) -> Iterator[str]:
    for match in _NAMED_VALUE.finditer(text):
        if _is_named_secret(match["flag"] or match["scheme"] or match["name"], match["value"]):
            yield match["value"]
    yield from _UNNAMED.findall(text)
    if "://" in text:
        yield from (part for match in _URL_PASSWORD.findall(text) for part in match if len(part) >= _SHORTEST)


def _secrets_among(settings: Any, name: str = "") -> Iterator[str]:
    """In plain data. A word of a list is named by the word before it."""
    if isinstance(settings, dict):
        for key, value in settings.items():
            yield from _secrets_among(value, str(key))
    elif isinstance(settings, list):
        yield from _UNNAMED.findall(" ".join(each for each in settings if isinstance(each, str)))
        for before, word in zip(["", *map(str, settings)], settings, strict=False):
            yield from _secrets_among(word, before if before.startswith("-") else "")
    elif isinstance(settings, str):
        flag, equals, value = settings.partition("=")
        if _is_named_secret(name, settings) and not settings.startswith("--"):
            yield settings
        elif equals and re.fullmatch(r"--[\w.-]+", flag) and _is_named_secret(flag, value):
            yield value
        yield from _secrets_in(settings)


class Redactor:
    @classmethod
    def of(cls, plan: Plan) -> Redactor:
        config = plan.profile.backend_config.model_dump(include=set(_CONFIG_TEXT))
        return cls(
            plan.variables,
            [plan.job.command, plan.job.options, config, [each.given() for each in plan.faults]],
        )

    def __init__(self, job_env: Mapping[str, str], settings: Any = None) -> None:
        values = set(_secrets_among(settings))
        for name, value in (*os.environ.items(), *job_env.items()):
            if _is_secret(name, value):
                # Logs arrive line by line.
                values |= {value, *map(str.strip, value.splitlines())}
            values.update(_secrets_in(value))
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
        text = self._pattern.sub(HIDDEN, text) if self._pattern else text
        # A job may print one that it was not given by us.
        for value in sorted(set(_secrets_in(text)), key=len, reverse=True):
            text = text if value.startswith(HIDDEN) else text.replace(value, HIDDEN)
        return text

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
        env, config = self._variables(job["env"]), dict(profile[profile["backend"]])
        config["env"] = self._variables(config["env"])
        config |= {key: self.data(config[key]) for key in _CONFIG_TEXT if key in config}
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
            "faults": [self._fault(each) for each in plan["faults"]],
            "profile": {**profile, profile["backend"]: config},
        }

    def _fault(self, fault: dict[str, Any]) -> dict[str, Any]:
        """A command's words, and the keys of a plug-in's fault."""
        if fault["kind"] == "mix":
            return {**fault, "mix": [self._fault({"kind": "", **each}) for each in fault["mix"]]}
        if fault["kind"] in BUILT_IN and fault["kind"] != "command":
            return fault
        return {
            key: value if key in (*Fault.model_fields, "duration") else self.data(value)
            for key, value in fault.items()
        }

    def _variables(self, env: dict[str, str]) -> dict[str, str]:
        return {name: HIDDEN if _is_secret(name, value) else self.text(value) for name, value in env.items()}
