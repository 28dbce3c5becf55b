"""The baseline cache, and stored runs as baselines."""

import concurrent.futures
import json
import os
import shutil
import subprocess
import sys

import pytest

from support import JOBS
from trainquake import BadInput, Kill, open_run

GIVEN = {"loss_tolerance": 0.05}


def source(run):
    run.assert_loss_parity()
    return run.checks["loss-parity"].evidence[0]


@pytest.fixture(autouse=True)
def _empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TRAINQUAKE_CACHE", str(tmp_path / "cache"))


@pytest.mark.slow
def test_the_cache_is_keyed_by_what_shapes_the_curve_and_by_nothing_else(quake, tmp_path):
    (tmp_path / "data").write_text("one")

    def from_cache(*faults, **job):
        options = {"reads": str(tmp_path / "data")}
        return source(quake(*faults, parity=True, expect=GIVEN, replicas=2, options=options, **job)).endswith(
            "1 from the cache"
        )

    assert not from_cache(steps=20)
    assert from_cache(Kill(at_step=3), steps=12, restart_delay="10ms")
    (tmp_path / "data").write_text("two")
    assert not from_cache(steps=12)
    assert not from_cache(steps=30)
    for entry in (tmp_path / "cache" / "baselines").glob("*.json"):
        entry.write_text("{damaged")
    assert not from_cache(steps=12)


@pytest.mark.slow
def test_changed_code_misses_the_cache(quake, tmp_path):
    code = shutil.copytree(JOBS, tmp_path / "code")
    job = {"parity": True, "expect": GIVEN, "replicas": 1, "env": {"PYTHONPATH": code}}
    assert [source(quake(**job))[-16:] for _ in range(2)] == ["0 from the cache", "1 from the cache"]
    (code / "trainer.py").write_text((code / "trainer.py").read_text() + "# changed\n")
    assert source(quake(**job)).endswith("0 from the cache")


@pytest.mark.slow
def test_runs_at_the_same_time_measure_each_seed_once(quake, tmp_path):
    quake(replicas=1, steps=1)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        runs = list(pool.map(lambda _: quake(parity=True, replicas=1, steps=25), range(2)))
    assert sorted(path.name for path in tmp_path.glob("run-*/baselines/*")) == ["seed-0", "seed-1", "seed-2"]
    assert runs[0].timeline.baseline.curves == runs[1].timeline.baseline.curves


@pytest.mark.slow
def test_a_stored_run_can_be_the_baseline_unless_it_had_faults(quake):
    stored = quake(steps=20, replicas=2)
    run = quake(Kill(at_step=3), replicas=2, parity=True, expect={"baseline": stored.folder})
    assert "the stored run" in source(run)
    assert not (run.folder / "baselines").exists()
    with pytest.raises(BadInput, match=r"expect\.baseline: .* it had faults"):
        quake(parity=True, expect={"baseline": run.folder})


@pytest.mark.slow
def test_what_inductor_writes_and_reads_is_no_input_and_the_job_s_own_files_are(tmp_path):
    script = """
import os, random
from trainquake.host.probe.files.inputs import InputFingerprint
from torch._inductor.codecache import PyCodeCache
from trainquake.host.protocol.settings import SETTINGS

SETTINGS.run_dir = "/none"

def fingerprint(read):
    inputs = InputFingerprint()
    # As autotuning does, it picks another kernel each time.
    PyCodeCache.load(f"block_size = {random.random()}")
    open("data", "w").write(read)
    open("data").read()
    return inputs.fingerprint()

fingerprint("")
print(fingerprint("one") == fingerprint("one"), fingerprint("one") == fingerprint("two"))
os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.dirname(os.getcwd())
PyCodeCache.load = lambda source: None
print(fingerprint("one") == fingerprint("two"))
"""
    (tmp_path / "job").mkdir()
    env = os.environ | {
        "TRAINQUAKE_AGENT": "/none/probes",
        "TMPDIR": str(tmp_path),
    }
    env.pop("TORCHINDUCTOR_CACHE_DIR", None)
    said = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path / "job", env=env, text=True)
    assert said.split() == ["True", "False", "False"]


@pytest.mark.slow
def test_a_stale_curve_in_the_cache_is_measured_again_and_fails_no_run(quake, tmp_path):
    job = {"parity": True, "expect": GIVEN, "replicas": 1}
    quake(**job)
    (path,) = (tmp_path / "cache" / "baselines").glob("*.json")
    entry = json.loads(path.read_text())
    entry["curve"] |= {
        "loss": {step: 2 * loss for step, loss in entry["curve"]["loss"].items()},
        "by_replica": {},
    }
    path.write_text(json.dumps(entry))
    assert [source(quake(**job))[-16:] for _ in range(2)] == ["0 from the cache", "1 from the cache"]


@pytest.mark.slow
def test_other_seeds_are_run_only_if_the_loss_leaves_the_narrowest_band(quake):
    def seeds(run):
        return sorted(path.name for path in run.folder.glob("baselines/*"))

    abort = {"kind": "collective-abort", "target": "replica:1", "at_step": 8}
    healthy = quake(abort, parity=True, replicas=2, steps=30)
    assert healthy.verdict == "pass" and seeds(healthy) == ["seed-0"]
    planted = quake(abort, parity=True, replicas=2, steps=30, bug="shuffled-labels")
    planted.assert_fails("loss-parity")
    assert seeds(planted) == ["seed-0", "seed-1", "seed-2"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("expect", "is_run"), [({}, False), ({"min_loss_drop": "1%"}, True), ({"skip": ["gradient-mean"]}, True)]
)
def test_a_baseline_is_left_out_only_where_relations_stand_in_for_it(quake, expect, is_run):
    run = quake(Kill(at_step=3), parity=True, expect={"run_baseline": "if-needed", **expect})
    run.assert_passed()
    assert run.checks["loss-parity"].verdict == ("pass" if is_run else "skipped")
    assert bool(list(run.folder.glob("baselines/seed-*"))) == is_run
    if not is_run:
        assert "the loss against a fault-free run" in open_run(run.folder).summary
        with pytest.raises(AssertionError, match="run_baseline"):
            run.assert_loss_parity()
