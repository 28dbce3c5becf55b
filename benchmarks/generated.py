"""Writes the run folder of a large job that never ran: a correct torchft job, with one replica killed at a
time.
"""

import argparse
import math
import random
from pathlib import Path

import msgspec

from trainquake import Expect, Job, Kill, Scenario
from trainquake.history import events as ev
from trainquake.history import store
from trainquake.scenario.plan import make_plan

STEP = 10.0
#: A victim is back after this many steps.
AWAY = 4
#: Sample ids in a rank's batch, as TorchTitan has at the 8B size.
BATCH = 1
LAYERS = [f"layers.{layer}.{name}.weight" for layer in range(32) for name in range(9)]
PARTS = (
    ev.Part("model", "parameters", "", tuple(LAYERS)),
    ev.Part(
        "optimizer", "optimizer", "", tuple(f"state.{n}.{key}" for n in range(len(LAYERS)) for key in "mvs")
    ),
    ev.Part("scheduler", "scheduler", "", ("last_epoch",)),
    ev.Part("torch.random", "random state", "", ("",)),
)
ITEMS = sum(len(part.items) for part in PARTS)


def loss_at(step: int, steps: int) -> float:
    return 4 + 8 * math.exp(-6 * step / steps)


def as_process(who: dict[str, int]) -> dict[str, int]:
    return {"component": who["replica"], "attempt": who["attempt"], "rank": who["rank"]}


class Generator:
    def __init__(self, folder: Path, replicas: int, ranks: int) -> None:
        self.writer = store.HistoryWriter(folder)
        self.replicas, self.ranks = replicas, range(ranks)
        self.attempt = dict.fromkeys(range(replicas), -1)
        self.holds: dict[int, int] = {}
        self.told: dict[int, list[str]] = {}
        self.members: list[str] = []
        self.group_id, self.t = 0, 0.0
        self.dice = random.Random(0)

    def add(self, kind: type[ev.Event], after: float = 0.0, **fields: object) -> None:
        self.writer.append(kind(t=round(self.t + after, 6), **fields))

    def each_rank(self, replica: int) -> list[dict[str, int]]:
        return [{"replica": replica, "attempt": self.attempt[replica], "rank": rank} for rank in self.ranks]

    def name(self, replica: int) -> str:
        return f"torchtitan_ft_{replica}:{self.attempt[replica]:08x}-5c6d-40e0-9add-846d6f3dd5b6"

    def start(self, replica: int) -> None:
        self.attempt[replica] += 1
        self.holds[replica], self.told[replica] = 0, []
        for who in self.each_rank(replica):
            self.add(ev.Spawned, -min(self.t, 25), **as_process(who), pid=1, warm=False, log="log")
            self.add(ev.Joined, **who, replica_id=self.name(replica), ranks=len(self.ranks), group="Gloo")
            self.add(ev.Layout, **who, id=1, parts=PARTS)
            self.add(ev.Ready, **who, sync="ddp", device="cpu", step=0)

    def kill(self, injection: int, replica: int, step: int) -> None:
        victim = {"component": replica, "attempt": self.attempt[replica], "rank": None}
        self.add(ev.FaultFired, injection=injection, occurrence=injection, step=step, **victim)
        self.add(ev.FaultLanded, injection=injection, proof="pids gone 12 ms after SIGKILL")
        self.add(ev.FaultEnded, injection=injection, proof="")
        for who in self.each_rank(replica):
            self.add(ev.RankEnded, 0.1, **who, clean=False)
            self.add(
                ev.Exited,
                0.1,
                **as_process(who),
                code=-9,
                requested=False,
                tail=[f"step: {step}  loss: 4.2"] * 30,
            )
        del self.holds[replica]
        self.t += self.dice.uniform(4, 7)

    def step(self, step: int, loss: float) -> None:
        live = sorted(self.holds)
        members = [self.name(replica) for replica in live]
        self.group_id += members != self.members
        self.members = members
        current = [replica for replica in live if self.holds[replica] == step - 1]
        old, new = (
            [ev.State(f"{n * 7919 + rank:08x}", f"{n * 104729 + rank:08x}", (3e-4,)) for rank in self.ranks]
            for n in (step - 1, step)
        )
        held = ev.Held(1, f"{step:08x}" * ITEMS, "=" * (ITEMS - 1) + "-")
        write, t, jitter = self.writer.append, self.t, self.dice.random
        for replica in live:
            told = None if self.told[replica] == members else members
            self.told[replica], keeps_up = members, replica in current
            donor = None if keeps_up else self.name(current[0])
            for who in self.each_rank(replica):
                at = round(t + jitter() / 10, 6)
                write(
                    ev.StepStarted(
                        t=at,
                        **who,
                        group_id=self.group_id,
                        step=self.holds[replica],
                        max_step=step - 1,
                        members=told,
                        peer=donor,
                    )
                )
                if replica == current[0] and len(current) < len(live):
                    write(ev.Sent(t=at + 1, **who, state=old[who["rank"]], held=held))
                first = ((step * self.replicas + replica) * len(self.ranks) + who["rank"]) * BATCH
                ids = tuple(range(first, first + BATCH))
                write(ev.Contribution(t=at + 5, **who, counts=keeps_up, samples=ids))
                if not keeps_up:
                    write(ev.Healed(t=at + 8, **who, state=old[who["rank"]], parts=["model"], held=held))
                own = loss * (0.9 + jitter() / 5)
                write(
                    ev.StepEnded(
                        t=at + 9,
                        **who,
                        committed=True,
                        step=step,
                        participants=len(current),
                        learning_rates=(3e-4,),
                        loss=own,
                    )
                )
                state = new[who["rank"]]
                parts = f"{state.parameters}{state.optimizer}{step:08x}{0:08x}"
                write(ev.Digest(t=at + 9.5, **who, state=state, layout=1, parts=parts))
            self.holds[replica] = step
        self.t += STEP


def generate(folder: Path, replicas: int = 32, ranks: int = 8, steps: int = 8640, faults: int = 480) -> None:
    folder.mkdir(parents=True)
    at_steps = [(steps - 12) * number // faults for number in range(1, faults + 1)]
    job = Job(replicas=replicas, ranks_per_replica=ranks, min_replicas=replicas - 2, steps=steps)
    expect = Expect(max_stall="1m", max_recovery="5m", skip=["exact-replay"])
    scenario = Scenario(
        name="generated", job=job, faults=[Kill(at_step=step) for step in at_steps], expect=expect
    )
    store.write_json(
        folder / store.PLAN,
        make_plan(scenario, repeat="trainquake run generated.toml").model_dump(mode="json"),
    )
    curve = store.Curve(0, {step: loss_at(step, steps) for step in range(1, steps + 1)})
    store.write_file(
        folder / store.BASELINE,
        msgspec.json.encode(store.Baseline(curves=[curve], source="a formula")).decode(),
    )

    made, back = Generator(folder, replicas, ranks), {}
    made.add(ev.RunStarted, format=ev.HISTORY_FORMAT, version="0", started="2026-01-01T00:00:00+00:00")
    made.add(ev.Spawned, component="lighthouse", attempt=0, rank=None, pid=1, warm=False, log="log")
    for replica in range(replicas):
        made.add(
            ev.HostReady,
            name=f"host-{replica}",
            component=replica,
            address="",
            isolated=True,
            clock_offset=0,
            versions={"torch": "2.13.0"},
        )
        made.start(replica)
    injections = {step: injection for injection, step in enumerate(at_steps)}
    for step in range(1, steps + 1):
        if step in back:
            made.start(back[step])
        if step in injections:
            back[step + AWAY] = made.dice.choice(sorted(made.holds))
            made.kill(injections[step], back[step + AWAY], step)
        made.step(step, loss_at(step, steps))
    made.add(ev.Ending, reason="completed")
    made.add(ev.RunEnded, events=made.writer.count)
    made.writer.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    for name, default in (("replicas", 32), ("ranks", 8), ("steps", 8640), ("faults", 480)):
        parser.add_argument(f"--{name}", type=int, default=default)
    generate(**vars(parser.parse_args()))
