"""What a power loss leaves, for programs that the interposer sees through the C library alone."""

import os
import subprocess
import tempfile

import pytest

from trainquake.backends.interposer import storage_interposer
from trainquake.host.protocol.messages import WatchStorage
from trainquake.host.storage.watcher import StorageWatcher

SAVE = "echo new > tmp; "


@pytest.fixture
def disk(tmp_path):
    """Runs a shell script in a watched folder, and returns the files that a power loss then leaves."""
    (folder := tmp_path / "ck").mkdir()
    (folder / "theirs").write_text("a user's")
    (tmp_path / "storage.so").write_bytes(storage_interposer())
    with tempfile.TemporaryDirectory(dir="/tmp") as agent:
        settings = WatchStorage(folder=str(folder), library="", is_shared=False, follows_syncs=True)
        watcher = StorageWatcher(f"{agent}/probes.storage", settings, (said := []).append)
        env = {"TRAINQUAKE_AGENT": f"{agent}/probes", "TRAINQUAKE_ATTEMPT": "0/0", "PATH": os.defpath}
        env |= {"TRAINQUAKE_STORAGE": watcher.folder, "LD_PRELOAD": str(tmp_path / "storage.so")}

        def after(script, loses_names=True):
            subprocess.run(["sh", "-ec", script], cwd=folder, env=env, check=True)
            watcher.durability.lose(loses_names)
            assert [each for each in said if each["type"] == "gap"] == []
            left = {str(each.relative_to(tmp_path)): each for each in tmp_path.glob("[co]*/**/*")}
            return {name: each.read_text().strip() for name, each in left.items() if each.is_file()}

        yield after


@pytest.mark.parametrize(
    ("script", "loses_names", "left"),
    [
        (SAVE + "sync tmp; mv tmp last; sync .", True, "new"),
        (SAVE + "sync tmp; mv tmp last", True, "old"),
        (SAVE + "sync tmp; mv tmp last", False, "new"),
        (SAVE + "mv tmp last; sync .", True, ""),
        (SAVE + "mv tmp last; sync", True, "new"),
        ("echo new > last", True, "old"),
        ("rm last", True, "old"),
        ("rm last; sync .", True, None),
        (SAVE + "cp tmp last; rm tmp; sync last", True, "new"),
    ],
)
def test_only_what_was_synced_is_left(disk, script, loses_names, left):
    found = disk(f"echo old > last; sync last .; {script}", loses_names)
    assert found == {"ck/theirs": "a user's"} | ({} if left is None else {"ck/last": left})


def test_a_folder_goes_with_its_name(disk):
    assert "ck/1/a" not in disk("mkdir 1; echo a > 1/a; sync 1/a 1")
    assert disk("mkdir 2; echo a > 2/a; sync 2/a 2; mv 2 3; sync .; rm -r 3")["ck/3/a"] == "a"


def test_what_the_run_did_not_write_there_is_left_alone(disk):
    found = disk(
        "mkdir ../other; echo far > ../other/a; ln -s ../other link; echo far > link/b; mv theirs moved"
    )
    assert found == {"ck/moved": "a user's", "other/a": "far", "other/b": "far"}
