"""`trainquake resume --cluster`: all the tries run on hosts that were asked for once."""

import itertools
import shutil
import sys

import pytest
from sites import LAB, profile

from guarded_jobs import harmed, inventory, plant
from support import JOBS
from trainquake import BadInput
from trainquake.explore.resume.explorer import Explorer
from trainquake.explore.resume.options import ResumeOptions

pytestmark = pytest.mark.skipif(LAB == "local", reason="this machine needs no allocation")


def explore(site, tmp_path, command, env, shares_the_folder=True):
    """Also returns what the cluster held at each line of progress, from the job's first start on."""
    work = plant(tmp_path / "work", {"notes.txt": "old"})
    shutil.copy(JOBS / "restarting.py", work)
    (out := tmp_path / "out").mkdir()
    table, held, before = {}, [], inventory(work)
    if LAB == "kubernetes":
        table = {"mounts": [*profile().backend_config.mounts, str(tmp_path if shares_the_folder else work)]}
        table["workdir"] = str(work)
    cluster = profile({"job": {"stack": "pytorch", "nodes": 2, "env": env}}, **table)
    options = ResumeOptions(budget=900, quick=True, steps=10, profile=cluster)
    explorer = Explorer(command, work, options, lambda line: held.append((line, sorted(site.held()))))
    result = explorer.explore(out)
    assert not harmed(before)
    since_the_start = itertools.dropwhile(lambda said: "running the job" not in said[0], held)
    return result, [names for _, names in since_the_start]


def test_a_job_that_never_trains_gets_two_hosts_and_gives_them_back(site, tmp_path):
    command = [
        "sh",
        "-c",
        'echo new > notes.txt; touch "$0/$RANK"; sleep 2; ls "$0" | xargs; exit 1',
        "{run_dir}",
    ]
    result, held = explore(site, tmp_path, command, {})
    assert result.verdict == "inconclusive" and "0 1" in result.summary
    # SLURM grants both nodes in one job. Docker has a network too.
    assert len(held[0]) == {"slurm": 1, "docker": 3, "kubernetes": 2, "ssh": 0}[LAB]


@pytest.mark.skipif(LAB != "kubernetes", reason="the other labs' hosts share this machine's folders")
def test_hosts_that_do_not_share_the_folder_are_refused(site, tmp_path):
    with pytest.raises(BadInput, match="cannot see"):
        explore(site, tmp_path, ["sh", "-c", "true", "{run_dir}"], {}, shares_the_folder=False)


@pytest.mark.soak
@pytest.mark.parametrize(
    ("place", "env", "causes"),
    [
        ("{run_dir}/ck", {}, []),
        ("s3://{bucket}/ck", {"CLIENT": "boto3", "BUG": "marker-first"}, ["cannot start again"]),
    ],
)
def test_a_job_on_two_nodes_is_tried_on_the_same_hosts_throughout(site, tmp_path, place, env, causes):
    command = ["sh", "-c", 'echo new > notes.txt; exec "$0" restarting.py "$1"', sys.executable, place]
    result, held = explore(site, tmp_path, command, env)
    assert [each.cause for each in result.findings if each.severity == "fail"] == causes, result.summary
    assert result.verdict == ("fail" if causes else "pass") and "2 ranks" in result.learnt[0]
    assert all("NoSuchKey" in each.summary for each in result.findings if each.severity == "fail")
    assert all(now == held[0] for now in held)
