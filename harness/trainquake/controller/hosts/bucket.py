"""What `{bucket}` stands for: an empty bucket on moto's S3 server, which runs inside the controller.

It has no port. Each host's gateway brings it the job's requests, which it answers one at a time.
"""

from __future__ import annotations

import base64
import functools
import importlib.util
import io
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from trainquake.errors import BadInput
from trainquake.host.guard.view import key_of
from trainquake.host.protocol.messages import BucketReply, BucketRequest
from trainquake.host.storage.operations import LOGS
from trainquake.host.storage.results import digest_of
from trainquake.scenario.plan import Plan

#: Where clients look for an account. A job that has a bucket does not find these.
CREDENTIALS = ["~/.aws", "~/.boto", "~/.s3cfg"]
_ANOTHER_BUCKET = re.compile(r"\bs3[an]?://(?!\{bucket\})", re.IGNORECASE)
_NO_SUCH_BUCKET = b"<Error><Code>NoSuchBucket</Code><Message>trainquake has only {bucket}</Message></Error>"


def validate(plan: Plan) -> None:
    job = plan.job
    for key, words in (("job.command", job.command or ()), ("job.restart_args", job.restart_args)):
        if any(map(_ANOTHER_BUCKET.search, words)):
            raise BadInput(
                "has a literal s3://, and a job that is killed in mid-save could overwrite or delete what is"
                " in your real bucket; write s3://{bucket}/ck, which is an empty one on the run's own server",
                key,
            )
    if job.takes("bucket") and job.is_launcher:
        raise BadInput('cannot have {bucket} under orchestrator = "own"', "job.command")
    if job.takes("bucket") and not all(map(importlib.util.find_spec, ("moto", "flask", "flask_cors"))):
        fix = 'in trainquake\'s checkout, run: pip install ".[s3]"'
        raise BadInput(f"has {{bucket}}, which needs an S3 server; {fix}", "job.command")


def bucket_name(run_dir: Path) -> str:
    """The same in every try that has this `{run_dir}`, since a checkpoint may hold it."""
    return f"trainquake-{key_of(str(run_dir))}"[:27]


class Bucket:
    def __init__(self, run_dir: Path) -> None:
        self._name, self._worker = bucket_name(run_dir), ThreadPoolExecutor(1, "trainquake-bucket")
        app, self._backend = _server()
        self._client = app.test_client(use_cookies=False)
        self._backend.create_bucket(self._name, "us-east-1")

    def answer(self, request: BucketRequest, reply: Callable[[BucketReply], None]) -> None:
        self._worker.submit(lambda: reply(self._reply_to(request)))

    def digests(self) -> dict[str, str]:
        """Of its objects, as `FilesLeft` has those of files."""

        def read() -> dict[str, str]:
            objects = self._backend.buckets[self._name].keys if self._name in self._backend.buckets else {}
            return {
                f"s3://{{bucket}}/{key}": digest_of(io.BytesIO(stored.value))
                for key, stored in objects.items()
                # A delete marker has no value.
                if not LOGS.search(key) and hasattr(stored, "value")
            }

        return self._worker.submit(read).result()

    def close(self) -> None:
        self._worker.shutdown(cancel_futures=True)
        if (bucket := self._backend.buckets.get(self._name)) is not None:
            versions = (version for _, own in bucket.keys.iterlists() for version in own)
            for stored in (*versions, *bucket.multiparts.values()):
                # It may have a temporary file.
                getattr(stored, "dispose", lambda: None)()
            bucket.keys.clear()
            self._backend.delete_bucket(self._name)

    def _reply_to(self, request: BucketRequest) -> BucketReply:
        status, headers, body = 404, [], _NO_SUCH_BUCKET
        # Any other bucket would outlive the try.
        if unquote(re.split("[/?]", request.target)[1]) in (self._name, ""):
            given = [(name, value) for name, value in request.headers]
            data = base64.b64decode(request.body)
            with self._client.open(request.target, method=request.method, headers=given, data=data) as done:
                status, headers, body = done.status_code, list(map(list, done.headers)), done.get_data()
        return BucketReply(request.token, status, headers, base64.b64encode(body).decode())


@functools.cache
def _server() -> tuple[Any, Any]:
    """moto's WSGI application, and what holds its buckets."""
    from moto.backends import get_backend
    from moto.core.models import DEFAULT_ACCOUNT_ID
    from moto.moto_server.werkzeug_app import create_backend_app

    app = create_backend_app("s3")
    # An error of its own is then a reply with status 500.
    app.debug = False
    return app, get_backend("s3")[DEFAULT_ACCOUNT_ID]["aws"]
