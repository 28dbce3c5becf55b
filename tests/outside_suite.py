"""Runs some of CPython's own tests with and without a preloaded library, and compares their results.

They run in a network namespace of their own, which has only loopback.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import pytest

_ISOLATED = ["unshare", "--user", "--map-root-user", "--net", "--uts", sys.executable, "-ISc"]
#: The ioctl is SIOCSIFFLAGS, and the flag IFF_UP. Some tests look the machine's name up.
_SET_UP = """
import fcntl, os, socket, struct, sys
with socket.socket() as sock:
    fcntl.ioctl(sock, 0x8914, struct.pack("16sH22x", b"lo", 1))
socket.sethostname("localhost")
os.execvp(sys.argv[1], sys.argv[1:])
"""
#: Sockets that a network namespace does not keep in, and UDP-Lite, whose tests hang where it is missing.
_NEVER = ["*VSOCK*", "*Bluetooth*", "*QIPCRTR*", "*UDPLITE*"]


def python_with_its_tests():
    for python in (sys.executable, "/usr/bin/python3"):
        finds_them = "import importlib.util as u, sys; sys.exit(not u.find_spec('test.test_os'))"
        if os.path.exists(python) and not subprocess.run([python, "-Ic", finds_them]).returncode:
            return python
    assert not os.environ.get("CI"), "install libpython3.11-testsuite"
    pytest.skip("no Python here has its own tests; on Debian, install libpython3.11-testsuite")


def differences(library, variables, suites, *, ignore=(), folder=None):
    """Each test whose result the library changes, with its result without the library and with it.

    `library` is a path, or several with colons between. `variables` are set only beside it. `ignore` has
    patterns of tests to leave out. Both runs keep their files under `folder`.
    """
    preloaded = ":".join(filter(None, (str(library), os.environ.get("LD_PRELOAD"))))
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        plain = _Run(Path(scratch, "a"), {}, suites, ignore)
        watched = _Run(Path(scratch, "b"), {"LD_PRELOAD": preloaded, **variables}, suites, ignore)
        with plain.process, watched.process:
            expected, found = plain.results(), watched.results()
    for suite in suites:
        assert any(suite in name and result == "passed" for name, result in expected.items()), suite
    return {
        name: (expected.get(name), found.get(name))
        for name in sorted(expected.keys() | found.keys())
        if expected.get(name) != found.get(name)
    }


class _Run:
    def __init__(self, folder, variables, suites, ignore):
        folder.mkdir()
        self._report, self._log = folder / "results.xml", folder / "log"
        settings = [f"{name}={value}" for name, value in {"TMPDIR": folder, **variables}.items()]
        # With no --use, the tests that need the resource "network" skip themselves.
        flags = ["--timeout=180", f"--junit-xml={self._report}"]
        flags += [f"--ignore={name}" for name in (*_NEVER, *ignore)]
        command = ["env", *settings, python_with_its_tests(), "-B", "-m", "test", *flags, *suites]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*_ISOLATED, _SET_UP, *command], cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def results(self):
        status = self.process.wait()
        assert self._report.exists(), f"the suite ended with status {status}: {self._log.read_text()[-3000:]}"
        return results_in(self._report)


def results_in(report):
    return {
        case.get("name"): next(
            (part.tag for part in case if part.tag in ("error", "failure", "skipped")), "passed"
        )
        for case in ElementTree.parse(report).iter("testcase")
    }
