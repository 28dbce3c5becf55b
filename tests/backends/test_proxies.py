"""Traffic between the run's hosts goes to no proxy. Each lab has a proxy of its own as well."""

import contextlib
import json
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from interposed_hosts import Hosts, plain_host
from support import eventually
from trainquake import Kill, Profile
from trainquake.backends import Waiting, pod_streams
from trainquake.backends.kubernetes_api import ApiServer
from trainquake.errors import BackendError
from trainquake.host.protocol.messages import HostsJoined
from trainquake.host.system import proxies


@pytest.fixture
def serve():
    """Starts a server that answers with its name, and gives its port and the requests that it has had."""
    servers = []

    def start(name, address="127.0.0.1"):
        asked = []

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                asked.append(self.path)
                self.wfile.write(f"HTTP/1.0 200 OK\r\n\r\n{name}".encode())

            def do_CONNECT(self):
                asked.append(self.path)
                self.send_error(502)

        servers.append(server := HTTPServer((address, 0), Handler))
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        return server.server_port, asked

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def test_a_heal_on_this_machine_s_own_network_goes_to_no_proxy(quake, serve):
    port, asked = serve("proxy")
    env = {"http_proxy": f"http://127.0.0.1:{port}", "no_proxy": ".corp.invalid"}
    profile = Profile(local={"namespaces": "off", "env": env})
    run = quake(Kill(target="replica:1", at_step=4), replicas=2, min_replicas=2, profile=profile)
    assert not asked
    run.assert_peer_heal()


@pytest.mark.parametrize("way", ["proxy-url", "https_proxy", "no_proxy"])
def test_kubernetes_is_reached_by_the_proxy_that_kubectl_would_use(serve, tmp_path, monkeypatch, way):
    """Nothing listens at the server's address, so only the proxies can tell which way a request went."""
    ports, asked = {}, {}
    for name in ("proxy-url", "https_proxy", "http_proxy"):
        ports[name], asked[name] = serve(name)
    for name in ("https_proxy", "http_proxy"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{ports[name]}")
    monkeypatch.setenv("no_proxy", "127.0.0.7" if way == "no_proxy" else "other.invalid")
    with socket.socket() as closed:
        closed.bind(("127.0.0.7", 0))
        address = "{}:{}".format(*closed.getsockname())
        cluster = {"server": f"https://{address}"}
        if way == "proxy-url":
            cluster[way] = f"http://127.0.0.1:{ports[way]}"
        config = {
            "clusters": [{"name": "a", "cluster": cluster}],
            "contexts": [{"name": "a", "context": {"cluster": "a"}}],
        }
        (path := tmp_path / "config").write_text(json.dumps(config))
        table = Profile(backend="kubernetes", kubernetes={"kubeconfig": str(path), "context": "a"}).kubernetes
        with contextlib.closing(ApiServer(table)) as server:
            with pytest.raises(BackendError, match="no Kubernetes server answers") as refused:
                server.read("pod", Waiting.for_an_answer(0))
            with pytest.raises(BackendError, match="no channel to the pod"):
                pod_streams.execute(server.access, "pod", ["true"])
    assert ("through the proxy" in str(refused.value)) == (way != "no_proxy")
    assert asked == {name: [address, address] if name == way else [] for name in ports}


ASKS = """
import os, sys, time, urllib.request, requests
os.environ["no_proxy"] = "set.anew.invalid"
def ask():
    answers = urllib.request.urlopen(sys.argv[1]).read().decode(), requests.get(sys.argv[1]).text
    print(*answers, flush=True)
    return answers
while ask() != ("host", "host"):
    time.sleep(0.1)
"""


def test_a_running_process_learns_of_a_host_that_joins_later(serve):
    (proxy, _), (port, _) = serve("proxy"), serve("host", "127.0.0.7")
    hosts = Hosts([plain_host(0)])
    try:
        env = {"http_proxy": f"http://127.0.0.1:{proxy}"}
        log = hosts.spawn(0, [sys.executable, "-c", ASKS, f"http://127.0.0.7:{port}/"], env=env)
        assert eventually(lambda: hosts.output(log)).startswith("proxy proxy\n")
        hosts.channels[0][0].send(HostsJoined(["127.0.0.7"]))
        eventually(lambda: hosts.output(log).endswith("host host\n"), 30)
    finally:
        hosts.close()


@pytest.mark.parametrize(
    ("env", "lower", "upper"),
    [
        ({"no_proxy": "a"}, None, None),
        ({"http_proxy": ""}, None, None),
        ({"ALL_PROXY": "p"}, "{own}", "{own}"),
        ({"https_proxy": "p", "NO_PROXY": "a,localhost"}, "a,{own}", "a,{own}"),
        ({"http_proxy": "p", "no_proxy": "a", "NO_PROXY": "b"}, "a,{own}", "b,{own}"),
        ({"http_proxy": "p", "no_proxy": "*"}, "*", "*"),
    ],
)
def test_the_user_s_own_exemptions_are_kept(tmp_path, env, lower, upper):
    proxies.add_hosts(tmp_path, ["198.18.0.2", "node-2"])
    own = "localhost,127.0.0.1,::1,198.18.0.2,node-2"
    wanted = {"no_proxy": lower.format(own=own), "NO_PROXY": upper.format(own=own)} if lower else {}
    assert proxies.exemptions(env, tmp_path) == wanted
