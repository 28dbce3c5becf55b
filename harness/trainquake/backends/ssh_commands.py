"""The command line that ssh is given, which has to suit any config of the user's and any login shell."""

from __future__ import annotations

import functools
import os
import re
import subprocess

from trainquake.scenario.backend_configs import SshConfig

#: ssh takes the first value of an option, so the profile's own go before these.
_OPTIONS = (
    "BatchMode=yes",
    "ConnectTimeout=15",
    "LogLevel=ERROR",
    # The user's shared connection is used if it is open. Ours is never shared, since we kill it.
    "ControlMaster=no",
    # These are for the user's own logins. A forwarded port could be bound by only one of ours.
    "ClearAllForwardings=yes",
    "ForwardX11=no",
    "PermitLocalCommand=no",
)
#: The same, but an older ssh does not know them.
_NEWER_OPTIONS = ("RemoteCommand=none", "SessionType=default", "StdinNull=no", "ForkAfterAuthentication=no")


def ssh_command(config: SshConfig, machine: str, arguments: list[str]) -> list[str]:
    """Runs Python on the machine with these arguments."""
    flags = {
        "-l": config.user,
        "-p": config.port,
        "-i": config.identity and os.path.expanduser(config.identity),
    }
    words = ["ssh", "-T", *(word for flag, value in flags.items() if value for word in (flag, str(value)))]
    options = (*config.options, *_OPTIONS, *filter(_is_known, _NEWER_OPTIONS))
    words += [word for option in options for word in ("-o", option)]
    return [*words, "--", machine, for_a_login_shell(config.python or ["python3"], arguments)]


def for_a_login_shell(python: list[str], arguments: list[str]) -> str:
    """One line that sh, csh and fish all read in the same way."""
    # csh takes no word of several lines.
    script = arguments.index("-c") + 1
    arguments = [*arguments[:script], f"exec({arguments[script]!a})", *arguments[script + 1 :]]
    # A leading ~/ is left for the shell to expand.
    home = "~/" if python[0].startswith("~/") else ""
    return "exec " + home + " ".join(map(_quoted, [python[0].removeprefix(home), *python[1:], *arguments]))


def _quoted(word: str) -> str:
    # Even between single quotes, csh acts on ! and fish on a backslash.
    return "'" + re.sub(r"['!\\]", r"'\\\g<0>'", word) + "'"


@functools.cache
def _is_known(option: str) -> bool:
    # IgnoreUnknown would replace the user's own list. -G connects to nothing.
    argv = ["ssh", "-G", "-F", os.devnull, "-o", option, "localhost"]
    try:
        return not subprocess.run(argv, input=b"", capture_output=True, timeout=60).returncode
    except (OSError, subprocess.TimeoutExpired):
        return False
