"""Having its files watched changes nothing else for a job."""

import os
import re
import shutil
import subprocess
import sys

import pytest

import outside_suite
from support import JOBS
from trainquake.backends.interposer import SANITIZE
from watched_folder import AS_A_RANK, watched_folder

WAYS = re.findall(r"^  WAY\((\w+)\)", (JOBS / "awkward_writer.c").read_text(), re.MULTILINE)


@pytest.fixture
def disk(tmp_path):
    with watched_folder(tmp_path) as folder:
        yield folder


@pytest.fixture(scope="module")
def writer(tmp_path_factory):
    program = tmp_path_factory.mktemp("writer") / "writer"
    build = ["cc", JOBS / "awkward_writer.c", "-pthread", "-ldl", "-Wl,-z,now", "-o", program]
    subprocess.run(build, check=True)
    return program


@pytest.mark.parametrize("way", WAYS)
def test_an_awkward_program_works(disk, writer, way):
    if way == "bad_pointers" and SANITIZE in os.environ:
        pytest.skip("the sanitizer's own wrappers follow those pointers")
    disk.run(writer, way)
    assert disk.watcher.ownership.identities()
    # A power loss could not be trusted after an fsync that nobody saw.
    assert bool(disk.events("gap")) == (way == "full_table")
    disk.run(writer, way, watched=False)


@pytest.mark.skipif(SANITIZE in os.environ, reason="the sanitizers make every frame larger")
def test_a_signal_handler_needs_little_more_stack(disk, writer):
    plain, watched = (int(disk.run(writer, "small_stack", watched=is_on)) for is_on in (False, True))
    assert watched - plain < 1024


def test_a_thread_that_holds_a_lock_of_its_own_does_not_wait_for_the_gil(disk):
    """The main thread keeps the GIL until the other's write is over, as one does that waits for SQLite."""
    disk.python("""
import ctypes, threading
sys.setswitchinterval(1000)
libc, keeping_the_gil = ctypes.CDLL(None), ctypes.PyDLL(None)
libc.fopen.restype = ctypes.c_void_p
stream = ctypes.c_void_p(libc.fopen(b"a", b"w"))
libc.flockfile(stream)
is_about_to = threading.Event()
writer = threading.Thread(target=lambda: (is_about_to.set(), libc.fwrite(b"ab", 1, 2, stream)))
writer.start()
is_about_to.wait()
libc.usleep(50_000)
keeping_the_gil.funlockfile(stream)
while keeping_the_gil.lseek(keeping_the_gil.fileno(stream), 0, os.SEEK_CUR) < 2:
    keeping_the_gil.usleep(1000)
""")
    assert disk.texts() == {"a": "ab"}


def test_threads_share_a_database_and_a_handler_dumps_their_stacks(disk):
    rows = disk.python("""
import faulthandler, signal, sqlite3, threading
faulthandler.register(signal.SIGUSR1, open("stacks", "w"))
db = sqlite3.connect("db", check_same_thread=False, isolation_level=None)
db.executescript("pragma synchronous = off; create table t(x)")
def insert():
    for number in range(15):
        db.execute("insert into t values(?)", [number])
threads = [threading.Thread(target=insert) for _ in range(3)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
signal.raise_signal(signal.SIGUSR1)
print(*db.execute("select count(*) from t").fetchone())
""")
    assert rows == "45\n" and "most recent call first" in (disk.path / "stacks").read_text()


def test_a_write_that_has_to_be_aligned_is_cut_where_it_can_be(disk):
    try:
        os.close(os.open(disk.path / "probe", os.O_WRONLY | os.O_CREAT | os.O_DIRECT))
    except OSError:
        pytest.skip("this file system has no O_DIRECT")
    disk.python("""
import mmap
for name, size in (("one", 512), ("three", 3 * 4096 + 512)):
    assert os.write(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_DIRECT), mmap.mmap(-1, size)) == size
""")
    halves = [event["path"] for event in disk.events("file-operation") if event["kind"] == "finish writing"]
    assert halves == ["three"]


def other_pythons():
    found = filter(None, (shutil.which(f"python3.{minor}") for minor in range(10, 16)))
    return [python for python in found if not subprocess.run([python, "-V"], capture_output=True).returncode]


@pytest.mark.parametrize("python", [sys.executable, *other_pythons()], ids=os.path.basename)
def test_each_operation_has_the_users_line(disk, python):
    script = disk.path.parent / "tr\u00e4in \\ \u8bad.py"
    lines = ["import pathlib, threading", "def save(name):", "    pathlib.Path(name).write_text('ab')"]
    lines += ["save('a')", "threading.Thread(target=lambda: list(map(os.mkdir, ['b']))).start()"]
    script.write_text(AS_A_RANK + "\n".join(lines), encoding="utf-8")
    real = subprocess.check_output([python, "-Ic", "import sys; print(sys.executable)"], text=True).strip()
    disk.run(real, "-ISB", "-Xutf8", script)
    first = AS_A_RANK.count("\n")
    seen = {(event["path"], event["line"]) for event in disk.events("file-operation")}
    assert seen == {("a", f"{script.name}:{first + 3}"), ("b", f"{script.name}:{first + 5}")}


@pytest.mark.slow
def test_cpythons_own_tests_give_the_same_results(disk):
    suites = ["test_os", "test_shutil", "test_posix", "test_tempfile", "test_fileio", "test_dbm"]
    # Debian's package leaves it out.
    probe = [outside_suite.python_with_its_tests(), "-Ic", "import test.test_sqlite3"]
    if subprocess.run(probe, capture_output=True).returncode == 0:
        suites.append("test_sqlite3")
    # So that every operation is numbered and every write is cut, as in a save.
    (startup := disk.path.parent / "startup").mkdir()
    (startup / "sitecustomize.py").write_text(AS_A_RANK)
    variables = disk.variables | {"PYTHONPATH": startup}
    assert outside_suite.differences(disk.library, variables, suites, folder=disk.path) == {}
    assert any(event["kind"] == "finish writing" for event in disk.events("file-operation"))
    assert disk.events("gap") == []
