"""The mistakes that a plain job can make."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from trainers.mutations import Candidate, blame, omissions
from trainers.script import Leaf, Script
from trainers.trainer import DATA_WORDS, Mutation

#: Every script has these, so they would otherwise crowd out the rest.
_WEIGHTS = {"step": 0.2, "model": 0.3, "optimizer": 0.8, "batches_read": 0.5}


def candidates(script: Script, has_epochs: bool, ranks: int) -> Iterator[Candidate]:
    for leaf in script.leaves.values():
        weight = _WEIGHTS.get(leaf.name, 2.0 if leaf.matters else 1.0)
        yield from omissions(leaf, weight, "saved", "loaded")
        if not (leaf.is_mutable and leaf.save):
            continue
        if leaf.advance:
            yield Candidate(leaf.name, weight / 2, partial(_advance_after_the_save, script, leaf))
        if leaf.is_number:
            yield Candidate(leaf.name, weight / 4, partial(_off_by_one, leaf, "+"))
        if leaf.is_number and not leaf.advance:
            yield Candidate(leaf.name, weight / 4, partial(_off_by_one, leaf, "-"))
    if "best_score" in script.leaves:
        yield Candidate("best_score", 1, partial(_evaluate_after_the_save, script))
    if "norm=BatchNorm1d" in script.parts:
        yield Candidate("model", 1.5, partial(_save_only_parameters, script))
    if position := script.leaves.get("batches_read"):
        moves = {"starts over": "$batches_read = 0", "skips a batch": "$batches_read += 1"}
        if has_epochs:
            moves["starts its epoch over"] = "$batches_read -= $batches_read % PER_EPOCH"
            moves["skips the rest of its epoch"] = "$batches_read += -$batches_read % PER_EPOCH"
        for what, statement in moves.items():
            yield Candidate(position.name, 0.4, partial(_move, position, what, statement))
        if position.save and script.sections["after_load"]:
            yield Candidate(position.name, 0.6, partial(_count_from_the_start, script, position))
    if ranks > 1:
        yield Candidate("shard", 2, partial(_load_the_shard, script))


def _advance_after_the_save(script: Script, leaf: Leaf) -> Mutation:
    script.add("after_save", leaf.advance)
    leaf.advance = ""
    return blame(leaf, "is saved a step early")


def _off_by_one(leaf: Leaf, sign: str) -> Mutation:
    leaf.save += f" {sign} 1"
    return blame(leaf, f"is saved one too {'high' if sign == '+' else 'low'}")


def _evaluate_after_the_save(script: Script) -> Mutation:
    script.sections["after_write"] = script.sections.pop("evaluate")
    return blame(script.leaves["best_score"], "is saved before the evaluation")


def _save_only_parameters(script: Script) -> Mutation:
    leaf = script.leaves["model"]
    leaf.save = "{name: p.detach() for name, p in $model.named_parameters()}"
    leaf.load = "$model.load_state_dict($saved, strict=False)"
    names = ("running_mean", "running_var", "num_batches_tracked", "model")
    return Mutation("the model's buffers are not saved", names)


def _move(position: Leaf, what: str, statement: str) -> Mutation:
    position.load = statement if statement.endswith("= 0") else f"{position.load}\n{statement}"
    return Mutation(f"the data {what}", (position.name,), DATA_WORDS)


def _count_from_the_start(script: Script, position: Leaf) -> Mutation:
    script.add("after_load", "$batches_read = 0")
    return blame(position, "is counted from the last start")


def _load_the_shard(script: Script) -> Mutation:
    script.keep(Leaf("shard", "$shard", "$shard = $saved"))
    return Mutation("every rank resumes on rank 0's shard", ("shard",), DATA_WORDS)
