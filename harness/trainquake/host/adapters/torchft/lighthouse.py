"""Runs torchft's lighthouse. Its one argument is the server's settings, as JSON."""

import json
import sys
import threading
from typing import Any

from trainquake.host.adapters.torchft.hooks import lighthouse_server


def run(settings: dict[str, Any]) -> None:
    _server = lighthouse_server()(**settings)
    threading.Event().wait()


if __name__ == "__main__":
    run(json.loads(sys.argv[1]))
