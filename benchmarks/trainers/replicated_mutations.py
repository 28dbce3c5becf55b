"""The mistakes that a torchft job can make.

Under DiLoCo and LocalSGD each replica has inner state of its own, which also moves in an aborted round. No
verdict is plainly right for a mistake in that state, so none is made.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from trainers.mutations import Candidate, blame, omissions
from trainers.script import Leaf, Script
from trainers.trainer import DATA_WORDS, GRADIENT_WORDS, Mutation

SUM = "$manager.allreduce(gradient, reduce_op=dist.ReduceOp.SUM).wait()"
_WEIGHTS = {"model": 0.3, "optimizer": 0.8, "batches_read": 1.0}
_INNER = ("model", "optimizer", "calls")


def candidates(script: Script, is_ddp: bool) -> Iterator[Candidate]:
    for leaf in script.leaves.values():
        weight = _WEIGHTS.get(leaf.name, 2.0 if leaf.matters else 0.7)
        if is_ddp or leaf.name not in _INNER:
            yield from omissions(leaf, weight, "sent", "loaded")
        # To drop the batch of an aborted step is no mistake.
        if is_ddp and leaf.advance and leaf.matters and leaf.name != "batches_read":
            yield Candidate(leaf.name, 1.5, partial(_advance_on_abort, script, leaf))
    yield Candidate("batches_read", 0.7, partial(_take_the_donors_shard, script))
    if "batches_read" not in script.leaves:
        yield Candidate("batches_read", 1.2, partial(_count_batches_locally, script))
    if not is_ddp:
        return
    for is_before in (True, False):
        yield Candidate("gradient", 0.8, partial(_divide_by_all, script, is_before))
    for factor in (0, 2):
        yield Candidate("gradient", 0.6, partial(_scale_after_the_heal, script, factor))
    if "wrapped-optimizer" not in script.parts:
        yield Candidate("optimizer", 1, partial(_update_on_abort, script))
        yield Candidate("gradient", 1, partial(_keep_the_gradient, script))


def _advance_on_abort(script: Script, leaf: Leaf) -> Mutation:
    script.add("on_any_round", leaf.advance)
    leaf.advance = ""
    return blame(leaf, "also advances on an abort")


def _update_on_abort(script: Script) -> Mutation:
    script.add("on_any_round", "if not committed:\n    $optimizer.step()")
    return Mutation("`optimizer` also steps on an abort", ("optimizer", "model"))


def _keep_the_gradient(script: Script) -> Mutation:
    script.sections["on_commit"] += script.sections.pop("zero_grad")
    return Mutation("the gradient of an aborted step is kept", words=GRADIENT_WORDS)


def _divide_by_all(script: Script, is_before: bool) -> Mutation:
    division = "gradient /= REPLICAS"
    script.sections["reduce"] = [division, SUM] if is_before else [SUM, division]
    when = "before" if is_before else "after"
    return Mutation(f"the gradient is divided by all replicas, {when} the sum", words=GRADIENT_WORDS)


def _scale_after_the_heal(script: Script, factor: int) -> Mutation:
    script.variable("share", "1")
    script.keep(Leaf("share", "", f"$share = {factor}"))
    script.add("before_reduce", "gradient *= $share")
    what = "doubled" if factor else "lost"
    return Mutation(f"a healed replica's gradient is {what}", ("share",), GRADIENT_WORDS)


def _take_the_donors_shard(script: Script) -> Mutation:
    script.keep(Leaf("shard", "$shard", "$shard = $saved"))
    return Mutation("a healed replica reads its donor's shard", ("shard",), DATA_WORDS)


def _count_batches_locally(script: Script) -> Mutation:
    script.variable("rounds_here", "0")
    script.sections["place"] = ["place = $rounds_here * PER_ROUND\n$rounds_here += 1"]
    return Mutation("a restarted replica starts its data over", ("rounds_here",), DATA_WORDS)
