"""One module for each family of faults, each fault with its proof and its undo. Standard library only.

The agent applies those in `ON_HOST`. It hands the others to the probe: see `probe/injecting.py`.
"""

from trainquake.injectors import process

ON_HOST = {
    "kill": process.kill,
    "terminate": process.terminate,
    "segfault": process.segfault,
    "freeze": process.freeze,
    "slow": process.slow,
}
