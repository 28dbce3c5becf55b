"""Has botocore, which boto3 and s3fs use, say who makes each request, and keeps it to the run's server."""

from __future__ import annotations

import faulthandler
import functools
import json
import os
import re
import sys
import threading
from typing import Any
from urllib.parse import urlsplit

from trainquake.host.probe import imports
from trainquake.host.probe.agent_link.link import Link
from trainquake.host.probe.files.storage import StorageContext
from trainquake.host.protocol import BUCKET_ENDPOINT, OTHER_SERVER, REQUESTER_HEADER
from trainquake.host.system.source_lines import S3_CLIENTS, user_line
from trainquake.host.system.thread_dumps import threads_in

_WAITS_FOR_STORAGE = re.compile(rf"-packages/({S3_CLIENTS}|torch/distributed/checkpoint)/")


def watch(storage: StorageContext, link: Link) -> None:
    def hook() -> None:
        kind = sys.modules["botocore.awsrequest"].AWSRequest
        prepare = kind.prepare

        @functools.wraps(prepare)
        def watched(request: Any) -> Any:
            prepared, stack, is_background = prepare(request), list[str](), False
            with link.guard:
                stack, is_background = _requester()
            server, own = urlsplit(prepared.url), urlsplit(os.environ.get(BUCKET_ENDPOINT, ""))
            if own.port and (server.hostname not in (own.hostname, "localhost") or server.port != own.port):
                link.stop_the_job(
                    f"the job was stopped at {user_line(stack)}, before it could send a request to"
                    f" {server.netloc.rpartition('@')[2]}, which is not the run's S3 server; have it take"
                    " its endpoint from AWS_ENDPOINT_URL, as boto3 and s3fs do by default",
                    OTHER_SERVER,
                )
            with link.guard:
                told = storage.requester() | {"background": is_background, "stack": stack}
                prepared.headers[REQUESTER_HEADER] = json.dumps(told)
            return prepared

        kind.prepare = watched

    imports.after("botocore.awsrequest", hook)


def _requester() -> tuple[list[str], bool]:
    """The stack of the thread that wants the request, which a client may make on another.

    Also whether that is not the main thread, so that training may go on meanwhile.
    """
    # Following another thread's frame objects can crash some releases of Python.
    with open(os.memfd_create("stacks"), "w+b", buffering=0) as dump:
        faulthandler.dump_traceback(dump, all_threads=True)
        dump.seek(0)
        threads = threads_in(dump.read())
    stacks = {
        thread: [f"{frame.file}:{frame.line}" for frame in frames] for thread, frames in threads.items()
    }
    waiting = {
        thread: stack for thread, stack in stacks.items() if any(map(_WAITS_FOR_STORAGE.search, stack))
    }
    if (main := threading.main_thread().ident) in waiting:
        return waiting[main], False
    return min(
        waiting.values(), key=lambda stack: "/" in user_line(stack).partition(",")[0], default=[]
    ), True
