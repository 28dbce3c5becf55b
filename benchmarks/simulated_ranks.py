"""Stands in for one replica's ranks in `intake.py`: each has its own connection to the agent, as a probe
has.
"""

import os
import sys
import time
from pathlib import Path

from trainquake.host.protocol.connection import Connection, in_background
from trainquake.host.protocol.messages import RegisterRank


def main(ranks: int, began: float, steps: int, answers: str) -> None:
    replica, replicas = int(os.environ["REPLICA_GROUP_ID"]), int(os.environ["NUM_REPLICA_GROUPS"])
    members, links, slowest = [f"replica_{each}" for each in range(replicas)], [], 0.0
    for rank in range(ranks):
        links.append(link := Connection.to(os.environ["TRAINQUAKE_AGENT"]))
        link.send(RegisterRank(replica, 0, rank))
        in_background(list, link.receive())
        link.send(
            {
                "type": "joined",
                "t": time.monotonic(),
                "replica_id": members[replica],
                "ranks": ranks,
                "group": "none",
            }
        )
        link.send({"type": "ready", "t": time.monotonic(), "sync": "ddp", "device": "cpu", "step": 0})
    for step in range(1, steps + 1):
        time.sleep(max(0.0, began + step - time.monotonic()))
        for rank, link in enumerate(links):
            state = {"parameters": f"{step}/{rank}", "optimizer": f"{step}", "learning_rates": [0.1]}
            for event in (
                {
                    "type": "step-started",
                    "group_id": 1,
                    "step": step - 1,
                    "max_step": step - 1,
                    "members": members if step == 1 else None,
                },
                {"type": "contribution", "counts": True, "loss": 1 / step},
                {
                    "type": "step-ended",
                    "committed": True,
                    "step": step,
                    "participants": replicas,
                    "learning_rates": [0.1],
                    "loss": 1 / step,
                },
                {"type": "digest", "state": state},
            ):
                link.send(event | {"t": time.monotonic()})
        slowest = max(slowest, time.monotonic() - began - step)
    Path(answers, str(replica)).write_text(str(slowest))
    time.sleep(3600)


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
