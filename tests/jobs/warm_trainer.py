"""Runs `trainer.py` as a built-in workload, so that tests of planted bugs start in milliseconds."""

import json
import socket
import sys

import trainer


def main():
    args = trainer.parse([])
    vars(args).update(json.loads(sys.argv[1]))
    trainer.train(args, hostname=socket.gethostname())
