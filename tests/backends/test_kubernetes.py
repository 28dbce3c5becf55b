import itertools
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import api_front as api
import pytest
from sites import IMAGE, admin, profile, say

import trainquake
from support import events, eventually
from trainquake import BadInput, Expect, HostLoss, Job, LinkDown, Partition, Scenario, Unsupported
from trainquake.backends import channel, kubernetes
from trainquake.explore.doctor.cluster import examine_cluster
from trainquake.history import events as ev

QUICK = Scenario(job=Job(replicas=1, command=["true"]))


@pytest.mark.parametrize(
    ("table", "said"),
    [
        ({"namespace": "kube-system"}, "you may not create pods in the namespace 'kube-system'"),
        ({"kubeconfig": "/nothing"}, "no Kubernetes cluster is configured"),
        ({"tolerations": [{"key": "gpu", "efect": "NoSchedule"}]}, "efect"),
        ({"labels": {"team": "a b"}}, "metadata.labels"),
        ({"resources": {"memory": "lots"}}, "kubernetes.resources.memory: 'lots' is not a quantity"),
        ({"limits": {}}, "must specify limits.cpu.*set that in kubernetes.resources or kubernetes.limits"),
        ({"resources": {"memory": "21Gi"}}, "needs more limits.memory than the 20Gi that the quota 'team'"),
        # Either pod fits by itself.
        ({"resources": {"memory": "13Gi"}}, "needs more limits.memory than the 20Gi that the quota 'team'"),
        ({"lighthouse_resources": {"cpu": "3"}}, "cpu limit.*set that in kubernetes.lighthouse_resources"),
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
        ({}, {"image": "127.0.0.1:9/other:1", "pull_policy": "always", "wait": "5s"}, "127.0.0.1:9/other"),
        ({}, {"python": "/no/python"}, "/no/python"),
    ],
)
def test_a_pod_that_cannot_start_says_why(site, tmp_path, top, table, said):
    run = trainquake.run(QUICK, out=tmp_path / "run", profile=profile(top, **table))
    assert run.verdict == "inconclusive"
    assert said in run.summary


def test_a_range_for_each_pod_is_not_held_against_the_whole_run(site, tmp_path):
    """Such a range hides the quota from the preflight, so only the start finds that a run is too large."""
    spec = {"limits": [{"type": "Pod", "max": {"memory": "13Gi"}}]}
    (path := tmp_path / "range.json").write_text(
        json.dumps({"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "each"}, "spec": spec})
    )
    site.kubectl("create", f"--filename={path}")
    try:
        with pytest.raises(BadInput, match=r"usage per Pod is 13Gi.*set that in kubernetes.resources"):
            trainquake.run(QUICK, out=tmp_path / "one", profile=profile(resources={"memory": "14Gi"}))
        run = trainquake.run(QUICK, out=tmp_path / "all", profile=profile(resources={"memory": "13Gi"}))
    finally:
        site.kubectl("delete", f"--filename={path}")
    assert run.verdict == "inconclusive" and "needs more limits.memory than the 20Gi" in run.summary


def test_doctor_warns_of_a_quota_that_is_too_small_for_the_suites():
    lines = examine_cluster(profile(resources={"memory": "5Gi"}), carry_out=None)
    takes_two, takes_four = itertools.islice(lines, 2)
    assert (takes_two.status, takes_four.status) == ("ok", "warning")
    assert "4 replicas" in takes_four.what and "the quota 'team'" in takes_four.advice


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
        "user": "4321:55",
        "wait": "20s",
    }
    try:
        job = Job(replicas=2, command=["sh", "-c", "cat note; id -u; id -g; sleep 2"])
        run = trainquake.run(
            Scenario(job=job), out=tmp_path / "run", profile=profile({"device": "rocm"}, **table)
        )
        assert (run.folder / "logs/replica-1.0.log").read_text() == "it's $HERE4321\n55\n"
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


@pytest.fixture
def front(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    front = api.Front(Path(profile().kubernetes.kubeconfig), tmp_path / "kubeconfig")
    yield front
    front.close()


def test_every_request_outlasts_passing_errors_and_a_survivor_heals_from_a_new_pod(site, front, tmp_path):
    """The new pod's address was unknown when the survivor started, and must not go to the proxy either."""
    busy, broken = (429, "Too many requests"), (500, "etcdserver: leader changed")
    conflict = 409, 'Operation cannot be fulfilled on resourcequotas "team": the object has been modified'
    front.spoil(api.REVIEW, [(503, "<html>upstream is down</html>")])
    front.spoil(api.DRY_RUN, [conflict])
    front.spoil(api.CREATE, [conflict, busy, api.LOST_ANSWER, (403, "status unknown for quota: team")])
    front.spoil(api.READ, [broken, api.HANG_UP, (200, "<html>"), None, None, None, broken])
    front.spoil(api.EXEC, [(500, "error dialing backend"), api.HANG_UP, api.LOST_ANSWER])
    front.spoil(api.EVICT, [(429, "it would violate the pod's disruption budget"), broken])
    front.spoil(api.LIST, [broken])
    front.spoil(api.DELETE, [api.LOST_ANSWER, broken])
    faults = [
        HostLoss(target="replica:1", at_step=3),
        Partition(target="replica:0", at_step=8, duration="5s"),
    ]
    job = Job(replicas=2, min_replicas=1, steps=12, options={"pause": "200ms"})
    scenario = Scenario(job=job, faults=faults, expect=Expect(skip=["loss-parity"]), schedule={"max_down": 1})
    run = trainquake.run(scenario, out=tmp_path / "run", profile=profile(kubeconfig=front.kubeconfig))
    run.assert_passed()
    assert front.unused() == [] and not events(run, ev.Warned)
    cut = run.faults[1].at
    assert [heal for heal in events(run, ev.Healed) if heal.replica == 0 and heal.t > cut]


def test_an_error_that_lasts_before_the_run_is_one_line(front, tmp_path, monkeypatch):
    monkeypatch.setattr(kubernetes, "PREFLIGHT_WAIT", 0.5)
    for trouble, said in (
        ((500, "etcd is down"), "gave up after .*: Kubernetes refused: etcd is down$"),
        (api.SILENCE, "gave up after .*: no Kubernetes server answers at http://127.0.0.1"),
        ((401, "Unauthorized"), "^Kubernetes refused: Unauthorized$"),
    ):
        front.spoil(api.REVIEW, itertools.repeat(trouble))
        with pytest.raises(BadInput, match=said):
            trainquake.run(QUICK, out=tmp_path / "run", profile=profile(kubeconfig=front.kubeconfig))


def test_an_exec_that_is_never_answered_ends_the_run(site, front, tmp_path, monkeypatch):
    monkeypatch.setattr(channel, "LEASE", 2.0)
    front.spoil(api.EXEC, itertools.repeat(api.SILENCE))
    run = trainquake.run(QUICK, out=tmp_path / "run", profile=profile(kubeconfig=front.kubeconfig))
    assert run.verdict == "inconclusive"
    assert "a request for a channel had no answer" in run.summary


def waits_for(reason, folder):
    history = folder / "history.jsonl"
    eventually(
        lambda: history.exists() and any(reason in each.reason for each in events(folder, ev.HostPending))
    )


def test_a_run_waits_for_a_colleague_s_quota_and_for_an_image_that_comes_late(site, tmp_path):
    image, out = "127.0.0.1:9/late:1", tmp_path / "run"
    with ThreadPoolExecutor() as pool:
        with site.bystander(memory="19Gi"):
            here = profile(image=image, pull_policy="if-not-present", wait="2m")
            running = pool.submit(trainquake.run, QUICK, out=out, profile=here)
            waits_for("exceeded quota: team", out)
        waits_for("ErrImagePull", out)
        admin("ctr", "--namespace=k8s.io", "images", "tag", IMAGE, image)
    assert "without using torchft" in running.result().summary
