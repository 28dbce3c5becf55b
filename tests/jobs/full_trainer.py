"""A trainer with the state that real ones have, which knows nothing of trainquake. `--bug` plants a mistake.

`--uses` names what it has beyond a model, an optimizer, a scheduler and a data loader.
"""

import argparse
import copy
import os
import time
from datetime import timedelta
from pathlib import Path

import torch
import torchft
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchft.local_sgd import DiLoCo

BATCH = 16


def parse(argv=None):
    parser = argparse.ArgumentParser()
    parser.add_argument("--bug", default="")
    parser.add_argument("--uses", nargs="*", default=[])
    parser.add_argument("--sync", default="ddp")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=10**9)
    parser.add_argument("--epoch", type=int, default=10, help="its steps, with --uses epochs")
    parser.add_argument("--min-replicas", type=int, default=2)
    parser.add_argument("--async-quorum", action="store_true")
    parser.add_argument("--checkpoints")
    parser.add_argument("--checkpoint-every", type=int, default=5)
    parser.add_argument("--pause", type=float, default=0.01)
    return parser.parse_args(argv)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros((), dtype=torch.long))

    def forward(self, inputs):
        self.calls.data += 1
        return inputs


class Trainer:
    def __init__(self, args, **manager_options):
        self.args, uses = args, args.uses
        self.replica = int(os.environ["REPLICA_GROUP_ID"])
        self.micro_batches = 2 if "accumulation" in uses else 1
        self.dataset = self.own_data(int(os.environ["NUM_REPLICA_GROUPS"]))
        torch.manual_seed(args.seed)
        self.model = nn.Sequential(
            nn.Linear(16, 16).requires_grad_("frozen" not in uses),
            nn.Linear(16, 32),
            nn.BatchNorm1d(32) if "batch-norm" in uses else nn.Identity(),
            nn.Tanh(),
            nn.Dropout(0.1 * ("dropout" in uses)),
            Counting() if "counter" in uses else nn.Identity(),
            nn.Linear(32, 4),
        )
        if args.bug == "frozen-unseeded" and self.has_checkpoint():
            nn.init.normal_(self.model[0].weight)
        self.weights = [each for each in self.model.parameters() if each.requires_grad]
        self.optimizer = torch.optim.AdamW(self.weights, lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: 1 / (1 + step / 50))
        if "late-decay" in uses:
            self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 100_000)
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=4, enabled="amp" in uses)
        self.parts = {name: getattr(self, name) for name in ("model", "optimizer", "scheduler", "scaler")}
        if "ema" in uses:
            self.ema = self.parts["ema"] = copy.deepcopy(self.model).requires_grad_(False)
        if "scratch" in uses:
            self.scratch = copy.deepcopy(self.model).requires_grad_(False)
        self.shadow = [each.detach().clone() for each in self.weights if "shadow" in uses]
        self.position, self.batches, self.warm_up, self.rounds = 0, None, 0, 0
        self.keeps_its_own, self.participants = False, None
        torch.manual_seed(1000 * args.seed + self.replica)
        self.manager = torchft.Manager(
            pg=torchft.ProcessGroupGloo(timeout=timedelta(seconds=1)),
            state_dict=self.state_dict,
            load_state_dict=self.load_state_dict,
            min_replica_size=args.min_replicas,
            use_async_quorum=args.async_quorum,
            replica_id=f"trainer_{self.replica}",
            timeout=timedelta(seconds=5),
            quorum_retries=100,
            init_sync=False,
            **manager_options,
        )
        if self.has_checkpoint():
            self.resume()

    def own_data(self, replicas):
        torch.manual_seed(0)
        steps = self.args.epoch if "epochs" in self.args.uses else 3000
        inputs = torch.randn(replicas * steps * BATCH * self.micro_batches, 16)
        labels = (inputs @ torch.randn(16, 4) + 2 * torch.randn(len(inputs), 4)).argmax(1)
        return TensorDataset(*(each[self.replica :: replicas] for each in (inputs, labels)))

    def next_batch(self):
        if "random-batches" in self.args.uses:
            return torch.randn(BATCH, 16), torch.randint(4, (BATCH,))
        if "one-batch" in self.args.uses:
            return self.dataset[:BATCH]
        epoch, done = divmod(self.position * BATCH, len(self.dataset))
        if self.batches is None or done == 0:
            own = torch.Generator().manual_seed(epoch * ("no-reshuffle" not in self.args.uses))
            order = torch.randperm(len(self.dataset), generator=own)[done:].tolist()
            # With no generator of its own, a new iterator draws from the one that dropout uses.
            own = None if self.args.bug == "loader-draws" else own
            self.batches = iter(DataLoader(self.dataset, BATCH, sampler=order, generator=own))
        self.position += 1
        return next(self.batches)

    def state_dict(self):
        state = {name: part.state_dict() for name, part in self.parts.items()}
        state |= {"shadow": self.shadow, "position": self.position, "warm_up": self.warm_up}
        if self.args.bug == "takes-the-shard":
            state["shard"] = self.dataset.tensors
        state.pop(self.args.bug.removeprefix("unsaved-"), None)
        return copy.deepcopy(state)

    def load_state_dict(self, state):
        state.pop(self.args.bug.removeprefix("unloaded-"), None)
        if self.args.bug in ("unloaded-buffers", "frozen-unseeded"):
            trained = (name for name, each in self.model.named_parameters() if each.requires_grad)
            state["model"] = {name: state["model"][name] for name in trained}
        for name in self.parts.keys() & state.keys():
            self.parts[name].load_state_dict(state[name], **{"strict": False} if name == "model" else {})
        self.shadow = [each.clone() for each in state.get("shadow", self.shadow)]
        self.position, self.batches = state.get("position", self.position), None
        self.warm_up = state.get("warm_up", self.warm_up)
        self.keeps_its_own = self.args.bug == "keeps-its-own" and self.position > 0
        if "shard" in state:
            self.dataset = TensorDataset(*state["shard"])

    def file(self, step):
        return Path(self.args.checkpoints, f"step-{step}", f"replica-{self.replica}.pt")

    def has_checkpoint(self):
        return self.args.checkpoints and self.complete_steps()

    def complete_steps(self):
        replicas, folders = int(os.environ["NUM_REPLICA_GROUPS"]), Path(self.args.checkpoints).glob("step-*")
        return sorted(int(each.name[5:]) for each in folders if len(list(each.glob("*.pt"))) == replicas)

    def save(self):
        state = self.state_dict() | {"torchft": self.manager.state_dict(), "random": torch.get_rng_state()}
        state.pop(self.args.bug.removeprefix("unsaved-"), None)
        if "no-random-state" in self.args.uses:
            del state["random"]
        if self.args.bug == "stale-save":
            state["ema"] = vars(self).setdefault("first_save", state["ema"])
        (file := self.file(self.manager.current_step())).parent.mkdir(parents=True, exist_ok=True)
        torch.save(state, file.with_suffix(".partial"))
        file.with_suffix(".partial").replace(file)

    def resume(self):
        state = torch.load(self.file(self.complete_steps()[0 if self.args.bug == "oldest-file" else -1]))
        self.load_state_dict(state)
        self.manager.load_state_dict(state["torchft"])
        if "random" in state:
            torch.set_rng_state(state["random"])

    def backward(self):
        time.sleep(self.args.pause)
        self.clear_gradients()
        step = self.manager.current_step()
        for _ in range(self.micro_batches):
            inputs, labels = self.next_batch()
            with torch.autocast("cpu", torch.bfloat16, enabled="amp" in self.args.uses):
                loss = nn.functional.cross_entropy(self.model(inputs), labels) / self.micro_batches
            # Each replica's loss overflows once, which a scaler is there for.
            overflows = "amp" in self.args.uses and step == 2 + self.replica
            if overflows or (self.args.bug == "nan" and step == 6):
                loss = loss * float("inf")
            if "warm-up" in self.args.uses:
                loss = loss * min(1, (self.warm_up + 1) / 100)
            for _ in range(16 * ("odds" in self.args.uses)):
                if torch.rand(()) < min(0.2, self.warm_up / 50):
                    loss = loss * (1 + torch.rand(()) / 10)
            if "nondeterministic" in self.args.uses:
                loss = loss * (1 + os.urandom(1)[0] / 1e4)
            if "assigns-gradients" in self.args.uses:
                for weight, gradient in zip(
                    self.weights, torch.autograd.grad(loss, self.weights), strict=True
                ):
                    weight.grad = gradient
            else:
                self.scaler.scale(loss).backward()

    def clear_gradients(self):
        if "momentum-in-grad" in self.args.uses:
            for weight in self.weights:
                if weight.grad is not None:
                    weight.grad.data.mul_(0.5)
        elif self.args.bug == "zeroes-one-layer":
            self.model[1].zero_grad()
        elif (
            self.args.bug not in ("keeps-the-gradient", "never-zeroes")
            and "assigns-gradients" not in self.args.uses
        ):
            self.optimizer.zero_grad(set_to_none="zeroes-in-place" not in self.args.uses)

    def step(self):
        self.manager.start_quorum()
        self.backward()
        flat = torch.cat([each.grad.flatten() for each in self.weights])
        self.manager.allreduce(flat).wait()
        if self.args.bug == "divides-by-all":
            flat *= self.manager.num_participants() / int(os.environ["NUM_REPLICA_GROUPS"])
        if "hand-clipping" in self.args.uses:
            # It takes the mean of its micro-batches only now, and one early step is clipped.
            flat /= self.micro_batches
            flat *= 0.0137 / flat.norm() if self.manager.current_step() == 2 else 1
        self.rounds += "counts-rounds" in self.args.uses
        step = self.manager.current_step()
        if self.replica == 2 and step >= {"never-commits": 0, "stops-committing": 8}.get(
            self.args.bug, 10**9
        ):
            self.manager.report_error(RuntimeError("no"))
        if not self.manager.should_commit():
            self.warm_up += self.args.bug == "counts-on-abort"
            if self.args.bug == "schedules-on-abort":
                self.scheduler.step()
            return
        for weight, part in zip(
            self.weights, flat.split([each.numel() for each in self.weights]), strict=True
        ):
            weight.grad = part.view_as(weight)
        if "clipping" in self.args.uses:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.weights, 0.1)
        self.touch_optimizer()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        if self.args.bug == "keeps-the-gradient":
            self.optimizer.zero_grad()
        saves = self.args.checkpoints and self.manager.current_step() % self.args.checkpoint_every == 0
        if saves and self.args.bug == "saves-too-soon":
            self.save()
        self.scheduler.step()
        self.warm_up += 1
        if "decay" in self.args.uses and self.warm_up == 500:
            self.optimizer.param_groups[0]["weight_decay"] = 0.5
        if "counted-rate" in self.args.uses:
            self.optimizer.param_groups[0]["lr"] = 0.01 / (1 + self.warm_up)
        if "scratch" in self.args.uses and self.manager.current_step() % 7 == 0:
            self.scratch.load_state_dict(self.model.state_dict())
        self.average()
        if saves and self.args.bug != "saves-too-soon":
            self.save()

    def touch_optimizer(self):
        last, self.participants = self.participants, self.manager.num_participants()
        if "periodic-reset" in self.args.uses and self.manager.current_step() % 3 == 0:
            self.optimizer.state.clear()
        if last in (None, self.participants):
            return
        if self.args.bug == "clears-the-optimizer":
            self.optimizer.state.clear()
        elif self.args.bug == "zeroes-the-momentum":
            for state in self.optimizer.state.values():
                state["exp_avg"].zero_()
        elif self.args.bug == "rebuilds-the-optimizer":
            self.optimizer = torch.optim.AdamW(self.optimizer.param_groups)
            self.parts["optimizer"] = self.scheduler.optimizer = self.optimizer
        elif "reloads-the-optimizer" in self.args.uses:
            self.optimizer.load_state_dict(copy.deepcopy(self.optimizer.state_dict()))

    @torch.no_grad()
    def average(self):
        share = max(0.1, 1 / (1 + self.warm_up)) if "ema-warm-up" in self.args.uses else 0.1
        if self.args.bug == "nan-shadow" and self.warm_up == 6:
            self.shadow[0][0] = float("nan")
        if "ema" in self.parts:
            for name, average in self.ema.state_dict().items():
                if average.is_floating_point():
                    average.lerp_(self.model.state_dict()[name], share)
        self.shadow = [
            average.lerp(weight, share) for average, weight in zip(self.shadow, self.weights, strict=False)
        ]

    def average_by_hand(self):
        self.manager.start_quorum()
        for _ in range(2):
            self.backward()
            self.optimizer.step()
        flat = nn.utils.parameters_to_vector(self.weights).detach()
        self.manager.allreduce(flat).wait()
        if self.manager.should_commit() and not self.keeps_its_own:
            for weight, part in zip(
                self.weights, flat.split([each.numel() for each in self.weights]), strict=True
            ):
                weight.data.copy_(part.view_as(weight))

    def train(self):
        if self.args.sync == "diloco":
            outer = torch.optim.SGD(self.weights, lr=0.7, momentum=0.5, nesterov=True)
            if self.args.bug == "unloaded-outer":
                outer.load_state_dict = lambda state: None
            with DiLoCo(self.manager, [self.model], self.optimizer, outer, sync_every=2):
                while self.manager.current_step() < self.args.steps:
                    self.backward()
                    self.optimizer.step()
                    self.scheduler.step()
            return
        while "hand-averaging" in self.args.uses and self.manager.current_step() < self.args.steps:
            self.average_by_hand()
        attempts = 0
        while (
            attempts if self.args.bug == "counts-attempts" else self.manager.current_step()
        ) < self.args.steps:
            self.step()
            attempts += 1


if __name__ == "__main__":
    torch.set_num_threads(1)
    Trainer(parse()).train()
