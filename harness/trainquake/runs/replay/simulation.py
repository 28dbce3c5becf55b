"""DDP, LocalSGD and DiLoCo as their papers define them, for all replicas in one process."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from trainquake.host.replay import Replayable
from trainquake.runs.replay.feed import Feed
from trainquake.runs.replay.script import ScriptRound

#: Parameters, and the optimizers whose state goes with them.
Synced = tuple[list[Any], list[Any]]


def parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


@torch.no_grad()
def assign(targets: Sequence[Any], values: Sequence[Any]) -> None:
    for target, value in zip(targets, values, strict=True):
        target.copy_(value.view_as(target))


def _copies(tensors: Sequence[Any]) -> list[Any]:
    return [tensor.detach().clone() for tensor in tensors]


def _mean(contributions: list[list[Any]]) -> list[Any]:
    return [sum(each[1:], each[0]) / len(contributions) for each in zip(*contributions, strict=True)]


def update(replica: Replayable, batches: list[list[int]]) -> None:
    """One update, on the mean of these batches' gradients."""
    replica.optimizer.zero_grad()
    for samples in batches:
        replica.loss(samples).backward()
    for parameter in parameters_of(replica.optimizer):
        if parameter.grad is not None:
            parameter.grad /= len(batches)
    if replica.before_update is not None:
        replica.before_update()
    replica.optimizer.step()
    if replica.scheduler is not None:
        replica.scheduler.step()


def ddp(make: Callable[[], Replayable], rounds: Feed) -> Iterator[tuple[ScriptRound, Synced]]:
    """Each round with its outcome. What the caller writes into those parameters is trained on from."""
    replica = make()
    for each in rounds:
        update(replica, [samples for part in each.parts if part.counts for samples in part.batches[0]])
        yield each, (parameters_of(replica.optimizer), [replica.optimizer])


class _SimulatedReplica:
    """A replica from its start to its end."""

    def __init__(self, replica: Replayable) -> None:
        self.replica = replica
        self.fragments = [parameters_of(each) for each in replica.outer_optimizers or [replica.optimizer]]
        #: Each fragment's weights as of its last sync.
        self.shared = [_copies(fragment) for fragment in self.fragments]
        #: The fragment whose sync has begun, and is over after `sync_delay` more updates.
        self._syncing: int | None = None

    def train(self, batches: list[list[list[int]]]) -> None:
        for number, batch in enumerate(batches):
            if number == self.replica.sync_delay and self._syncing is not None:
                assign(self.fragments[self._syncing], self.shared[self._syncing])
                self._syncing = None
            update(self.replica, batch)

    def heal_from(self, donor: _SimulatedReplica) -> None:
        ours, theirs = self.replica, donor.replica
        assign(parameters_of(ours.optimizer), parameters_of(theirs.optimizer))
        self.shared = list(donor.shared)
        pairs = zip(
            (ours.optimizer, ours.scheduler, *ours.outer_optimizers),
            (theirs.optimizer, theirs.scheduler, *theirs.outer_optimizers),
            strict=True,
        )
        for own, other in pairs:
            if own is not None:
                own.load_state_dict(copy.deepcopy(other.state_dict()))

    def contribution(self, index: int) -> list[Any]:
        if not self.replica.outer_optimizers:
            return _copies(self.fragments[index])
        return [
            old - new.detach() for old, new in zip(self.shared[index], self.fragments[index], strict=True)
        ]

    def sync(self, index: int, mean: list[Any] | None) -> None:
        """No mean is an aborted sync: DiLoCo goes back to the last sync, and LocalSGD keeps what it has."""
        fragment, outer = self.fragments[index], self.replica.outer_optimizers
        self._syncing = index if outer or mean else None
        if mean is not None and outer:
            local = _copies(fragment)
            assign(fragment, self.shared[index])
            for parameter, gradient in zip(fragment, mean, strict=True):
                parameter.grad = gradient.clone()
            outer[index].step()
            mean = _copies(fragment)
            assign(fragment, local)
        if mean is not None:
            self.shared[index] = mean


def local(make: Callable[[], Replayable], rounds: Feed) -> Iterator[tuple[ScriptRound, Synced]]:
    """As `ddp`, for LocalSGD and DiLoCo."""
    replicas: dict[str, _SimulatedReplica] = {}
    for each in rounds:
        for part in each.parts:
            if part.replica_id not in replicas:
                replicas[part.replica_id] = _SimulatedReplica(make())
            replicas[part.replica_id].train(part.batches)
        for part in each.parts:
            if part.donor is not None:
                replicas[part.replica_id].heal_from(replicas[part.donor])
        if not each.parts:
            continue
        index = (each.step - 1) % len(replicas[each.parts[0].replica_id].fragments)
        mean = _mean([replicas[part.replica_id].contribution(index) for part in each.parts if part.counts])
        for part in each.parts:
            replicas[part.replica_id].sync(index, mean if part.committed else None)
        if committers := [replicas[part.replica_id] for part in each.parts if part.committed]:
            outcome = committers[0].shared[index]
            yield each, (outcome, list(committers[0].replica.outer_optimizers[index : index + 1]))
            if each.weights is not None:
                for committer in committers:
                    committer.shared[index] = outcome
        for gone in list(filter(rounds.is_over, replicas)):
            del replicas[gone]
