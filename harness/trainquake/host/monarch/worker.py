"""Monarch's worker on one host.

It runs any Python that it is sent, so it listens on the job's address alone.
"""

import sys

from monarch.actor import run_worker_loop_forever

from trainquake.host.monarch.registration import register_daemon
from trainquake.host.protocol.messages import DaemonReady
from trainquake.host.system.machine import free_port

if __name__ == "__main__":
    address = f"tcp://{sys.argv[1]}:{free_port()}"
    controller = register_daemon("worker")
    controller.send(DaemonReady("worker", address))
    run_worker_loop_forever(ca="trust_all_connections", address=address)
