"""Each known defect of the stack, as an expected failure. docs/known-defects.md describes them.

On a release that is known to have it, it has to show. On any other, a run that passes means that it is fixed.
A run that fails in any other way than the one named fails its test.
"""

import re

import pytest


class KnownDefect(Exception):
    pass


#: The check that shows each, with its verdict and its cause, and how many runs a race is given to show.
DEFECTS = {
    "ddp-survivor-crash": ("blast-radius", "fail", r"torchft/ddp\.py", 1),
    "forked-lineage": ("quorum-continuity", "fail", "forked", 1),
    "peer-partition-livelock": ("quorum-continuity", "fail", "livelock", 1),
    "lighthouse-restart": ("blast-radius", "fail", r"TimeoutError in torchft/manager\.py", 1),
    "silent-lighthouse": ("blast-radius", "fail", r"host-loss\(lighthouse\): TimeoutError", 1),
    "stale-quorum": ("quorum-continuity", "fail", "began again at step 0", 3),
    "unsaved-scheduler": ("replica-agreement", "fail", "learning rate", 1),
    "first-step-scale": ("exact-replay", "fail", "at step 1 ", 1),
    "streaming-unrepeatable": ("exact-replay", "fail", "at step [12] ", 3),
    "split-donors": ("exact-replay", "fail", "at step 4 ", 1),
    "titan-stale-lr": ("replica-agreement", "fail", "learning rate", 1),
    "titan-scheduler-drift": ("replica-agreement", "fail", "learning rate|scheduler", 1),
    "titan-no-heal-state": ("quorum-continuity", "inconclusive", "no step was committed", 1),
    "titan-fused-qkv": ("quorum-continuity", "inconclusive", "no step was committed", 1),
    "titan-healed-step": ("data-accounting", "fail", "repeats", 1),
    "titan-unsynced-stages": ("replica-agreement", "fail", "no sync covers", 1),
    "titan-donor-race": ("blast-radius", "fail|inconclusive", "DTensor|allocated yet|of size 0|SIGABRT", 10),
}

#: Where nothing was committed, the cause shows only in the logs.
LOGGED = {
    "titan-no-heal-state": "user state_dict is not initialized",
    "titan-fused-qkv": "Timed out waiting for [rw]lock|timed out",
}

#: The releases on which the scenarios have been run. torchft's nightly builds have dates as their versions.
TORCHFT, TITAN = ["torchft 0.2.0", "torchft 2026.10.26"], ["torchtitan 0.3.0", "torchtitan 0.4.0"]
ABSENT_FROM = {
    "ddp-survivor-crash": ["torchft 2026.10.26"],
    "titan-stale-lr": ["torchtitan 0.4.0"],
    "titan-fused-qkv": ["torchtitan 0.4.0"],
    "titan-healed-step": ["torchtitan 0.3.0"],
}


def present_in(name):
    tried = TITAN if name.startswith("titan-") else TORCHFT
    return [release for release in tried if release not in ABSENT_FROM.get(name, ())]


@pytest.mark.parametrize("name", DEFECTS)
def test_known_defect(chaos, request, name):
    check, verdict, cause, tries = DEFECTS[name]
    if (
        chaos.profile.backend != "local"
        or chaos.profile.device != "cpu"
        or chaos.profile.job.workload == "titan"
    ):
        chaos.skip("these scenarios are timed for the laptop profile")
    for number in range(1, tries + 1):
        run = chaos.run(f"defect-{name}")
        if run.verdict != "pass":
            found = run.checks[check].verdict
            assert re.fullmatch(verdict, found), run.summary
            (run.assert_fails if found == "fail" else run.assert_inconclusive)(check, match=cause)
            assert any(re.search(LOGGED.get(name, ""), log.read_text()) for log in run.folder.glob("logs/*"))
            assert name in [each.name for each in run.known_defects]
            request.applymarker(pytest.mark.xfail(raises=KnownDefect, reason="a known defect"))
            raise KnownDefect(f"seen in run {number} of at most {tries}: {run.checks[check].summary}")
        installed = {f"{package} {version}" for package, version in run.hosts[-1].versions.items()}
        if installed & {*ABSENT_FROM.get(name, ())}:
            return
    assert not installed & {*present_in(name)}, "these releases have the defect, and no run has shown it"
