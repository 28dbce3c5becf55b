"""Monarch's worker on one host.

It runs any Python that it is sent, so it listens on the job's address alone.
"""

import sys

from monarch.actor import run_worker_loop_forever

from trainquake.actors.door import as_service
from trainquake.agent.host import free_port

if __name__ == "__main__":
    address = f"tcp://{sys.argv[1]}:{free_port()}"
    controller = as_service("worker")
    controller.send({"says": "ready", "address": address})
    run_worker_loop_forever(ca="trust_all_connections", address=address)
