"""What a power loss leaves, and whose files a fault touches, for programs with no torch."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from support import eventually
from trainquake.host.injectors.storage import damage_newest
from trainquake.host.plugins.injection import Missed
from trainquake.host.protocol.messages import HeldUp
from trainquake.host.storage import snapshots
from trainquake.host.system import files
from trainquake.host.system.permissions import remove_tree
from watched_folder import as_an_ordinary_user, watched_folder

SAVE = "echo new > tmp; "
DAMAGES = ["flip", "truncate", "delete"]
#: As a program does that makes its own system calls.
UNSEEN = "env -u LD_PRELOAD"


@pytest.fixture
def disk(tmp_path):
    with watched_folder(tmp_path) as folder:
        yield folder


@pytest.mark.parametrize(
    ("script", "loses_names", "left"),
    [
        (SAVE + "sync tmp; mv tmp last; sync .", True, "new"),
        (SAVE + "sync tmp; mv tmp last", True, "old"),
        (SAVE + "sync tmp; mv tmp last", False, "new"),
        (SAVE + "mv tmp last", False, ""),
        (SAVE + "mv tmp last; sync .", True, ""),
        (SAVE + "mv tmp last; sync", True, "new"),
        (SAVE + "ln -f tmp last; rm tmp", False, ""),
        (SAVE + f"{UNSEEN} mv tmp last; sync .", True, ""),
        (SAVE + f"{UNSEEN} mv tmp last; sync last .", True, "new"),
        ("echo new > last", True, "old"),
        ("rm last", True, "old"),
        ("rm last; sync .", True, None),
        (SAVE + "cp tmp last; rm tmp; sync last", True, "new"),
        ("echo new > ../tmp; mv ../tmp last; sync .", True, ""),
        ("echo new > ../tmp; sync ../tmp; mv ../tmp last; sync .", True, "new"),
        ("echo new > ../tmp; sync; mv ../tmp last; sync .", True, "new"),
        ("echo new | dd of=../tmp oflag=dsync; mv ../tmp last; sync .", True, "new"),
        ("sed -i s/old/new/ last; sync .", True, ""),
    ],
)
def test_only_what_was_synced_is_left(disk, script, loses_names, left):
    disk.another_program("echo theirs > theirs")
    disk.job(f"echo old > last; sync last .; {script}")
    disk.lose_power(loses_names)
    assert disk.texts() == {"theirs": "theirs"} | ({} if left is None else {"last": left})


def test_a_folder_goes_with_its_name(disk):
    disk.job("mkdir 1; echo a > 1/a; sync 1/a 1")
    assert disk.lose_power() == ["1", "1/a"]
    disk.job("mkdir 2; echo a > 2/a; sync 2/a 2; mv 2 3; sync .; rm -r 3")
    disk.lose_power()
    assert disk.texts() == {"3/a": "a"}


def test_what_the_run_did_not_write_there_is_left_alone(disk):
    disk.another_program("echo theirs > theirs")
    disk.job("mkdir ../other; echo far > ../other/a; ln -s ../other link; echo far > link/b; mv theirs moved")
    disk.lose_power()
    assert disk.texts() == {"moved": "theirs", "../other/a": "far", "../other/b": "far"}


#: What another program does first, what the job does, what the other does then, and where its file is.
OTHERS = {
    "linked in and opened": ("echo theirs > ../data", "ln ../data x; : <> x", "", ["x", "../data"]),
    "moved in while new": ("echo theirs > ../new", "mv ../new x", "", ["x"]),
    "in a folder that is moved in": ("", "mkdir ../d", "echo theirs > ../d/x; mv ../d d", ["d/x"]),
    "behind a link": ("echo theirs > ../data", "ln -s ../data x; : <> x", "", ["../data"]),
    "written again by the job": ("echo first > x", "echo theirs > x", "", ["x"]),
    "in the job's folder": ("", "mkdir d; echo own > d/own", "echo theirs > d/x", ["d/x"]),
    "in place of the job's": ("", "echo own > x; sync x .", "rm x; echo theirs > x", ["x"]),
    "under a name that the job freed": ("", "echo own > x; sync x .; rm x", "echo theirs > x", ["x"]),
    "a backup of the job's": ("", "echo theirs > own", "ln own x; ln own ../y", ["x", "../y"]),
    "a link in place of the job's folder": (
        "mkdir ../far; echo theirs > ../far/x",
        "mkdir d; echo own > d/own; sync; rm -r d",
        "ln -s ../far d",
        ["../far/x"],
    ),
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("way", OTHERS)
def test_no_fault_touches_another_programs_file(disk, way, damage):
    before, job, after, paths = OTHERS[way]
    disk.another_program(before)
    disk.job(f"echo own > first; {job}")
    disk.another_program(after)
    damaged = []
    with pytest.raises(Missed):
        while True:
            damaged += damage_newest(disk.watcher, damage, "")[0]
    disk.lose_power()
    assert str(disk.path / "first") in [file.path for file in damaged]
    left = {path: text for path, text in disk.texts().items() if path != "first"}
    assert left == dict.fromkeys(paths, "theirs")


@pytest.mark.parametrize("without", [[], ["_handle"], ["_handle", "birth_time"]])
def test_an_inode_number_that_comes_back_is_another_file(disk, monkeypatch, without):
    for source in without:
        # As on a file system that has no such thing.
        monkeypatch.setattr(files, source, lambda path: b"")
    disk.job("for n in $(seq 20); do echo own > own-$n; done; echo own > kept")
    numbers = {path.stat().st_ino for path in disk.path.glob("own-*")}
    # The clock that files are stamped by ticks every few milliseconds.
    time.sleep(0.02)
    disk.another_program("rm own-*; for n in $(seq 40); do echo theirs > other-$n; done")
    if not numbers & {path.stat().st_ino for path in disk.path.glob("other-*")}:
        pytest.skip("this file system used no number again")
    assert [file.path for file in damage_newest(disk.watcher, "flip", "")[0]] == [str(disk.path / "kept")]
    assert disk.lose_power() == ["kept"]
    assert list(disk.texts().values()) == ["theirs"] * 40


@pytest.mark.parametrize(
    "script",
    [
        "echo 12345678 > x",
        f"echo 12345678 > tmp; {UNSEEN} mv tmp x",
        "mkdir ../d; echo 12345678 > ../d/x; mv ../d/x x",
        "echo 12345678 > ../tmp; ln ../tmp x; rm ../tmp",
    ],
)
def test_the_runs_own_file_is_damaged_however_it_got_its_name(disk, script):
    disk.job(script)
    damage_newest(disk.watcher, "truncate", "")
    assert disk.texts() == {"x": "1234"}


def test_the_runs_own_links_are_damaged_together_but_for_one_elsewhere(disk):
    disk.job("mkdir 1; echo 12345678 > 1/a; ln 1/a last; ln 1/a ../export; mv 1 2; sync")
    modified = (disk.path / "last").stat().st_mtime_ns
    damage_newest(disk.watcher, "truncate", "")
    assert disk.lose_power() == []
    assert disk.texts() == {"2/a": "1234", "last": "1234", "../export": "12345678"}
    assert (disk.path / "last").stat().st_mtime_ns == modified


def locked_checkpoints(parent):
    """Run by the next test, in a process that modes bind."""
    with watched_folder(parent) as disk:
        disk.another_program("mkdir -m 0 ../theirs private; echo theirs > ../data; chmod 444 ../data")
        disk.job("mkdir 1; echo 12345678 > 1/a; ln ../data 1/data; chmod 200 1/a; sync; chmod 555 1")
        disk.job("mkdir 2; echo b > 2/b; chmod 0 2/b 2")
        assert not os.access(disk.path / "1", os.W_OK)
        state = disk.watcher.durability.crash_states()[snapshots.KILL]
        modes = {"1": 0o555, "1/a": 0o200, "1/data": 0o444, "2": 0, "2/b": 0}
        assert modes.items() <= {name: entry.mode for name, entry in state.items()}.items()
        (copy := Path(parent, "copy")).mkdir()
        store = snapshots.SnapshotStore(f"{disk.variables['TRAINQUAKE_AGENT']}.storage.snapshots")
        assert store.put_back(state, str(copy)) == list(state)
        assert (copy / "1/a").stat().st_size == 9 and (copy / "1").stat().st_mode & 0o777 == 0o555
        assert disk.lose_power() == ["2", "2/b"]
        damage_newest(disk.watcher, "truncate", "")
        status = (disk.path / "1/a").stat()
        assert (status.st_mode & 0o777, status.st_size) == (0o200, 4)
        disk.job("chmod 755 1; echo c > 1/c; chmod 555 1")
        damage_newest(disk.watcher, "delete", "")
        assert sorted(os.listdir(disk.path / "1")) == ["a", "data"] and not os.access(
            disk.path / "1", os.W_OK
        )
        os.symlink(Path(parent, "theirs"), copy / "link")
        remove_tree(disk.path), remove_tree(copy)
        left = {path.name: path.stat().st_mode & 0o777 for path in Path(parent).iterdir()}
        assert left == {"data": 0o444, "theirs": 0}


def test_read_only_and_unreadable_checkpoints_are_no_obstacle_to_an_ordinary_user(tmp_path):
    code = f"import host.storage.test_durability as tests; tests.locked_checkpoints({str(tmp_path)!r})"
    subprocess.run(
        [*as_an_ordinary_user(), sys.executable, "-c", code], cwd=Path(__file__).parents[2], check=True
    )


def test_the_agents_own_work_is_reported_while_it_lasts_and_no_other_time_is(disk):
    def reported():
        return sum(item.seconds for item in disk.said if isinstance(item, HeldUp))

    time.sleep(0.3)
    assert reported() == 0
    with disk.watcher.lock:
        eventually(lambda: reported() > 0.2)
