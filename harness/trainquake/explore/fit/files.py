"""The text of the profile and the scenario for a command."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, NamedTuple

import tomlkit
from tomlkit.items import Table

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

    def with_the_job(head: dict[str, Any], folder: Path) -> tomlkit.TOMLDocument:
        where = Setting(
            os.path.relpath(Path.cwd(), folder.resolve()), "where the command runs, from this file"
        )
        job = _table({"command": Setting(command), "folder": where, **found.job})
        job["timeouts"] = _table(found.timeouts)
        document = tomlkit.document()
        document.update(head | {"job": job, "expect": _table(found.expect)})
        return document

    place = {"backend": profile.backend, "device": profile.device, "time_scale": 60}
    place |= {key: value for key, value in given.items() if key not in ("job", "expect")}
    is_plain = "stack" in found.job
    cluster = "" if profile == Profile() else f" --cluster {starter.PROFILE}"
    secrets = comment_on_secrets(given)
    for_pytest = f"# The job that pytest runs the suites on.\n{secrets}"
    for_pytest += tomlkit.dumps(with_the_job(place, top))
    faults = tomlkit.aot()
    faults.append(_table(found.fault))
    document = with_the_job({}, top / "faults").add("faults", faults)
    scenario = f"# trainquake run {starter.SCENARIO}{cluster}\n{secrets}\n{tomlkit.dumps(document)}"
    files = starter.files(with_suites=not is_plain) | {
        **({PLAIN_SUITE: _plain_test(found)} if is_plain else {}),
        starter.PROFILE: starter.signed(for_pytest),
        starter.SCENARIO: starter.signed(scenario),
    }
    return Fitted(files, names_in(given))


def _plain_test(found: Fit) -> str:
    fault = {key: setting.value for key, setting in found.fault.items()}
    return starter.signed(_PLAIN_TEST.format(profile=starter.PROFILE, **fault))


def _table(settings: dict[str, Setting]) -> Table:
    """Each setting's reason is its comment."""
    table = tomlkit.table()
    for key, setting in settings.items():
        item = tomlkit.item(setting.value)
        table[key] = item.comment(setting.why) if setting.why else item
    return table
