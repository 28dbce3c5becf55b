"""The text of the profile and the scenario for a command."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

import tomli_w

from trainquake.controller.secrets import Redactor
from trainquake.explore.fit.settings import Fit, Setting
from trainquake.explore.reproducers import comment_on_secrets
from trainquake.scenario import starter
from trainquake.scenario.models import Profile
from trainquake.scenario.secret_references import names_in

#: The other suites are torchft's.
PLAIN_SUITE = "suites/test_my_job.py"
_PLAIN_TEST = '''"""The job of {profile} is killed after a save, and has to resume exactly."""

from trainquake import Job, Kill


def test_recovery_from_a_kill(chaos):
    chaos.run(Job(), Kill(target="{target}", at_step={at_step})).assert_resume_parity()
'''


class Fitted(NamedTuple):
    #: The text of each, by its path.
    files: dict[str, str]
    #: The variables that they read secrets from.
    secrets: list[str]


def files_for(command: list[str], found: Fit, profile: Profile, top: Path) -> Fitted:
    """`top` is the folder that they go into. The command runs in the present one."""
    given = profile.given() | {"job": {"command": command}}
    given = Redactor.of_tables(given).settings(given)
    command = given["job"]["command"]

    def tables(folder: Path) -> str:
        where = Setting(
            os.path.relpath(Path.cwd(), folder.resolve()), "where the command runs, from this file"
        )
        job = {"command": Setting(command), "folder": where, **found.job}
        return (
            _table("[job]", job) + _table("[job.timeouts]", found.timeouts) + _table("[expect]", found.expect)
        )

    place = {"backend": profile.backend, "device": profile.device, "time_scale": 60}
    place |= {key: value for key, value in given.items() if key not in ("job", "expect")}
    is_plain = "stack" in found.job
    cluster = f" --cluster {starter.PROFILE}" * (profile != Profile())
    secrets = comment_on_secrets(given)
    for_pytest = f"# The job that pytest runs the suites on.\n{secrets}{tomli_w.dumps(place)}{tables(top)}"
    scenario = f"# trainquake run {starter.SCENARIO}{cluster}\n{secrets}{tables(top / 'faults')}"
    files = starter.files(with_suites=not is_plain) | {
        **({PLAIN_SUITE: _plain_test(found)} if is_plain else {}),
        starter.PROFILE: starter.signed(for_pytest),
        starter.SCENARIO: starter.signed(scenario + _table("[[faults]]", found.fault)),
    }
    return Fitted(files, names_in(given))


def _plain_test(found: Fit) -> str:
    fault = {key: setting.value for key, setting in found.fault.items()}
    return starter.signed(_PLAIN_TEST.format(profile=starter.PROFILE, **fault))


def _table(head: str, settings: dict[str, Setting]) -> str:
    lines = (
        f"{key} = {_value(each.value)}" + f"  # {each.why}" * bool(each.why) for key, each in settings.items()
    )
    return "\n".join(["", head, *lines, ""])


def _value(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_value, value))}]"
    return tomli_w.dumps({"key": value}).removeprefix("key = ").rstrip("\n")
