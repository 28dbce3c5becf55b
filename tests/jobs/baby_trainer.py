"""`trainer.py` with its collectives in a subprocess, and a thread that keeps calling the other replicas."""

import contextlib
import multiprocessing
import os
import socket
import sys
import threading
import time
from pathlib import Path

import torchft
import trainer
from torchft.process_group import ProcessGroupBabyGloo
from torchft.work import _DummyWork


def keep_in_touch(folder):
    server = socket.create_server(("", 0), backlog=4096)
    (folder / f"{os.getpid()}.port").write_text(str(server.getsockname()[1]))
    while not time.sleep(0.1):
        for path in folder.glob("*.port"):
            with contextlib.suppress(OSError, ValueError):
                socket.create_connection(("127.0.0.1", int(path.read_text())), 0.1).close()


class Group(ProcessGroupBabyGloo):
    def __init__(self, timeout):
        # Its subprocess has to import torch within this.
        super().__init__(60)

    def allreduce(self, tensors, options):
        # Its own future has no value, which torchft's Manager does not take.
        super().allreduce(tensors, options).wait()
        return _DummyWork(tensors)


if __name__ == "__main__":
    threading.Thread(target=keep_in_touch, args=[Path(sys.argv[1])], daemon=True).start()
    if "escapes" in sys.argv:
        multiprocessing.set_executable(Path(__file__).with_name("without_preload.py"))
    torchft.ProcessGroupGloo = Group
    trainer.train(trainer.parse([]))
