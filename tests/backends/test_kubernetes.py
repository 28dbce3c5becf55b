import json
import os

import pytest
from sites import profile, say

import trainquake
from trainquake import BadInput, Expect, Job, LinkDown, Scenario, Unsupported

QUICK = Scenario(job=Job(replicas=1, command=["true"]))


@pytest.mark.parametrize(
    ("table", "said"),
    [
        ({"namespace": "kube-system"}, "you may not create pods in the namespace 'kube-system'"),
        ({"kubeconfig": "/nothing"}, "no Kubernetes cluster is configured"),
        ({"tolerations": [{"key": "gpu", "efect": "NoSchedule"}]}, "efect"),
        ({"labels": {"team": "a b"}}, "metadata.labels"),
    ],
)
def test_what_the_server_would_refuse_is_one_line(site, tmp_path, table, said):
    with pytest.raises(BadInput, match=said) as refused:
        trainquake.run(QUICK, out=tmp_path / "run", profile=profile(**table))
    assert "\n" not in str(refused.value) and not isinstance(refused.value, Unsupported)


@pytest.mark.parametrize(
    ("top", "table", "said"),
    [
        # The lighthouse's pod needs no GPU. It must have started by then, or the error is about it.
        ({"device": "rocm"}, {"wait": "20s"}, "Insufficient amd.com/gpu"),
        ({}, {"node_selector": {"gpu": "mi355"}, "wait": "3s"}, "didn't match Pod's node affinity/selector"),
        ({}, {"image": "lab.invalid/other:1"}, "ErrImageNeverPull"),
        ({}, {"image": "127.0.0.1:9/other:1", "pull_policy": "always"}, "127.0.0.1:9/other"),
        ({}, {"python": "/no/python"}, "/no/python"),
    ],
)
def test_a_pod_that_cannot_start_says_why(site, tmp_path, top, table, said):
    run = trainquake.run(QUICK, out=tmp_path / "run", profile=profile(top, **table))
    assert run.verdict == "inconclusive"
    assert said in run.summary


def test_packet_loss_needs_the_profile_to_grant_net_admin(tmp_path):
    with pytest.raises(Unsupported, match=r"kubernetes.network_faults = true"):
        trainquake.run("bad-network", out=tmp_path / "run", profile=profile(network_faults=False))


def test_the_profile_reaches_the_pod(site, tmp_path):
    """The node is given stand-in GPUs and a taint, which the scheduler then holds the pod to."""
    node = os.uname().nodename
    gpus = json.dumps({"status": {"capacity": {"amd.com/gpu": "4"}}})
    say("kubectl", "patch", "node", node, "--subresource=status", "--type=merge", f"--patch={gpus}")
    say("kubectl", "taint", "node", node, "gpu=yes:NoSchedule")
    table = {
        "node_selector": {"kubernetes.io/hostname": node},
        "tolerations": [{"key": "gpu", "operator": "Exists"}],
        "volumes": [
            {
                "name": "own",
                "downwardAPI": {
                    "items": [{"path": "note", "fieldRef": {"fieldPath": "metadata.annotations['note']"}}]
                },
            }
        ],
        "volume_mounts": [{"name": "own", "mountPath": "/own"}],
        "annotations": {"note": "it's $HERE"},
        "workdir": "/own",
        "gpus_per_host": 2,
        "wait": "20s",
    }
    try:
        job = Job(replicas=2, command=["sh", "-c", "cat note; sleep 2"])
        run = trainquake.run(
            Scenario(job=job), out=tmp_path / "run", profile=profile({"device": "rocm"}, **table)
        )
        assert (run.folder / "logs/replica-1.0.log").read_text() == "it's $HERE"
        one_more = Scenario(job=Job(replicas=3, command=["true"]))
        run = trainquake.run(one_more, out=tmp_path / "more", profile=profile({"device": "rocm"}, **table))
        assert "Insufficient amd.com/gpu" in run.summary
    finally:
        say("kubectl", "taint", "node", node, "gpu-")


def test_a_pod_has_its_routes_back_after_its_link_was_down(site, tmp_path):
    show = "while sleep 0.2; do ip route | grep -c default; done & exec $0 -m trainer"
    script = ["sh", "-c", show, profile().kubernetes.python[0]]
    job = Job(
        replicas=2,
        command=script,
        steps=30,
        env={"PYTHONPATH": os.path.dirname(__file__) + "/../jobs", "PATH": "/usr/bin:/usr/sbin"},
    )
    faults = [LinkDown(target="replica:1", at_step=5, duration="1s")]
    scenario = Scenario(job=job, faults=faults, expect=Expect(skip=["loss-parity"]))
    run = trainquake.run(scenario, out=tmp_path / "run", profile=profile(workdir="/tmp"))
    run.assert_recovery_time()
    routes = [
        line for line in (run.folder / "logs/replica-1.0.log").read_text().split("\n") if line in ("0", "1")
    ]
    assert routes[0] == routes[-1] == "1" and "0" in routes
