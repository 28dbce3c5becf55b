"""Composes one replica of a torchft job."""

from __future__ import annotations

import random

from trainers import extras, models, optimizers, recording, replicated_mutations
from trainers.mutations import mutate
from trainers.script import Script
from trainers.trainer import DATA_WORDS, Trainer

_DOCSTRING = """
    One replica of a generated torchft trainer: SEED=0 OUT=FOLDER python train.py

    It writes down what it does in OUT/record-REPLICA.log.
    """
_HEAD = """
    SEED, OUT = int(os.environ["SEED"]), Path(os.environ["OUT"])
    REPLICA, REPLICAS = int(os.environ["REPLICA_GROUP_ID"]), int(os.environ["NUM_REPLICA_GROUPS"])
    RECORD = OUT / f"record-{REPLICA}.log"
    TIMEOUT = datetime.timedelta(seconds=2)
    """
_TRAINING = """
    $manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(timeout=TIMEOUT),
        state_dict=$state_dict,
        load_state_dict=$load_state_dict,
        min_replica_size=2,
        use_async_quorum=ASYNC_QUORUM,
        init_sync=False,
        replica_id=f"replica_{REPLICA}",
    )
    <wrapping>
    note(started=True)
    torch.manual_seed(1000 * SEED + REPLICA)
    pause = 0
    <loop>
    shipped = {
        "model": $model.state_dict(),
        <shipped>
    }
    torch.save(shipped, OUT / f"final-{REPLICA}.pt")
    time.sleep(0.2)  # The others may still be in the last allreduce.
    $manager.shutdown(wait=False)
    """
_LOOP = """
    while $manager.current_step() < STEPS:
        time.sleep(pause)
        <round>
        if committed:
            <on_commit>
            <advances>
            <now_and_then>
        <on_any_round>
        <logging>
        note(
            step=$manager.current_step(),
            committed=committed,
            contributed=$manager.is_participating(),
            participants=$manager.num_participants(),
            state={
                <shared>
            },
        )
        # Steps are slow while a replica is missing, so that it is back long before the end.
        pause = 0 if $manager.num_participants() == REPLICAS else min(pause + 0.1, 1)
    """
_REDUCE = """
    def reduce_gradient(gradient):
        <before_reduce>
        <reduce>
    """
_SAFE_DDP = """
    class SafeDDP(torchft.DistributedDataParallel):
        @staticmethod
        def _comm_hook(state, bucket):
            reduce_gradient(bucket.buffer())
            done = torch.futures.Future()
            done.set_result(bucket.buffer())
            return done

    $net = SafeDDP($manager, $model)
    """
_REDUCTIONS = {
    "hook": "",
    "each": "for p in $model.parameters():\n    reduce_gradient(p.grad)",
    "flat": """
        flat = torch.cat([p.grad.flatten() for p in $model.parameters()])
        reduce_gradient(flat)
        for p, part in zip($model.parameters(), flat.split([p.numel() for p in $model.parameters()])):
            p.grad.copy_(part.view_as(p))
        """,
}
#: A heal moves the manager's step too, so the steps that have been acted on are part of the state.
_COMMITTED = "committed = $manager.current_step() > $steps_done\n$steps_done = $manager.current_step()"


def torchft_trainer(dice: random.Random) -> Trainer:
    script = Script(dice)
    sync = script.pick("sync", ddp=6, diloco=2, local_sgd=1.5)
    is_ddp, steps = sync == "ddp", 40 if sync == "ddp" else 32
    script.add("constants", _HEAD)
    script.constants(STEPS=steps, BATCH=32, ACCUMULATE=2 if script.maybe("accumulation", 0.3) else 1)
    script.constants(ASYNC_QUORUM=is_ddp and script.maybe("async-quorum", 0.5))
    if not is_ddp:
        script.constants(SYNC_EVERY=dice.choice((2, 3)))
    script.constants(PER_ROUND="ACCUMULATE" if is_ddp else "SYNC_EVERY * ACCUMULATE")
    # One epoch outlasts the job, so no sample has a reason to come twice.
    script.constants(ROWS="2 * STEPS * PER_ROUND * BATCH * REPLICAS")
    for text in (recording.NOTE, recording.DIGEST, recording.LEAVES):
        script.define(text)
    _add_parts(script, is_ddp)
    if is_ddp:
        _add_ddp_round(script)
    else:
        _add_local_round(script, sync)
    _note_shared_state(script, is_ddp)
    mutations = mutate(script, list(replicated_mutations.candidates(script, is_ddp)))
    script.write_leaves()
    script.add("loads", "note(healed=True)")
    script.add_state_functions(copied=True)
    script.add("training", _TRAINING)
    return Trainer(
        family="torchft",
        source=script.source(_DOCSTRING),
        parts=tuple(script.parts),
        mutations=mutations,
        steps=steps,
        sync=sync.replace("_", "-"),
        victim=dice.randrange(3),
        kill_at=dice.randint(8, 12),
    )


def _add_parts(script: Script, is_ddp: bool) -> None:
    script.add("setup", "torch.manual_seed(SEED)")
    task, norm = script.pick("task", classes=3, regression=2), script.pick("norm", none=2, LayerNorm=1)
    models.add_model(script, task, script.maybe("dropout", 0.3), norm)
    optimizers.add_optimizer(script, may_split=is_ddp)
    optimizers.add_schedule(script, "$manager.current_step()")
    extras.add_ema(script)
    extras.add_curriculum(script)
    if script.maybe("evaluation", 0.35):
        extras.add_evaluation(script)
        script.add(
            "now_and_then",
            'if $manager.current_step() % 10 == 0:\n    <evaluate>\n    print("held out", score)',
        )
    _add_data(script)
    extras.add_bookkeeping(script, "$manager.current_step()", "losses-{REPLICA}")
    extras.add_warm_up(script, "$model")


def _add_data(script: Script) -> None:
    """Fills `round_begins`, which comes after a synchronous heal, and `micro_batches`."""
    script.variable("shard", "REPLICA")
    if script.pick("position", by_step=1, counter=1) == "counter":
        script.keep_value("batches_read", "0", "$batches_read += PER_ROUND").words = DATA_WORDS
        script.add("place", "place = $batches_read")
    else:
        script.add("place", "place = $manager.current_step() * PER_ROUND")
    script.add("round_begins", "<place>")
    script.add("tables", "shuffled = torch.randperm(ROWS, generator=torch.Generator().manual_seed(SEED))")
    if script.pick("data", slicing=1, loader=1) == "slicing":
        script.add("fetch", "rows = shuffled[$shard::REPLICAS][place * BATCH : (place + 1) * BATCH]")
        script.add("fetch", "x, y = inputs[rows], targets[rows]")
    else:
        script.define("""
            def read_batches(shard, place):
                rows = shuffled[shard::REPLICAS][place * BATCH :].tolist()
                dataset = torch.utils.data.TensorDataset(inputs, targets)
                return iter(torch.utils.data.DataLoader(dataset, BATCH, sampler=rows))
            """)
        script.add("setup", "$loader_is_at = None")
        script.add(
            "fetch",
            """
            if $loader_is_at != ($shard, place):
                $batches = read_batches($shard, place)
            x, y = next($batches)
            $loader_is_at = ($shard, place + 1)
            """,
        )
    script.add("fetch", "place += 1\nnote(samples=x[:, :2].tolist())")
    if script.maybe("augmentation", 0.4):
        script.add("fetch", "x = x + 0.1 * torch.randn_like(x)")
    loop = "for micro in range(ACCUMULATE):\n    <fetch>\n    <pass>"
    script.add("micro_batches", loop if "accumulation" in script.parts else "<fetch>\n<pass>")


def _count_steps_done(script: Script) -> None:
    script.keep_value("steps_done", "0").is_mutable = False


def _add_ddp_round(script: Script) -> None:
    reduction = script.pick("reduction", hook=3, each=1, flat=1)
    models.add_pass(script, "$net" if reduction == "hook" else "$model", is_ddp=reduction == "hook")
    if script.maybe("own-division", 0.25):
        script.add("reduce", replicated_mutations.SUM)
        script.add("reduce", "gradient /= max(1, $manager.num_participants())")
    else:
        script.add("reduce", "$manager.allreduce(gradient).wait()")
    script.add("wrapping", "$model.head.bias.register_hook(lambda gradient: note(own=gradient.tolist()))")
    script.add("wrapping", _REDUCE)
    script.add("wrapping", _SAFE_DDP if reduction == "hook" else "")
    script.add("gradients", "<round_begins>\n<micro_batches>")
    script.add("gradients", _REDUCTIONS[reduction])
    script.add("gradients", "note(applied=$model.head.bias.grad.tolist())")
    is_simple = not script.sections["set_rate"] and len(script.sections["update"]) == 1
    if is_simple and script.maybe("wrapped-optimizer", 0.4):
        _count_steps_done(script)
        script.add("wrapping", "$stepper = torchft.Optimizer($manager, $optimizer)")
        script.add(
            "round", f"$stepper.zero_grad()\n<gradients>\n<before_update>\n$stepper.step()\n{_COMMITTED}"
        )
        script.add("on_commit", 'print("committed", $steps_done)')
    else:
        script.add("round", "$manager.start_quorum()\n<zero_grad>\n<gradients>")
        script.add("round", "committed = $manager.should_commit()")
        script.add("on_commit", "<set_rate>\n<before_update>\n<update>")
    script.add("loop", _LOOP)


def _add_local_round(script: Script, sync: str) -> None:
    models.add_pass(script, "$model")
    _count_steps_done(script)
    script.add(
        "round",
        """
        <round_begins>
        for _ in range(SYNC_EVERY):
            <zero_grad>
            <micro_batches>
            <set_rate>
            <before_update>
            <update>
            <after_inner_step>
        """,
    )
    script.add("round", _COMMITTED)
    script.add("on_commit", 'print("committed", $steps_done)')
    if (scheduler := script.leaves.get("scheduler")) and script.maybe("inner-scheduler", 0.5):
        script.add("after_inner_step", scheduler.advance)
        scheduler.advance = ""
    if sync == "diloco":
        script.add("wrapping", "$outer = torch.optim.SGD($model.parameters(), 0.7, 0.5, nesterov=True)")
        context = "local_sgd.DiLoCo($manager, [$model], $optimizer, $outer, SYNC_EVERY)"
    else:
        context = "local_sgd.LocalSGD($manager, $model, $optimizer, SYNC_EVERY)"
    script.add("rounds", _LOOP)
    script.add("loop", f"with {context}:\n    <rounds>")


def _note_shared_state(script: Script, is_ddp: bool) -> None:
    """What all replicas have to agree on. It comes before the mutations, which leave things out."""
    for leaf in script.leaves.values():
        if leaf.matters and (is_ddp or leaf.name not in ("optimizer", "calls")):
            script.add("shared", f'"{leaf.name}": digest(leaves({leaf.save})),')
