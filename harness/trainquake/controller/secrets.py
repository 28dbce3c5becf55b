"""Keeps secrets out of every stored file: output gets `[redacted]`, and settings get `{secret:NAME}`."""

from __future__ import annotations

import itertools
import json
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import quote

from trainquake.controller import secret_rules as rules
from trainquake.controller.secret_rules import SHORTEST, Secret
from trainquake.scenario.plan import Plan
from trainquake.scenario.secret_references import (
    HIDDEN,
    REFERENCE,
    VARIABLE,
    SecretsRead,
    fill_in,
    map_free_keys,
    map_texts,
    names_in,
    reference,
)

#: No more secrets than this are learnt from a job's output, since each is looked for in all that follows.
_MOST_KNOWN = 500
#: The secrets of this process's plans, each with its variable. A stored plan has only the variables.
_met: set[Secret] = set()


class Redactor:
    @classmethod
    def of(cls, plan: Plan) -> Redactor:
        settings = _free_settings(plan.model_dump(mode="json", include={"job", "faults", "profile"}))
        names = names_in(settings)
        known = [Secret(value, name) for name, value in os.environ.items() if name in names]
        known += [secret for secret in list(_met) if secret.name in names]
        return cls(plan.variables, settings, plan._secrets, known)

    @classmethod
    def of_tables(cls, *tables: dict[str, Any]) -> Redactor:
        """For the data of scenarios and profiles."""
        return cls({}, [_free_settings(table) for table in tables])

    @classmethod
    def of_this_process(cls) -> Redactor:
        """For text that may be about any run that this process has made."""
        return cls({}, known=list(_met))

    def __init__(
        self,
        job_env: Mapping[str, str],
        settings: Any = None,
        read: SecretsRead | None = None,
        known: Iterable[Secret] = (),
    ) -> None:
        # Now, and not once a job is running.
        rules.scanner()
        self._read = read or SecretsRead()
        #: The value of each variable that a reference stands for.
        self._variables = dict(self._read.values)
        variables = [*job_env.items(), *_variables_among(settings), *os.environ.items()]
        secrets = [Secret(value, name) for name, value in self._read.values.items()]
        secrets += [Secret(value, name) for name, value in variables if rules.is_secret_variable(name, value)]
        secrets += [*rules.in_data(settings), *known]
        # A variable that has a secret inside, such as a database's URL, is referred to as a whole.
        holders = []
        for name, value in dict.fromkeys(variables):
            if inside := list(rules.in_text(value)):
                secrets += inside
                holders.append(Secret(value, name))
        #: What each was first called.
        self._names = {
            value: name for value, name in reversed([*holders, *secrets]) if len(value) >= SHORTEST
        }
        self._hidden = {form for secret in secrets for form in _spellings(secret.value)}
        _met.update(secrets)

    def text(self, text: str) -> str:
        # A job may print one that it was not given by us.
        return self._hide(text, self._learn(rules.in_text(text)))

    def data(self, value: Any) -> Any:
        """A copy of plain data, with the secrets out of its text."""
        found = self._learn(rules.in_data(value))
        return map_texts(value, lambda text: self._hide(text, found))

    def settings(self, table: dict[str, Any]) -> dict[str, Any]:
        """A scenario's, a profile's or a plan's data, which reads each secret from a variable."""
        return map_free_keys(table, self._referring)

    def plan(self, plan: dict[str, Any]) -> dict[str, Any]:
        texts = {key: self.text(plan[key]) for key in ("name", "description", "label")}
        return self.settings(plan) | texts | {"repeat": self._repeat(plan["repeat"])}

    def _learn(self, secrets: Iterable[Secret]) -> set[str]:
        found = {form for value in {secret.value for secret in secrets} for form in _spellings(value)}
        if len(self._hidden) < _MOST_KNOWN:
            self._hidden.update(itertools.islice(filter(rules.looks_random, found), _MOST_KNOWN))
        return found

    def _hide(self, text: str, found: set[str]) -> str:
        present = {value for value in itertools.chain(self._hidden, found) if value in text}
        if not present:
            return text
        return _any_of(present).sub(lambda match: match[0] if match["reference"] else HIDDEN, text)

    def _referring(self, key: str, value: Any) -> Any:
        if key == "env" and isinstance(value, dict):
            return {name: self._variable(name, text) for name, text in value.items()}
        return map_texts(value, self._word)

    def _variable(self, name: str, value: str) -> str:
        if value in self._read.as_written or REFERENCE.search(value):
            return self._word(value)
        if rules.is_secret_variable(name, value) or self.text(value) != value:
            return self._refer_to(value, name, is_a_variable=True)
        return value

    def _word(self, word: str) -> str:
        def refer(match: re.Match[str]) -> str:
            return match[0] if match["reference"] else self._refer_to(match[0], self._names[match[0]])

        shown = written = self._read.as_written.get(word, word)
        if present := [value for value in self._names if value in shown]:
            shown = _any_of(present).sub(refer, shown)
        # A secret that is quoted or escaped inside the word cannot be cut out and put back.
        if self.text(shown) != shown or fill_in(shown, self._variables) != fill_in(written, self._variables):
            return self._refer_to(word, "argument")
        return shown

    def _repeat(self, command: str) -> str:
        words = []
        for word in shlex.split(command):
            if setting := re.fullmatch(r"(?s)(.*?\benv\.([^=]+)=)(.*)", word):
                words.append(setting[1] + self._variable(setting[2], setting[3]))
            elif setting := re.fullmatch(r"(?s)((?:--[\w-]+=)?[\w.\[\]-]+=)(.*)", word):
                words.append(setting[1] + self._word(setting[2]))
            else:
                words.append(self.text(word))
        return command if words == shlex.split(command) else shlex.join(words)

    def _refer_to(self, value: str, called: str, is_a_variable: bool = False) -> str:
        """A variable that has that value already, or else a new one that is named after `called`."""
        name = called if is_a_variable and VARIABLE.fullmatch(called) else _variable_for(called)
        taken = {**os.environ, **self._variables}
        having = [other for other in taken if taken[other] == value and VARIABLE.fullmatch(other)]
        # A short value may be another variable's by chance.
        if name in having or not having or len(value) < SHORTEST:
            numbered = (f"{name}_{number}" for number in itertools.count(2))
            name = next(free for free in itertools.chain([name], numbered) if taken.get(free, value) == value)
        else:
            name = max(having, key=lambda other: (other in self._variables, other == called, other != "_"))
        self._variables[name] = value
        _met.add(Secret(value, name))
        return reference(name)


def _variable_for(called: str) -> str:
    """HF_TOKEN for --hf-token. A name of one word, such as PWD, may mean something else."""
    name = re.sub(r"\W+", "_", called, flags=re.ASCII).strip("_").upper() or "SECRET"
    return name if "_" in name and VARIABLE.fullmatch(name) else f"JOB_{name}"


def _free_settings(table: dict[str, Any]) -> list[dict[str, Any]]:
    found: list[dict[str, Any]] = []
    map_free_keys(table, lambda key, value: found.append({key: value}))
    return found


def _variables_among(settings: Any) -> Iterator[tuple[str, str]]:
    if isinstance(settings, list):
        for item in settings:
            yield from _variables_among(item)
    elif isinstance(settings, dict) and isinstance(settings.get("env"), dict):
        yield from ((name, value) for name, value in settings["env"].items() if isinstance(value, str))


def _spellings(value: str) -> set[str]:
    """A job may print it escaped, or line by line."""
    forms = {value, repr(value)[1:-1], json.dumps(value)[1:-1], shlex.quote(value).strip("'")}
    forms |= {quote(value, safe="", errors="replace"), *map(str.strip, value.splitlines())}
    return {form for form in forms if len(form) >= SHORTEST} if len(value) >= SHORTEST else set()


def _any_of(values: Iterable[str]) -> re.Pattern[str]:
    """The longest first. A reference is matched too, so that nothing inside it is."""
    ordered = map(re.escape, sorted(values, key=len, reverse=True))
    return re.compile("|".join([*ordered, r"(?P<reference>\{secret:\w+\})"]))
