"""Runs `trainer.py` as a built-in workload, so that tests of planted bugs start in milliseconds."""

import json
import socket
import sys
from pathlib import Path

import trainer


def main():
    run(json.loads(sys.argv[1]))


def run(settings):
    args = trainer.parse([])
    vars(args).update(settings)
    if "reads" in args:
        Path(args.reads).read_text()
    trainer.train(args, hostname=socket.gethostname())
