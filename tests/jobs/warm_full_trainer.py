"""Runs `full_trainer.py` as a built-in workload, so that it starts in milliseconds."""

import atexit
import json
import socket
import sys

import full_trainer


def main():
    run(json.loads(sys.argv[1]))


def run(settings):
    args = full_trainer.parse([])
    vars(args).update(settings, steps=settings.get("own_steps", args.steps))
    full_trainer.Trainer(args, hostname=socket.gethostname()).train()
    # A warm rank ends without these.
    atexit._run_exitfuncs()
