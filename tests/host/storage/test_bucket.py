"""`{bucket}`: the run's own S3 server, its faults, and what a job cannot reach beside it."""

import json
import socket
import sys

import pytest

from guarded_jobs import output, plant, run_guarded
from trainquake import BadInput, BucketError, BucketSlow, Job, Kill, Scenario
from trainquake.explore.resume import tries
from trainquake.explore.resume.survey import Survey
from trainquake.runs.running import prepare
from warm_jobs import warm_job

COMMAND = [sys.executable, "restarting.py", "s3://{bucket}/ck"]
KILL = Kill(target="all", at_step=10, phase="before-update")
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    with warm_job(COMMAND, tmp_path_factory.mktemp("bucket"), env={"CLIENT": "s3fs"}) as job:
        job.runner.job["env"] = {"AWS_MAX_ATTEMPTS": "2"}
        yield job


def in_the_save(kind, number, **keys):
    return kind(target="rank:0", at_step=8, phase="saving", file_operation=number, **keys)


def requests(run, step):
    operations = run.timeline.records.file_operations
    return [(each.request, each.path) for each in operations if (each.step, each.attempt) == (step, 0)]


@pytest.mark.parametrize(
    ("keys", "fault", "said"),
    [
        ({"command": ["sh", "--out=s3://mine/ck"]}, None, "job.command: has a literal s3://"),
        ({"command": ["sh", "s3://{bucket}/ck", "S3://data"]}, None, "your real bucket"),
        ({"restart_args": ["s3a://mine/ck"]}, None, "job.restart_args: has a literal s3://"),
        ({}, BucketError(at_step=1), "needs {bucket} in the command"),
    ],
)
def test_a_real_bucket_is_refused_and_so_is_a_fault_with_no_bucket(keys, fault, said):
    scenario = Scenario(
        job=Job(**{"stack": "pytorch", "command": ["sh"]} | keys), faults=[fault] if fault else []
    )
    with pytest.raises(BadInput) as error:
        prepare(scenario, None, seed=None, time_scale=1, repeat="")
    assert said in str(error.value)


LOOKS_AROUND = """
import boto3, json, os, sys
client = boto3.client("s3")
found = {"key": boto3.Session().get_credentials().access_key}
found["file"] = os.path.exists(os.path.expanduser("~/.aws/credentials"))
found["variables"] = [name for name, value in os.environ.items() if "the-users" in value]
found["objects"] = client.list_objects_v2(Bucket=sys.argv[1])["KeyCount"]
client.put_object(Bucket=sys.argv[1], Key="a b/ü", Body=b"mine")
found["read"] = client.get_object(Bucket=sys.argv[1], Key="a b/ü", Range="bytes=1-2")["Body"].read().decode()
try:
    client.create_bucket(Bucket="another")
except client.exceptions.ClientError as error:
    found["another"] = error.response["Error"]["Code"]
print(json.dumps(found))
"""


@slow
def test_a_job_finds_an_empty_bucket_and_none_of_the_users_account(tmp_path, monkeypatch):
    home = plant(tmp_path / "home", {".aws/credentials": "[default]\naws_access_key_id = the-users\n"})
    monkeypatch.setenv("HOME", str(home))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_PROFILE", "AWS_SESSION_TOKEN", "FSSPEC_S3_KEY"):
        monkeypatch.setenv(name, "the-users")
    run = run_guarded(plant(tmp_path / "work", {"look.py": LOOKS_AROUND}), "look.py", "{bucket}")
    assert json.loads(output(run)) == {
        "key": "dummy", "file": False, "variables": [], "objects": 0, "read": "in", "another": "NoSuchBucket"
    }  # fmt: skip
    assert (home / ".aws/credentials").exists() and not run.timeline.records.closed.copies


@slow
def test_a_job_that_names_another_server_is_stopped_before_it_sends_anything(job):
    with socket.create_server(("127.0.0.1", 0)) as other:
        other.setblocking(False)
        run = job(client="boto3", endpoint=f"http://127.0.0.1:{other.getsockname()[1]}")
        with pytest.raises(BlockingIOError):
            other.accept()
    ending = run.timeline.records.ending
    assert ending.code == "other-server" and "restarting.py:" in ending.detail


@slow
@pytest.mark.parametrize("client", ["boto3", "s3fs", "dcp"])
def test_each_client_resumes_exactly_through_a_failed_request(job, client):
    run = job(in_the_save(BucketError, 1), KILL, client=client)
    assert (run.verdict, run.proof.level) == ("pass", "exact")
    assert [rank.resumed.step for rank in run.timeline.records.ranks if rank.resumed] == [8]
    assert {each.line.partition(":")[0] for each in run.timeline.records.file_operations} == {"restarting.py"}


@slow
@pytest.mark.parametrize(("bug", "number", "verdict"), [("", 4, "pass"), ("marker-first", 5, "fail")])
def test_an_unfinished_multipart_upload_leaves_no_object(job, bug, number, verdict):
    run = job(in_the_save(Kill, number), until=9, client="boto3", large="1", bug=bug)
    assert requests(run, 8)[-1] == ("CompleteMultipartUpload", "ck/8/state.pt")
    assert run.verdict == verdict and ("NoSuchKey" in run.summary) == (verdict == "fail")


@slow
@pytest.mark.parametrize(("bug", "verdict"), [("", "pass"), ("swallows-errors", "fail")])
def test_an_outage_that_the_job_ignores_fails(job, bug, verdict):
    run = job(in_the_save(BucketError, 1, status=503, whole_save=True), KILL, client="boto3", bug=bug)
    assert run.verdict == verdict and ("503 Service Unavailable" in run.summary) == (verdict == "fail")


@slow
def test_an_upload_that_is_still_under_way_on_a_thread_is_no_lost_checkpoint(job):
    run = job(in_the_save(BucketSlow, 1, delay=3, duration=1), KILL, client="thread", slow_steps="1")
    assert run.verdict == "pass"
    assert [rank.resumed.step for rank in run.timeline.records.ranks if rank.resumed] == [4]


@slow
def test_a_late_upload_belongs_to_its_save_and_no_kill_overtakes_its_fault(job):
    late = {"client": "thread", "slow_steps": "1"}
    twin = job(**late)
    assert requests(twin, 8) == [("PutObject", "ck/8/state.pt"), ("PutObject", "ck/8/done")]
    (attempt,) = (each for each in tries.storage_faults(Survey(twin.timeline)) if each.is_quick)
    assert [fault.landed for fault in job(*attempt.faults, **late).faults] == [True, True]


@slow
def test_a_resume_that_never_reads_the_bucket_is_a_warning(job):
    assert not job(KILL, client="s3fs").result.warnings
    run = job(KILL, job={"command": [*COMMAND, "{run_dir}"]}, client="s3fs", local_copy="1")
    assert any("without reading its bucket" in warning for warning in run.result.warnings)


@slow
def test_a_finished_job_may_fetch_its_checkpoint_and_warm_up_before_it_loads(job):
    again = {"command": [*COMMAND, "{run_dir}"], "restart_when_finished": True}
    run = job(job=again, client="s3fs", fetches_first="1", warms_up="1")
    run.assert_passed()


@slow
def test_what_a_job_leaves_in_its_bucket_is_compared(job):
    run = job(job={"restart_when_finished": True}, client="s3fs", bug="ships-nothing")
    run.assert_fails("lost-work", match="s3://{bucket}/ck/final.pt")
