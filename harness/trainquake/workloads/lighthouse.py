"""Runs torchft's lighthouse. Its one argument is the server's settings, as JSON."""

import json
import signal
import sys

from trainquake.probe.torchft_api import lighthouse_server

if __name__ == "__main__":
    server = lighthouse_server()(**json.loads(sys.argv[1]))
    while True:
        signal.pause()
