"""Composes a job that has no torchft, and resumes from its checkpoints."""

from __future__ import annotations

import random

from trainers import data, extras, models, optimizers, plain_mutations, recording, restarts, saving
from trainers.mutations import mutate
from trainers.noise import Noise
from trainers.script import Leaf, Script
from trainers.trainer import DATA_WORDS, Trainer

#: The steps between two saves, and those of an epoch. The first two saves are in mid-epoch, and the second
#: is past the first epoch, so any mistake in the data shows in a resume from those two.
_RHYTHMS = ((4, 6), (5, 8), (6, 8), (6, 9), (7, 10), (8, 6))
_DOCSTRING = """
    A generated trainer: python train.py --out FOLDER

    With RECORD=FILE it writes down what it does. DIE_AT=N kills it after step N, and PIN_NOISE=1 seeds its
    noise from the step. WARN_AT=N has it signal itself in step N, if it has a handler.
    """
_HEAD = """
    RECORD, DIE_AT, PIN_NOISE = map(os.environ.get, ("RECORD", "DIE_AT", "PIN_NOISE"))
    """
_TRAINING = """
    if found := sorted(OUT.glob("checkpoint*")):
        <read>
        <restore>
    <after_load>

    while $step < STEPS:
        <step_begins>
        <micro_batches>
        <set_rate>
        if RECORD:
            in_use = [
                <in_use>
            ]
            note(step=$step + 1, in_use=digest(leaves(in_use)))
        <before_update>
        <wait_for_save>
        <update>
        <zero_grad>
        $step += 1
        <advances>
        <logging>
        if $step % SAVE_EVERY == 0:
            <evaluate>
            <gather>
            <write_once>
            <after_write>
        <after_save>
        if RECORD:
            note(step=$step, weights=digest(leaves(list($model.parameters()))))
        if str($step) == DIE_AT:
            os.kill(os.getpid(), signal.SIGKILL)
        <leave>
    <wait_for_save>
    <ending>
    """
_LEAVING = """
    dist.barrier()
    time.sleep(0.1)  # Gloo deadlocks if its group is freed while its thread is still letting go of a tensor.
    dist.destroy_process_group()
    """
_FROM_ALL_RANKS = """
    def from_all_ranks(value):
        values = [None] * RANKS
        dist.all_gather_object(values, value)
        return values
    """


def plain_trainer(dice: random.Random) -> Trainer:
    script = Script(dice)
    restart = restarts.pick_restart(script)
    chance = {restarts.RANKS: 1, restarts.SIGNAL: 0.5, restarts.BUCKET: 0}.get(restart, 0.05)
    ranks = 2 if script.maybe("two-ranks", chance) else 1
    save_every, epoch = dice.choice(_RHYTHMS)
    steps = 4 * save_every + (0 if restart == restarts.FINISHED else dice.choice((0, 0, 2, 3)))
    kind = data.pick_data(script, ranks)
    has_epochs = kind in data.WITH_EPOCHS
    restarts.add_arguments(script, restart)
    script.add("constants", _HEAD)
    script.constants(SEED=dice.randrange(1000), STEPS=steps, SAVE_EVERY=save_every, BATCH=dice.choice((6, 8)))
    script.constants(ACCUMULATE=dice.choice((2, 3)) if script.maybe("accumulation", 0.3) else 1)
    if has_epochs:
        script.constants(EPOCH=epoch)
    for text in (recording.NOTE, recording.DIGEST, recording.LEAVES, recording.PIN_NOISE, saving.PUBLISH):
        script.define(text)
    if ranks > 1:
        script.add("constants", 'RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])')
        script.add("setup", 'dist.init_process_group("gloo")')
        script.define(_FROM_ALL_RANKS)
    if restart == restarts.RANKS:
        script.constants(BATCH="BATCH * 2 // RANKS")

    _add_parts(script, kind, ranks)
    file_format = saving.pick_format(script)
    if restart == restarts.SIGNAL:
        restarts.add_handler(script, ranks)
    candidates = [
        *plain_mutations.candidates(script, has_epochs, ranks),
        *restarts.candidates(script, restart, ranks),
    ]
    mutations = mutate(script, candidates)
    saving.add_saving(script, file_format)
    _add_micro_batches(script, kind, ranks)
    _add_loop(script, ranks, restart)
    return Trainer(
        family="plain",
        source=script.source(_DOCSTRING),
        parts=tuple(script.parts),
        mutations=mutations,
        steps=steps,
        ranks=ranks,
        restart=restart,
        save_every=save_every,
        epoch=epoch if has_epochs else 0,
    )


def _add_parts(script: Script, kind: str, ranks: int) -> None:
    noise = Noise(script, ranks)
    script.keep_value("step", "0").words = DATA_WORDS
    task = "tokens" if kind == "packing" else script.pick("task", classes=3, regression=2)
    precision = script.pick("precision", none=7, amp=2, master=1.3)
    norm = script.pick("norm", none=3, LayerNorm=1, BatchNorm1d=1 if ranks == 1 and task != "tokens" else 0)
    has_dropout = script.maybe("dropout", 0.4)
    models.add_model(script, task, has_dropout, norm, "torch.bfloat16" if precision == "master" else "")
    net = _add_pass(script, ranks)
    optimizers.add_optimizer(script, precision)
    optimizers.add_schedule(script, "$step")
    extras.add_ema(script)
    extras.add_curriculum(script)
    # Each rank would have its own, and only rank 0 saves.
    if ranks == 1:
        extras.add_loss_balance(script)
        extras.add_negatives(script)
    _add_files(script, ranks, must_export=norm == "BatchNorm1d")
    data.add_data(script, kind, noise, ranks)
    if has_dropout:
        noise.uses_global("torch")
    extras.add_bookkeeping(script, "$step", "losses-{RANK}" if ranks > 1 else "losses")
    extras.add_warm_up(script, net)
    _rebuild_some(script)


def _add_pass(script: Script, ranks: int) -> str:
    """Returns the module that is called."""
    compiled = "none" if ranks > 1 else script.pick("compiled", none=23, model=1, function=1)
    backend = script.dice.choice(("eager", "aot_eager"))
    net, function = "$model", "predict"
    if ranks > 1:
        net = "$net"
        script.add("setup", "$net = nn.parallel.DistributedDataParallel($model)")
    elif compiled == "model":
        net = "$net"
        script.add("setup", f'$net = torch.compile($model, backend="{backend}")')
    elif compiled == "function":
        function = "$compiled"
        script.add("setup", f'$compiled = torch.compile(predict, backend="{backend}")')
    models.add_pass(script, net, function, is_ddp=ranks > 1)
    return net


def _on_rank_0(statements: str, ranks: int) -> str:
    return f"if RANK == 0:\n    {statements}" if ranks > 1 else statements


def _add_files(script: Script, ranks: int, must_export: bool) -> None:
    """The best model, and the one that is shipped."""
    if script.maybe("evaluation", 0.45):
        extras.add_evaluation(script)
        if script.maybe("best", 0.55):
            script.keep_value("best_score", "math.inf").aliases = ("best.pt",)
            script.add("keep_best", _on_rank_0('publish($model.state_dict(), "best.pt")', ranks))
            script.add(
                "evaluate",
                """
                score += max(0, $step - SAVE_EVERY)  # As if the model overfitted early.
                if score < $best_score:
                    $best_score = score
                    <keep_best>
                """,
            )
        else:
            script.add("evaluate", 'print("held-out loss", score)')
    if script.maybe("export", 1 if must_export or script.sections["shipped"] else 0.4):
        script.add("ending", 'shipped = {\n    "model": $model.state_dict(),\n    <shipped>\n}')
        script.add("ending", _on_rank_0('publish(shipped, "final.pt")', ranks))


def _rebuild_some(script: Script) -> None:
    """What follows from the step need not be saved."""
    for name in ("updates", "lessons"):
        if name in script.leaves and script.maybe(f"{name}-rebuilt", 0.2):
            script.leaves[name].save, script.leaves[name].load = "", f"${name} = $step"
    if "scheduler" in script.leaves and script.maybe("scheduler-rebuilt", 0.2):
        replay = "for _ in range($step):\n    $scheduler.step()"
        advance = script.leaves.pop("scheduler").advance
        # It has to come before the optimizer's load, since it changes the learning rate.
        first = {"step": script.leaves["step"], "scheduler": Leaf("scheduler", "", replay, advance)}
        script.leaves = first | script.leaves


def _add_micro_batches(script: Script, kind: str, ranks: int) -> None:
    accumulates = "accumulation" in script.parts
    key = "1000 * $step" + " + 100 * micro" * accumulates + " + 50 * RANK" * (ranks > 1)
    pin = f"if PIN_NOISE:\n    key = {key}\n    pin_noise(key)\n    <pins>"
    # The nearest row is the sample, whatever noise has been added to it.
    samples = "y.tolist()" if kind == "packing" else "torch.cdist(x, inputs).argmin(1).tolist()"
    note = f"if RECORD:\n    note(step=$step + 1, samples={samples})"
    fetch = ["<fetch>", pin] if kind in data.LOADERS else [pin, "<fetch>"]
    script.add("micro_batch", "\n".join([*fetch, note, "<augment>", "<pass>"]))
    loop = "for micro in range(ACCUMULATE):\n    <micro_batch>"
    script.add("micro_batches", loop if accumulates else "<micro_batch>")


def _add_loop(script: Script, ranks: int, restart: str) -> None:
    script.write_leaves()
    if script.layout == "class":
        script.add_state_functions(copied=False)
        script.add("gather", "checkpoint = $state_dict()")
        script.add("restore", "$load_state_dict(checkpoint)")
    else:
        script.add("gather", "checkpoint = {\n    <entries>\n}")
        script.add("restore", "<loads>")
    script.add("write_once", _on_rank_0("<write>", ranks))
    if ranks > 1:
        script.add("ending", _LEAVING)
    training = _TRAINING
    if restart == restarts.FLAG:
        training = training.replace("if found := sorted(", "if found := arguments.resume and sorted(")
    if "tests-after-the-step" in script.parts:
        training = training.replace("while $step < STEPS:", "while True:")
    script.add("training", training)
