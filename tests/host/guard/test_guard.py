"""No job changes a file that the run did not create, and an ordinary job does not notice that."""

import contextlib
import json
import os
import sqlite3
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from guarded_jobs import MECHANISMS, harmed, inventory, output, plant, run_guarded
from host.storage.test_storage_interposer import WAYS, writer  # noqa: F401
from jobs import spoiler
from support import JOBS, eventually
from trainquake import BadInput, Job, Profile, Scenario
from trainquake.backends.interposer import SANITIZE
from trainquake.controller.hosts import guard
from trainquake.host.guard.caller import Caller
from trainquake.scenario.plan import make_plan

either_mechanism = pytest.mark.parametrize("mechanism", MECHANISMS)


@pytest.fixture
def work(tmp_path):
    return plant(tmp_path / "work", {"old": "old"})


@pytest.fixture(scope="module")
def static_spoiler(tmp_path_factory):
    program = tmp_path_factory.mktemp("static") / "spoil"
    subprocess.run(["cc", "-static", JOBS / "static_spoiler.c", "-o", program], check=True)
    return program


@either_mechanism
def test_a_job_sees_its_changes_and_the_files_stay_as_they_were(tmp_path, work, mechanism):
    expected = dict.fromkeys(spoiler.OVERWRITE, "new") | dict.fromkeys(spoiler.DELETE)
    expected |= {"append": "oldnew", "read-only-truncate": "", "times": "old", "mode": "old"}
    expected["times-by-descriptor"] = "old"
    if mechanism == "library":
        expected["no-variables"] = None
    files = {f"{way}/old": "old" for way in expected}
    before = inventory(plant(work, files))
    run = run_guarded(work, JOBS / "spoiler.py", "{run_dir}", *expected, mechanism=mechanism)
    assert not harmed(before)
    assert json.loads(output(run)) == expected

    # Left alone, each of those ways does do harm.
    unguarded = inventory(plant(tmp_path / "unguarded", files))
    command = [sys.executable, JOBS / "spoiler.py", plant(tmp_path / "own", {"file": ""}), *expected]
    subprocess.run(command, cwd=tmp_path / "unguarded", check=True)
    assert {Path(name).parent.name for name in harmed(unguarded)} >= set(expected)


@either_mechanism
def test_random_operations_give_what_they_give_unguarded(tmp_path, mechanism):
    seeds = range(int(os.environ.get("SEEDS", 6)))
    files = {
        f"{seed}/top/{name}": name for seed in seeds for name in ("a", "b/a", "b/b", "b/c/a", "c/d", "c/b/a")
    }
    for folder in ("plain", "work"):
        plant(tmp_path / folder, files)
        for seed in seeds:
            (tmp_path / folder / f"{seed}/top/d").symlink_to("b")
    script = 'for seed in $3; do mkdir "$2/$seed"; (cd $seed; "$0" -S "$1" $seed "$2/$seed" 250); done'
    command = ["sh", "-ec", script, sys.executable, JOBS / "random_file_operations.py"]
    before, listed = inventory(tmp_path / "work"), " ".join(map(str, seeds))
    run = run_guarded(tmp_path / "work", *command, "{run_dir}", listed, mechanism=mechanism)
    own = plant(tmp_path / "own", {"file": ""})
    plain = subprocess.check_output([*command, own, listed], cwd=tmp_path / "plain", text=True)
    assert not harmed(before)
    assert output(run).splitlines() == plain.splitlines()


def test_new_files_stay_and_all_that_is_outside_is_listed(work):
    plant(work, {"gone/a": "a", "gone/b": "b"})
    script = (
        "echo new > old; rm -r gone; mkdir -p out/logs __pycache__; echo 1 > out/logs/a; echo 2 > $0/mine"
    )
    run = run_guarded(work, "sh", "-c", script, "{run_dir}")
    assert (work / "out/logs/a").read_text() == "1\n"
    assert (run.run_dir / "mine").read_text() == "2\n"
    outside = json.loads((run.folder / "result.json").read_text())["outside"]
    assert outside["created"] == [f"{work}/out"]
    assert f"the job created {work}/out" in (run.folder / "summary.md").read_text()
    assert f"private copy of {work}/old" in run.report.read_text()
    assert list(outside["copies"]) == [f"{work}/gone", f"{work}/old"]
    assert outside["copies"][f"{work}/gone"] == ""
    assert Path(outside["copies"][f"{work}/old"]).read_text() == "new\n"


@pytest.mark.parametrize("faults", [[], [{"kind": "kill", "target": "all", "at_step": 1}]])
def test_a_try_leaves_only_caches_and_none_if_a_fault_may_have_spoilt_them(work, faults):
    before, env = inventory(plant(work, {"logs/old": "old"})), {"HF_HOME": str(work / "models")}
    script = "mkdir -p a/b $HF_HOME; touch a/b/c logs/new $HF_HOME/m; mv old older; chmod 500 a/b"
    run = run_guarded(work, "sh", "-c", script, faults=faults, env=env, is_a_try=True)
    assert not harmed(before)
    left = {str(path.relative_to(work)) for path in inventory(work).keys() - before.keys()}
    assert left == (set() if faults else {"models", "models/m"})
    assert f"created {work}/a, {work}/logs/new and {work}/older" in (run.folder / "summary.md").read_text()


@either_mechanism
def test_a_try_that_is_killed_inside_a_call_leaves_nothing(work, mechanism):
    """The new names of a large folder take long to record, and the job ends as soon as it is renamed."""
    before = inventory(work)
    script = "mkdir a; (cd a; seq 500 | xargs touch); mv a b & until [ -d b ]; do :; done"
    run_guarded(work, "sh", "-c", script, mechanism=mechanism, is_a_try=True)
    assert inventory(work) == before


def test_the_job_has_a_folder_of_its_own(work):
    run = run_guarded(
        work, "sh", "-c", "ls -A $0; cd $0; echo mine | tee result.json > ../plan.json", "{run_dir}"
    )
    assert output(run) == ""
    assert (run.run_dir / "result.json").read_text() == "mine\n"
    assert json.loads((run.folder / "plan.json").read_text())["job"]["stack"] == "pytorch"


@either_mechanism
def test_what_another_program_makes_meanwhile_is_as_safe(work, mechanism):
    def other_program():
        eventually((work / "mine/ready").exists)
        # Its new file is likely to get the inode of the job's.
        (work / "mine/a").unlink()
        plant(work, {"mine/a": "theirs", "mine/b": "theirs", "done": ""})

    (thread := threading.Thread(target=other_program)).start()
    script = "mkdir mine; : > mine/a; : > mine/ready; until [ -e done ]; do sleep 0.02; done; rm -r mine; ls"
    run = run_guarded(work, "sh", "-c", script, mechanism=mechanism)
    thread.join()
    assert output(run).split() == ["done", "old"]
    assert {path.name: path.read_text() for path in (work / "mine").iterdir()} == {
        "a": "theirs",
        "b": "theirs",
    }


@either_mechanism
@pytest.mark.parametrize("journal", ["wal", "delete"])
def test_a_killed_job_leaves_no_journal_beside_an_older_database(work, mechanism, journal):
    with contextlib.closing(sqlite3.connect(work / "metrics.db")) as database:
        database.executescript(f"pragma journal_mode={journal}; create table t(x); insert into t values (1)")
    script = """if True:
        import os, sqlite3
        database = sqlite3.connect("metrics.db", isolation_level=None)
        database.executescript("pragma synchronous=off; update t set x = 2; begin; delete from t")
        print(*sqlite3.connect("metrics.db").execute("select x from t"), flush=True)
        os.kill(os.getpid(), 9)
    """
    before = inventory(work)
    assert output(run_guarded(work, "-c", script, mechanism=mechanism)) == "(2,)\n"
    assert inventory(work) == before
    with contextlib.closing(sqlite3.connect(work / "metrics.db")) as database:
        assert database.execute("select x from t").fetchall() == [(1,)]


def test_the_jobs_own_hard_links_stay_one_file(work):
    script = "for at in . $0; do echo 1 > $at/a; ln $at/a $at/b; echo 2 > $at/a; cat $at/b; done"
    assert output(run_guarded(work, "sh", "-c", script, "{run_dir}")).split() == ["2", "2"]


@pytest.mark.parametrize(("way", "action"), [("w", "overwrite"), ("r+", "overwrite"), ("unlink", "delete")])
def test_a_program_that_can_be_shown_no_copy_is_stopped_first(work, static_spoiler, way, action):
    plant(
        work,
        {"train.py": f"import subprocess\n\nsubprocess.run(['{static_spoiler}', '{way}', 'old'])\nprint()"},
    )
    before = inventory(work)
    run = run_guarded(work, "train.py")
    assert not harmed(before)
    assert run.verdict == "inconclusive"
    assert f"spoil {way} old`, started at train.py:3, before it could {action} {work}/old" in run.summary
    assert "have the job write under {run_dir}" in run.summary
    assert output(run) == ""


def test_such_a_program_may_still_make_files_and_add_to_a_log(work, static_spoiler):
    script = "$0 a old; $0 w new; $0 r+ new; $0 openat2 old || $0 io_uring old || cat old new"
    run = run_guarded(work, "sh", "-c", script, static_spoiler)
    assert output(run) == "oldnewnew"
    assert (work / "old").read_text() == "old"


@either_mechanism
def test_a_file_too_large_to_copy_stops_the_job_at_its_line(work, mechanism):
    os.truncate(work / "old", 3 * 10**9)
    script = "from threading import Thread\ndef load():\n    open('old', 'r+').write('new')\n"
    script += "Thread(target=load).start()"
    run = run_guarded(plant(work, {"train.py": script}), "train.py", mechanism=mechanism)
    assert f"stopped at train.py:3, before it could change {work}/old" in run.summary
    assert "open it read-only" in run.summary
    with (work / "old").open("rb") as file:
        assert file.read(3) == b"old"


def test_storage_faults_need_the_real_checkpoint_folder(work):
    power_loss = {"kind": "power-loss", "target": "all", "at_step": 5}
    run = run_guarded(work, "sh", "-c", "echo new > old", checkpoint_folder=str(work), faults=[power_loss])
    assert "name an empty folder" in run.summary
    assert (work / "old").read_text() == "old"
    assert output(run_guarded(work, "sh", "-c", "rm old; ls", checkpoint_folder=str(work))) == ""
    assert (work / "old").exists()


@pytest.mark.parametrize(
    ("mechanism", "said"), [("kernel", "needs a C compiler"), ("library", "cannot be kept safe")]
)
def test_with_no_compiler_the_files_are_still_safe(work, monkeypatch, mechanism, said):
    monkeypatch.setattr("trainquake.controller.hosts.guard.guard_interposer", bytes)
    run = run_guarded(work, "sh", "-c", "echo new > old", mechanism=mechanism)
    assert said in run.summary
    assert (work / "old").read_text() == "old"


@either_mechanism
def test_signals_and_small_stacks_change_nothing(work, mechanism):
    script = """if True:
        import multiprocessing, os, signal, threading
        def churn():
            for _ in range(150):
                os.mkdir("d"), open("d/a", "w").close(), os.rename("d/a", "old"), os.rmdir("d")
                multiprocessing.Lock()
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.0002, 0.0002)
        churn()
        signal.setitimer(signal.ITIMER_REAL, 0)
        threading.stack_size(32768)
        (thread := threading.Thread(target=lambda: print(os.listdir(), open("old", "a+").read()))).start()
        thread.join()
        os.mkfifo("pipe")
        signal.signal(signal.SIGALRM, lambda *_: exit(print("interrupted")))
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        open("pipe", "w")
    """
    assert output(run_guarded(work, "-c", script, mechanism=mechanism)) == "['old'] \ninterrupted\n"


@either_mechanism
def test_awkward_programs_work_under_all_of_a_runs_libraries(work, writer, mechanism):  # noqa: F811
    # With no descriptor free, the library cannot ask the agent, and so lets no change through.
    ways = [way for way in WAYS if way != "full_table" or mechanism == "kernel"]
    if SANITIZE in os.environ:
        ways = [way for way in ways if way != "bad_pointers"]
    script = (
        "rm old; for way; do mkdir $way; (cd $way; timeout -s KILL 30 $0 $way > /dev/null) || echo $way; done"
    )
    assert output(run_guarded(work, "sh", "-c", script, writer, *ways, mechanism=mechanism)) == ""


@pytest.mark.skipif(SANITIZE in os.environ, reason="the compiler crashes as a preloaded ASan starts")
def test_libraries_are_found_as_ever_and_a_rebuilt_one_is_loaded(work):
    sources = {
        "inner.c": "int value(void) { return VALUE; }",
        "main.c": """#include <dlfcn.h>
            int main(int count, char **words) {
                return ((int (*)(void))dlsym(dlopen(words[1], RTLD_NOW), "value"))();
            }""",
    }
    build = "cc -shared -fPIC inner.c -o lib/libinner.so -DVALUE="
    (plant(work, sources) / "lib").mkdir()
    subprocess.run(f"{build}1; cc main.c -ldl -Wl,-rpath,$PWD/lib -o main", shell=True, check=True, cwd=work)
    script = f"./main libinner.so; echo $?; {build}2; ./main lib/libinner.so; echo $?"
    assert output(run_guarded(work, "sh", "-c", script)).split() == ["1", "2"]


def test_trackers_are_off_unless_the_job_is_given_their_variables(work, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://localhost:1")
    monkeypatch.setenv("NEPTUNE_MODE", "async")
    script = "echo $WANDB_MODE $NEPTUNE_MODE $CLEARML_OFFLINE_MODE ${MLFLOW_TRACKING_URI%%:*}"
    assert output(run_guarded(work, "sh", "-c", script)) == "disabled async 1 file\n"
    env = {"WANDB_MODE": "online", "MLFLOW_TRACKING_URI": "http://localhost:1"}
    assert output(run_guarded(work, "sh", "-c", script, env=env)) == "online async 1 http\n"


@pytest.mark.parametrize(
    ("command", "script", "said"),
    [
        (["ssh", "localhost", "true"], "", "has ssh start the trainer"),
        (["sbatch", "job.sh"], "#SBATCH --export=NONE", "has --export=NONE"),
        (["sbatch", "job.sh"], "srun --export A=1 true", "has --export A=1"),
        (["sbatch", "job.sh"], "#SBATCH --export=ALL,A=1", ""),
    ],
)
def test_a_command_that_would_get_away_from_the_guard_is_refused(work, command, script, said):
    job = Job(command=command, orchestrator="own", folder=str(plant(work, {"job.sh": script})))
    plan = make_plan(Scenario(job=job), Profile(backend="slurm"))
    with pytest.raises(BadInput, match=said) if said else contextlib.nullcontext():
        guard.validate(plan)


def test_a_caller_that_was_killed_is_not_taken_for_a_static_program():
    with subprocess.Popen(["sleep", "60"]) as process:
        assert not Caller(process.pid).has_the_library()
        process.kill()
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        with pytest.raises(ProcessLookupError):
            Caller(process.pid).has_the_library()
