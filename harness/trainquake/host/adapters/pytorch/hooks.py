"""Follows a job that has only torch. A step begins with a forward pass, and ends with an optimizer's update.

The job's own count of steps cannot be read. So a rank that starts tells the controller what it holds, and is
told at which step the job seems to have held that. Faults are aimed by this guess; the judge makes its own.
"""

from __future__ import annotations

import atexit
import functools
import os
import sys
from typing import TYPE_CHECKING, Any

from trainquake.host.adapters.pytorch import TERMS
from trainquake.host.injectors.collective_hook import Collective
from trainquake.host.probe import imports
from trainquake.host.probe.tensors import graphs
from trainquake.host.protocol import Fields
from trainquake.host.protocol.messages import WhichStart, WhichStep

if TYPE_CHECKING:
    from trainquake.host.probe.observer import Observer

#: A job may make this many updates to warm up, before it loads its checkpoint.
_MOST_WARM_UP_UPDATES = 50


def install(observer: Observer) -> None:
    # No peer acts on a step's end, so its events may wait for the device.
    observer.link.may_lag = True
    imports.after("torch", lambda: _Steps(observer).install())


class _Steps:
    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self.torch: Any = sys.modules["torch"]
        #: The updates that the job has had. None until the controller has said where this start is.
        self.step: int | None = None
        self.is_open = False
        #: The optimizers that have stepped since the last step ended.
        self.stepped: set[int] = set()
        #: What the rank held before its first forward pass, and how many files it had loaded by then.
        self.at_the_start: tuple[Fields, int] | None = None
        self.start = self.rank = self.world = 0
        self.members: list[str] = []
        #: Of this process alone.
        self.updates = 0
        self.is_asked_again = False
        #: With only a hand-written optimizer: a digest of some weights, from before the last backward pass.
        self.weights_before: str | None = None

    def install(self) -> None:
        from trainquake.host.probe.state import objects, training

        with self.observer.guard:
            self.observer.batches_seen.before_forward = self.forward
            training.watch_backward(self.before_backward)
            training.watch_updates(self.before_update, self.after_update)
            objects.after_each_call(
                self.torch.optim.Optimizer,
                "__init__",
                lambda _: self.observer.batches_seen.watch_first_call(),
            )

    def forward(self) -> None:
        self.end_step()
        if self.step is None or self.has_loaded_late():
            self.look()
        elif not self.is_open:
            self.begin_step()

    def before_backward(self, loss: Any) -> None:
        with self.observer.guard:
            # With no optimizer, only the loss shows what is trained.
            self.observer.inventory.backward(loss)
        graphs.before_launch(self.backward)

    def backward(self) -> None:
        self.end_step()
        if not self.observer.inventory.trained():
            return
        if self.step is None or self.has_loaded_late() or self.is_asked_again:
            self.find_step()
        if not self.is_open:
            self.begin_step()
        if not self.observer.optimizers.inner():
            self.observer.reach(TERMS.before_commit)
            self.weights_before = self.digest_of_weights()
        if self.world > 1:
            # DDP and FSDP start their collectives in C++, where no hook can be.
            abort = self.torch.distributed.distributed_c10d._abort_process_group
            self.observer.faults.replicas_hook.enter(Collective("the reduction of the gradients", (), abort))

    def may_be_warming_up(self) -> bool:
        """Whether this is a restart that has done so little that its resume may be still to come."""
        has_saved = self.observer.transfers.has_saved
        return self.start > 0 and not has_saved and self.updates <= _MOST_WARM_UP_UPDATES

    def has_loaded_late(self) -> bool:
        at_the_start, loads = self.at_the_start, self.observer.transfers.loads
        return at_the_start is not None and at_the_start[1] != loads and self.may_be_warming_up()

    def digest_of_weights(self) -> str:
        from trainquake.host.probe.tensors.digest import digest

        weights = self.observer.inventory.trained()
        return digest([weights[0], weights[len(weights) // 2], weights[-1]] if weights else [])

    def before_update(self, args: tuple[Any, ...], kwargs: Fields) -> tuple[tuple[Any, ...], Fields]:
        closure = args[1] if args[1:] else kwargs.get("closure")
        if not callable(closure):
            graphs.before_launch(self.about_to_update)
            return args, kwargs

        # Lightning's has the forward and the backward pass in it.
        @functools.wraps(closure)
        def then_update() -> Any:
            result = closure()
            graphs.before_launch(self.about_to_update)
            return result

        return (
            ((args[0], then_update, *args[2:]), kwargs)
            if args[1:]
            else (args, kwargs | {"closure": then_update})
        )

    def about_to_update(self) -> None:
        if (
            self.step is None
            and self.at_the_start
            and any(each.grad is not None for each in self.observer.optimizers.parameters())
            and self.at_the_start[1] == self.observer.transfers.loads
        ):
            # It takes its gradients without `backward()`.
            self.backward()
        if self.is_open and not self.stepped:
            self.observer.reach(TERMS.before_commit)

    def after_update(self, optimizer: Any) -> None:
        # With no step open, torch's distributed checkpoints are stepping it in order to load it.
        if not self.is_open or self.step is None:
            return
        self.count_update(id(optimizer))
        if self.stepped.issuperset(map(id, self.observer.optimizers.inner())):
            self.end_step()

    def count_update(self, optimizer: int) -> None:
        if not self.stepped:
            self.step, self.updates = (self.step or 0) + 1, self.updates + 1
            self.observer.storage.may_load_late &= self.may_be_warming_up()
            self.observer.storage.committed(self.step)
        self.stepped.add(optimizer)

    def steps_made(self) -> int:
        self.end_step()
        return self.step or 0

    def look(self) -> None:
        """A job may try its model before it loads a checkpoint, so this is done again after each load."""
        with self.observer.guard:
            if not self.observer.link.is_open:
                self.join()
            loads = self.observer.transfers.loads
            if self.at_the_start is None or self.at_the_start[1] != loads:
                self.observer.experiment_may_act()
                self.at_the_start = self.observer.readings.everything(), loads
                self.is_asked_again = self.step is not None
                if self.is_asked_again and self.is_open:
                    self.observer.drop_passes()

    def join(self) -> None:
        distributed, env, observer = self.torch.distributed, os.environ, self.observer
        if distributed.is_available() and distributed.is_initialized():
            global_rank, self.world = distributed.get_rank(), distributed.get_world_size()
        else:
            global_rank, self.world = int(env.get("RANK", 0)), int(env.get("WORLD_SIZE", 1))
        nodes, node = int(env["NUM_REPLICA_GROUPS"]), int(env["REPLICA_GROUP_ID"])
        # With several ranks in one command, these variables may be the node's own.
        ranks = int(env.get("LOCAL_WORLD_SIZE", 0)) or max(1, self.world // nodes)
        self.rank = int(env["LOCAL_RANK"]) if "TORCHELASTIC_RUN_ID" in env else global_rank % ranks
        observer.connect(self.rank, global_rank)
        self.start = observer.link.ask(
            WhichStart, rank=self.rank, restarts=int(env.get("TORCHELASTIC_RESTART_COUNT", 0))
        )
        self.members = [f"node-{each}/{self.start}" for each in range(nodes)]
        wrappers = observer.live_objects(self.torch.nn.parallel.DistributedDataParallel)
        observer.joined(
            self.rank,
            self.steps_made,
            replica_id=self.members[node],
            ranks=ranks,
            group=str(distributed.get_backend()) if self.world > 1 and distributed.is_initialized() else "",
            global_rank=global_rank,
            world=self.world,
            ddp=any(each.process_group.size() == self.world for each in wrappers),
        )
        atexit.register(self.end_step)

    def find_step(self) -> None:
        self.look()
        before, self.step, self.is_asked_again = self.step, self.step or 0, False
        with self.observer.guard:
            assert self.at_the_start is not None
            held = self.at_the_start[0]
            self.step = self.observer.link.ask(
                WhichStep, rank=self.rank, layout=held["layout"], items=held["items"]
            )
            if self.step != before:
                if before is not None:
                    self.observer.forget_rounds()
                    self.is_open = False
                self.observer.link.catch_up()
                self.observer.link.event("resumed" if self.step else "began", step=self.step, held=held)
        self.observer.transfers.starting = False
        self.observer.storage.may_load_late = self.may_be_warming_up() and not self.step
        if not self.observer.storage.may_load_late:
            self.observer.storage.has_loaded()

    def begin_step(self) -> None:
        self.is_open, step = True, self.step or 0
        self.observer.step_started(self.members, [], False, group_id=self.start, step=step, max_step=step)
        self.observer.round_begins(step + 1)

    def end_step(self) -> None:
        """Where some optimizer sits a step out, this comes only with whatever the job does next."""
        if self.weights_before is not None and self.is_open and not self.observer.optimizers.inner():
            with self.observer.guard:
                if self.digest_of_weights() != self.weights_before:
                    self.weights_before = None
                    self.count_update(0)
        if self.stepped and self.step:
            self.is_open, self.stepped = False, set()
            self.observer.contributes(True)
            self.observer.step_ended(True, self.step, len(self.members))
            self.observer.updated()
