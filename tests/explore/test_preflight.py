"""`trainquake doctor --cluster`, on the local backend. backends/test_contract.py runs it in each lab."""

import sys

import pytest

from support import JOBS, cli, doctor_lines

QUICK = '[job.timeouts]\nheartbeat = "700ms"\ncollective = "1s"\njoin = "1500ms"\n'


@pytest.fixture
def doctor(tmp_path):
    def run(profile):
        (tmp_path / "profile.toml").write_text(profile)
        done = cli("doctor", "--cluster", tmp_path / "profile.toml", "--out", tmp_path / "out")
        lines = doctor_lines(done.stdout)
        assert done.returncode == ("broken" in lines), done.stdout + done.stderr
        return lines

    return run


def command(*flags):
    return f"[job]\ncommand = {[sys.executable, str(JOBS / 'trainer.py'), *flags]!r}\nreplicas = 2\n"


def test_a_backend_that_cannot_be_reached_is_one_line(doctor, monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")
    lines = doctor('backend = "docker"')
    assert list(lines) == ["broken"] and "start one, or set DOCKER_HOST" in lines["broken"][0]


def test_a_job_that_cannot_start_is_told_of_and_no_fault_is_called_tried(doctor):
    lines = doctor('[job]\ncommand = ["sh", "-c", "echo no such flag; exit 7"]\nreplicas = 1')
    (broken,) = lines["broken"]
    assert "did not start" in broken and "no such flag" in broken and "The logs are in" in broken
    assert not [line for line in lines["ok"] if "landed" in line]
    assert any("(kill): not tried" in line for line in lines["missing"])


@pytest.mark.slow
def test_a_profile_that_claims_a_gpu_is_held_to_it(doctor):
    profile = f'device = "rocm"\n{command("--min-replicas=2")}{QUICK}[expect]\nmax_recovery = "20s"'
    lines = doctor(profile.replace("[job]", "[local]\ngpus = [50, 51]\n[job]", 1))
    said = "\n".join(lines["broken"])
    assert "the profile asks for rocm, and ranks ran on cpu" in said
    assert not [line for line in lines["ok"] if "landed" in line]
    assert any("HSA_NO_SCRATCH_RECLAIM" in line for line in lines["warning"])


@pytest.mark.slow
def test_a_fault_that_the_job_fails_is_named_and_the_rest_are_still_tried(doctor):
    lines = doctor(command("--min-replicas=2", "--bug=unsaved-scheduler") + QUICK)
    assert [line.partition(":")[0] for line in lines["broken"]] == [
        "process faults (kill)",
        "lost hosts (host-loss)",
    ]
    assert all("learning rate" in line and "state dict" in line for line in lines["broken"])
    assert any("(collective-delay) landed" in line for line in lines["ok"])


def test_bad_input_is_refused(tmp_path):
    assert cli("doctor", "--cluster", tmp_path / "none.toml").returncode == 2
    assert "give a profile too" in cli("doctor", "--out", tmp_path).stderr
