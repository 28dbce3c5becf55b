"""Makes histories without processes: a model of a correct torchft job, which tests then damage."""

import math

from trainquake import Expect, Job, Kill, Scenario
from trainquake.history import events as ev
from trainquake.history.store import Baseline, Curve
from trainquake.history.timeline import Timeline
from trainquake.runs.judging import judge
from trainquake.scenario.plan import make_plan

STEP = 0.1


def loss_at(step):
    return 2 + 3 * math.exp(-step / 10)


def state_at(step):
    return ev.State(f"p{step}", f"o{step}", (1 / (1 + step),))


class Model:
    def __init__(self, replicas=3, min_replicas=1, sync="ddp", orchestrator="restart", **expect):
        self.job = Job(
            replicas=replicas, min_replicas=min_replicas, sync=sync, orchestrator=orchestrator, steps=1
        )
        self.expect = Expect(**expect)
        self.t = 0.0
        self.events = [ev.RunStarted(t=0, format=ev.HISTORY_FORMAT, version="0", started="")]
        self.faults = []
        self.attempt = dict.fromkeys(range(replicas), -1)
        #: The step that each live replica holds.
        self.holds = {}
        self.group_id = 0
        self.members = None
        for replica in range(replicas):
            self.start(replica)

    def add(self, kind, replica=None, **fields):
        self.t += 1e-4
        if replica is not None:
            who = "component" if "component" in kind.__struct_fields__ else "replica"
            fields = {who: replica, "attempt": self.attempt[replica], "rank": 0, **fields}
        self.events.append(kind(t=self.t, **fields))

    def name(self, replica):
        return f"r{replica}:{self.attempt[replica]}"

    def wait(self, seconds):
        self.t += seconds
        return self

    def start(self, replica, from_step=0):
        self.attempt[replica] += 1
        self.holds[replica] = from_step
        self.add(ev.Spawned, replica, pid=1, warm=False, log="log")
        self.add(ev.Joined, replica, replica_id=self.name(replica), ranks=1, group="ProcessGroupGloo")
        self.add(ev.Ready, replica, sync=self.job.sync, device="cpu", step=from_step)
        return self

    def injection(self, replica, kind=Kill, **settings):
        number = len(self.faults)
        self.faults.append(kind(target=f"replica:{replica}", at_step=number + 1, **settings))
        self.add(
            ev.FaultFired,
            replica,
            injection=number,
            occurrence=number,
            rank=None,
            step=self.holds[replica] + 1,
        )
        self.add(ev.FaultLanded, injection=number, proof="seen")
        return number

    def undo(self, injection):
        self.add(ev.FaultEnded, injection=injection, proof="")
        return self

    def kill(self, replica):
        return self.undo(self.injection(replica)).die(replica)

    def die(self, replica, code=-9):
        self.add(ev.RankEnded, replica, clean=code == 0)
        self.add(ev.Exited, replica, code=code, requested=False)
        del self.holds[replica]
        return self

    def train(self, steps=1, only=None, refusing=()):
        for _ in range(steps):
            self._round(sorted(self.holds if only is None else only), refusing)
        return self

    def _round(self, replicas, refusing):
        self.t += STEP
        members = [self.name(replica) for replica in replicas]
        self.group_id += members != self.members
        self.members = None if refusing else members
        top = max(self.holds[replica] for replica in replicas)
        current = [replica for replica in replicas if self.holds[replica] == top]
        for replica in replicas:
            donor = None if replica in current else self.name(current[0])
            fields = {"group_id": self.group_id, "step": self.holds[replica], "max_step": top}
            self.add(ev.StepStarted, replica, members=members, peer=donor, **fields)
        if len(current) < len(replicas):
            self.add(ev.Sent, current[0], state=state_at(top))
        for replica in replicas:
            loss = loss_at(top + 1) if replica in current else 99.0
            self.add(
                ev.Contribution, replica, counts=replica in current, loss=loss, samples=(top * 100 + replica,)
            )
            if replica not in current:
                self.add(ev.Healed, replica, state=state_at(top))
            committed = replica not in refusing
            fields = {
                "step": top + 1,
                "participants": len(current),
                "learning_rates": state_at(top).learning_rates,
            }
            self.add(ev.StepEnded, replica, committed=committed, loss=loss, **fields)
            self.holds[replica] = top + committed
            if committed:
                self.add(ev.Digest, replica, state=state_at(top + 1))

    def end(self, reason="completed"):
        self.add(ev.Ending, reason=reason, detail=reason)
        self.add(ev.RunEnded, events=len(self.events))
        return self

    def timeline(self, events=None, curves=None):
        plan = make_plan(Scenario(job=self.job, faults=self.faults, expect=self.expect))
        curves = curves or [Curve(0, {step: loss_at(step) for step in range(1, 400)})]
        return Timeline(plan, self.events if events is None else events, Baseline(curves=curves))

    def result(self, **changes):
        return judge(self.timeline(**changes))

    def check(self, name, **changes):
        return next(check for check in self.result(**changes).checks if check.name == name)


def scaled(factor, steps=100):
    return Curve(0, {step: factor * loss_at(step) for step in range(1, steps + 1)})
