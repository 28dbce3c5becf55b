"""Anomalies as sentences. Nothing else reads these: programs go by an anomaly's own fields."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from trainquake.history.events import State
from trainquake.history.references import Repair
from trainquake.history.timeline import Timeline
from trainquake.judge.anomaly import Anomaly
from trainquake.words import few, listed

CAUSES = {
    "not loaded": "it was {verb}, and not loaded",
    "stale": "what was {verb} is not what the {holder} held",
    "absent": "it was not {verb}",
    "unknown": "it was not {verb}, or not loaded",
    "another rank's": "it was {verb}, and another rank's was loaded",
    "absent here": "this checkpoint lacks it, though others have it",
}
#: Each may use an anomaly's fields and facts, `{why}` for its cause, and `{since}` for the fault before it.
SENTENCES = {
    # State
    "not restored": "{who} resumed from step {resumed}, but {what} is not what was held at the save{why}",
    "detached": (
        "{who} resumed from step {resumed}, but {what} is no longer trained: its optimizer holds other"
        " tensors."
        " Was it loaded with assign=True, or built again?"
    ),
    "disagreement": "{what} on {who} differs {when}{why}",
    "replicas differ": "{who} {verb} from {others} {when}{rank}, in {what}{since}",
    "never synced": (
        "{who} trains {tensors} that no sync covers: was DiLoCo or LocalSGD given the whole model?"
    ),
    "changed by an abort": (
        "{what} on {who} changed when step {step} was aborted, as only a commit should make it"
    ),
    "update after an aborted step": "{who} stepped {what} after step {step} was aborted",
    "optimizer reset": (
        "{who} {how} its optimizer's state before the update of step {step}{since}."
        " Is it reset when the quorum changes?"
    ),
    "effect unknown": "{what} {how}, and whether the job's outcome depends on that could not be tested",
    # Outcome
    "data position": "{after} {who} was given another batch; are its position and its shuffling restored?",
    "accumulation": (
        "{after} its update took {own}, and not {twin}; is its place in an accumulation restored?"
    ),
    "learning rate": "{after} its learning rate was different ({rates})",
    "loss": "{after} its loss was {own:.6g} against {twin:.6g}, far more than two runs differ by",
    "redone step": (
        "after the resume from step {resumed}, {who} made step {step} again with the same input, and its loss"
        " was {own:.6g} against {first:.6g} the first time{suspects}"
    ),
    "redone input": (
        "after the resume from step {resumed}, {who} made step {step} again with another input, so the order"
        " of its data may not be restored{suspects}"
    ),
    "redone copy": (
        "after the resume from step {resumed}, {who} made step {step} again with the same weights, and {what}"
        " was not what it was the first time{suspects}"
    ),
    "update": "{after} the update was different",
    "lost average": "after the resume from step {resumed}, {what} never came back to the fault-free run's",
    "saved tensors": (
        "after a resume, {who} saved other tensors under `{part}` at step {step} than a fault-free run does"
    ),
    "saved number": (
        "after a resume, {who} saved `{part}` with another value than a fault-free run does, so it may not be"
        " loaded{values}, at step {step}"
    ),
    "extra save": (
        "after a resume, {who} saved {part} at step {step}, and a fault-free run does not, so it has lost"
        " what decides that, such as the best loss so far"
    ),
    "final file": "after a resume, the job left other tensors in `{part}` than a fault-free run does",
    "missing file": "after a resume, the job did not leave `{part}`, as a fault-free run does",
    "other file": "after a resume, the job left other contents in `{part}` than a fault-free run does",
    "length": "the resumed job {own}, and without a fault it {twin}",
    "number of epochs": (
        "the resumed job {own}, and without a fault it {twin}, so it made {epochs}; are its epoch and its"
        " data position restored?"
    ),
    "noise": (
        "after a resume only the job's noise differs, such as its dropout, augmentation or sampling{states}."
        " With the noise pinned, its outcome is the fault-free run's"
    ),
    # Data and gradients
    "repeated data": "{count:,} of {total:,} {unit} were repeats, from step {step} on {who}{since}; {reason}",
    "same shard": (
        "{who} was given the same batches as replica {other} in each of the first {steps} steps: do they read"
        " the same shard?"
    ),
    "same shard in a replica": (
        "FSDP averages over {shards} ranks of {who}, and some were given the same batches in each of the"
        " first {steps} steps: do they read the same shard?"
    ),
    "uneven epoch": (
        "the epoch that ends at step {step} did not have each sample once, as it does with no fault: is"
        " the order of the data restored?"
    ),
    "uneven on other ranks": (
        "after a resume from {ranks}, {unit} came again at step {step} while {count:,} of {total:,} had yet"
        " to come, so some were repeated or skipped: does the position in the data depend on the number of"
        " ranks?"
    ),
    "skipped on other ranks": (
        "after a resume from {ranks}, step {step} passed over {count:,} samples: does the position in the"
        " data depend on the number of ranks?"
    ),
    "went back on other ranks": (
        "after a resume from {ranks}, step {step} went back to the samples of step {earlier}, in their order:"
        " does the epoch, or the position in the data, depend on the number of ranks?"
    ),
    "dropped data": "{count:,} {unit} were dropped and {total:,} trained on; max_dropped is {budget:.1%}",
    "gradient scale": (
        "at step {step}{since}, the {stage} on {who} is {factor:.4g} times the mean of {source}, with"
        " {contributors} contributing"
    ),
    "other gradient": (
        "at step {step}{since}, the {stage} on {who} is not the mean of {source}: it is off by {error:.1e} of"
        " their size, so a gradient was lost, stale, doubled or damaged"
    ),
    "gradient applied again": (
        "at step {step}{since}, the gradient that was applied on {who} still holds that of the update before:"
        " `zero_grad` was not called, or not for every parameter"
    ),
    # Loss
    "weights not finite": "the weights are NaN or infinite: `{part}` on {who} at step {step}{since}",
    "loss not finite": "the {part} is NaN or infinite at step {step}{since}",
    "loss outside the band": "{loss} left the baseline's {tolerance:.1%} band at {window}{hint}",
    "held-out loss": "{window}, outside the baseline's band",
    "loss fell too little": "{loss} fell by {drop:.1%}, and min_loss_drop is {least:.1%}",
    "replay": "at step {step} the cluster's {part} differ from the replay's {size}{since}",
    # Progress
    "went back too far": (
        "the job began again at step {resumed}{since}, though the checkpoint of step {complete} was complete"
        "{lost}"
    ),
    "failed save": "the job carried on after its save of step {saved} had failed ({operation})",
    "carried on after a failed save": (
        "the job began again at step {resumed}{since}, since it had carried on after its save of step {saved}"
        " had failed ({operation})"
    ),
    "trained on from a damaged checkpoint": (
        "the job trained on from the checkpoint of step {resumed}, though {part} was damaged"
    ),
    "hung": "{detail}{after}",
    "took itself for finished": "the job was started again{after}, and exited without training",
    "resumed without its bucket": (
        "the job resumed from step {resumed} without reading its bucket, so the download that a new host"
        " needs was not tried; have it stage its checkpoints in a new temporary folder at each start"
    ),
    "save at a signal was not used": (
        "after {signalled} the job saved step {saved}, and then resumed from step {resumed}; is that"
        " checkpoint ever loaded?"
    ),
    "trains on when finished": (
        "the job had finished at step {last}, and when it was started again it trained on"
    ),
    "hangs when finished": (
        "the job had finished at step {last}, and when it was started again it had not ended after {waited}"
    ),
    "results spoilt when finished": (
        "the job had finished at step {last}, and when it was started again it {how} `{part}`"
    ),
    "hangs after a signal": "{signalled}, and the job had not ended when it was killed {grace} later{where}",
    "trains on after a signal": (
        "{signalled}, and the job was still training when it was killed {grace} later"
    ),
    "ranks saved different steps": "after {signalled}, the checkpoint has {steps}, and {then}",
    "not restarted": "the job stayed down{after}: {reason}",
    "cannot start again": "the job {what}{after}: {error}",
    "crash": "{who} crashed{when}{since}: {error}",
    "late recovery": "recovery from {fault} took {took}, over the limit of {budget}{details}",
    "no restart": "no recovery from {fault} {waited}: it never started up again",
    "never rejoined": "no recovery from {fault} {waited}: it never rejoined the other replicas",
    "never healed": "no recovery from {fault} {waited}: it rejoined, but never finished healing{details}",
    "heals again and again": "no recovery from {fault} {waited}{details}",
    "never contributed": (
        "no recovery from {fault} {waited}: it rejoined, but no surviving commit has its gradient{details}"
    ),
    "no recovery": "no recovery from {fault} {waited}: nothing was committed afterwards",
}
UNKNOWN_SAMPLES = (
    "Its samples cannot be recognised, so another order cannot be told from other noise; call"
    " trainquake.record(samples=...)"
)
_ACTS_LATER = "; it had not acted yet, but it changes the updates once it has counted far enough"
#: These are told apart by the state that they are about.
_OF_A_PART = (
    "detached",
    "not restored",
    "saved tensors",
    "saved number",
    "final file",
    "missing file",
    "other file",
    "effect unknown",
    "lost average",
)
_SAME_CAUSE = {"repeated data": "data position", "uneven epoch": "data position"} | dict.fromkeys(
    ("uneven on other ranks", "skipped on other ranks", "went back on other ranks"),
    "data position on another number of ranks",
)
_KINDS = {"other parameters": "parameters", "statistics": "running statistics", "copy": "tensors"}
_SAYS_WHAT_IT_IS = ("optimizer", "outer optimizer", "scheduler", "gradient scaler", "learning rate")


def say(run: Timeline, anomaly: Anomaly, sentences: Mapping[str, str] = SENTENCES) -> str:
    why = cause_in_words(anomaly)
    fields = {"step": anomaly.step, "who": anomaly.who, "part": anomaly.part, "why": why and f": {why}"}
    sentence = {**SENTENCES, **sentences}[anomaly.kind].format(
        **fields | {"since": run.since_fault(anomaly.t)} | anomaly.facts
    )
    return sentence + _ACTS_LATER if anomaly.facts.get("acts_later") else sentence


def joined(sentences: Iterable[str]) -> str:
    return "; ".join(sentences).replace("?; ", "? ")


def cause_in_words(anomaly: Anomaly) -> str:
    is_a_heal = anomaly.facts.get("is_a_heal")
    words = {"verb": "sent", "holder": "donor"} if is_a_heal else {"verb": "saved", "holder": "job"}
    return CAUSES.get(anomaly.cause, "").format(**words)


def cause_of(anomaly: Anomaly) -> str:
    """A few words that are the same wherever a job fails in the same way."""
    if anomaly.kind in _OF_A_PART:
        return f"`{anomaly.part}`: {cause_in_words(anomaly) or anomaly.kind}"
    if anomaly.kind == "noise" and anomaly.cause:
        return f"noise: {cause_in_words(anomaly)}"
    return _SAME_CAUSE.get(anomaly.kind, anomaly.kind)


def label(owner: str, kind: str = "", group: str = "") -> str:
    """Of a part, such as "`model` (running statistics)", or of a variable."""
    what = f"{group} buffers" if group else _KINDS.get(kind, kind)
    return f"`{owner}`" + (f" ({what})" if what not in ("", owner) else "")


def item_label(owner: str, kind: str, item: str) -> str:
    return f"`{owner}.{item}`" + (f" ({kind})" if kind in _SAYS_WHAT_IT_IS and kind != owner else "")


def owners(names: Iterable[str]) -> str:
    """The objects that those parts and variables belong to."""
    return few(dict.fromkeys(f"`{owner_of(name)}`" for name in names), 12)


def may_act_later(names: Iterable[str], is_idle_so_far: bool = True) -> str:
    """For a list of what a pass has not checked."""
    return f"whether losing {owners(names)} matters" + " in a longer run" * is_idle_so_far


def owner_of(name: str) -> str:
    """Of a name from `part_name`, or of a label."""
    return name.partition(" (")[0].strip("`")


def repair_in_words(repair: Repair, is_pinned: bool) -> str:
    if repair.restored:
        return (
            f"with {listed(dict.fromkeys(f'`{owner_of(name)}`' for name in repair.restored))} restored, the"
            " job is exact"
        )
    if not repair.suspects:
        restored = "all the state that can be read was restored" + ", but for generators" * is_pinned
        return f"the cause was not confirmed: {repair.problem or restored}"
    why = (
        repair.problem
        or "restoring them did not make the job exact, so it may have come too late, or there is more"
    )
    return (
        f"the cause was not confirmed: what differs after the resume is {owners(repair.suspects[:4])}, but"
        f" {why}"
    )


def differences(own: State, other: State) -> str:
    """What differs, or nothing."""
    parts = []
    if own.learning_rates != other.learning_rates:
        parts.append(f"learning rate ({learning_rate_pair(own.learning_rates, other.learning_rates)})")
    if own.parameters != other.parameters:
        parts.append("parameters")
    if own.optimizer != other.optimizer:
        parts.append("optimizer state")
    return listed(parts)


def learning_rate_pair(own: Sequence[float | None], other: Sequence[float | None]) -> str:
    for mine, theirs in zip(own, other, strict=False):
        if mine == theirs:
            continue
        if mine is None or theirs is None:
            return " against ".join(
                "NaN or infinite" if rate is None else f"{rate:.4g}" for rate in (mine, theirs)
            )
        digits = next(digits for digits in range(4, 18) if f"{mine:.{digits}g}" != f"{theirs:.{digits}g}")
        return f"{mine:.{digits}g} against {theirs:.{digits}g}"
    return f"{len(own)} parameter groups against {len(other)}"
