"""`trainer.py` on torchft's own ProcessGroupNCCL, which builds Gloo underneath where torch has no NCCL."""

import os
import sys
from datetime import timedelta

import torchft
import trainer

from trainquake.host.workloads import watchdog

gloo = torchft.ProcessGroupGloo


class Group(gloo):
    def _create_pg(self, *args):
        try:
            # The real method, which gets as far as looking for NCCL or a GPU.
            torchft.ProcessGroupNCCL._create_pg(self, *args)
        except (ImportError, RuntimeError, ValueError):
            print("built with", os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING"))
        return super()._create_pg(*args)


def group(timeout: timedelta):
    made = Group(timeout)
    if careful:
        watchdog.before_any_group()
        watchdog.turn_off_for(made)
    return made


careful = sys.argv[1] == "careful"
torchft.ProcessGroupGloo = group
trainer.train(trainer.parse(["--steps=3"]))
print("left at", os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING"))
