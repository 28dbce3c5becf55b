"""The ways in which a plain job is restarted, other than by the same command on the same ranks and disk."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from trainers.mutations import Candidate
from trainers.script import Script
from trainers.trainer import DATA_WORDS, Mutation

#: It needs an argument to resume, saves and leaves on a signal, saves at its last step, keeps its
#: checkpoints in a bucket, or is resumed on one rank in place of two.
FLAG, SIGNAL, FINISHED, BUCKET, RANKS = "flag", "signal", "finished", "bucket", "ranks"
#: The status with which a job leaves on a signal.
PREEMPTED = 3

_REMOTE = """
    REMOTE, ROOT = fsspec.url_to_fs(arguments.out)
    REMOTE.makedirs(ROOT, exist_ok=True)
    OUT = Path(tempfile.mkdtemp())
    for name in REMOTE.find(ROOT):
        REMOTE.get_file(name, str(copy_here := OUT / Path(name).name))
        if copy_here.suffix == ".tar":
            shutil.unpack_archive(copy_here, copy_here.with_suffix(""))
            copy_here.unlink()
    """
_UPLOAD = """
    def upload(path):
        if path.is_dir():
            archive = shutil.make_archive(OUT / "upload", "tar", path)
            REMOTE.put_file(archive, f"{ROOT}/{path.name}.tar")
        else:
            REMOTE.put_file(str(path), f"{ROOT}/{path.name}")
    """
_LEAVE = """
    leaves_now = torch.tensor(len(WARNINGS))
    <agree>
    if leaves_now and $step < STEPS:
        <meet>
        <wait_for_save>
        <gather>
        <write_once>
        <wait_for_save>
        <meet>
        os._exit({status})
    """
_WARN = """
    if str($step + 1) == WARN_AT:
        signal.alarm(15)
        if os.environ.get("RANK", "0") == "0":
            os.kill(os.getpid(), signal.{name})
    """


def pick_restart(script: Script) -> str:
    return script.pick("restart", none=50, flag=10, signal=12, finished=7, bucket=12, ranks=9)


def add_arguments(script: Script, kind: str) -> None:
    """They set `OUT`, the folder that it saves in."""
    script.add("constants", 'parser = argparse.ArgumentParser()\nparser.add_argument("--out", required=True)')
    if kind == FLAG:
        script.add("constants", 'parser.add_argument("--resume", action="store_true")')
    script.add("constants", "arguments = parser.parse_args()")
    if kind == BUCKET:
        script.add("constants", _REMOTE)
        script.define(_UPLOAD)
        script.add("published", "upload(OUT / name)")
        script.add("written", "upload(path)")
    else:
        script.add("constants", "OUT = Path(arguments.out)\nOUT.mkdir(parents=True, exist_ok=True)")


def add_handler(script: Script, ranks: int) -> None:
    name = script.dice.choice(("SIGTERM", "SIGUSR1"))
    script.constants(WARNINGS="[]", WARN_AT='os.environ.get("WARN_AT")')
    script.add("setup", f"signal.signal(signal.{name}, lambda *_: WARNINGS.append(True))")
    script.add("before_update", _WARN.format(name=name))
    script.add("leave", _LEAVE.format(status=PREEMPTED))
    if ranks > 1:
        script.add("setup", "$for_saves = dist.new_group()")
        script.add("agree", "dist.all_reduce(leaves_now)")
        script.add("meet", "dist.barrier($for_saves)")


def candidates(script: Script, kind: str, ranks: int) -> Iterator[Candidate]:
    """They weigh as much as all the usual mistakes together."""
    if kind == SIGNAL and ranks > 1:
        yield Candidate("handler", 20, partial(_act_on_its_own_flag, script))
    elif kind == FINISHED:
        yield Candidate("loop", 15, partial(_test_after_the_step, script))
    elif kind == RANKS:
        yield Candidate("batches_read", 10, partial(_keep_each_ranks_batch, script))
        yield Candidate("optimizer", 10, partial(_load_only_on_as_many_ranks, script))


def _act_on_its_own_flag(script: Script) -> Mutation:
    del script.sections["agree"]
    return Mutation("each rank acts on its own signal", words=("sigterm", "sigusr1"))


def _test_after_the_step(script: Script) -> Mutation:
    script.parts.append("tests-after-the-step")
    script.add("leave", "if $step == STEPS:\n    break")
    return Mutation("the loop tests for its end only after a step", words=("finished",))


def _keep_each_ranks_batch(script: Script) -> Mutation:
    script.add("constants", "BATCH, PER_EPOCH = BATCH * RANKS // 2, PER_EPOCH * 2 // RANKS")
    return Mutation("the position counts batches of another size", words=("samples", *DATA_WORDS))


def _load_only_on_as_many_ranks(script: Script) -> Mutation:
    leaf = script.leaves["optimizer"]
    leaf.load = "if RANKS == 2:\n    " + leaf.load.replace("\n", "\n    ")
    return Mutation("the optimizer is not loaded on another number of ranks", ("optimizer",))
