"""One module for each family of faults, each fault with its proof and its undo. Standard library only.

The agent applies those in `ON_HOST`. It hands the others to the probe: see `probe/injecting.py`.
"""

from trainquake.injectors import connections, network, process

ON_HOST = {
    "kill": process.kill,
    "terminate": process.terminate,
    "segfault": process.segfault,
    "freeze": process.freeze,
    "slow": process.slow,
    "partition": network.partition,
    "packet-loss": network.packet_loss,
    "latency": network.latency,
    "bandwidth": network.bandwidth,
    "link-down": network.link_down,
    "connection-reset": connections.reset,
}
