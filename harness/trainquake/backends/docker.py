"""A container for each host, on a network of the run's own."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import docker
import docker.context.config
import docker.errors
import docker.utils.socket
from docker.types import DeviceRequest
from docker.types import Mount as BindMount

from trainquake.backends import Host, Waiting, boot
from trainquake.backends.ledger import Ledger
from trainquake.backends.mounts import owner_of, with_run_dir
from trainquake.backends.placement import THIS_MACHINE, Placement, pool_of, validate_capacity
from trainquake.backends.remote import (
    HOST_LABEL,
    RUN_LABEL,
    Names,
    full_name,
    has_network_faults,
    validate_remote,
)
from trainquake.backends.streams import keep_lines, last_lines
from trainquake.errors import BackendError, BadInput
from trainquake.host.protocol import Component, is_service
from trainquake.scenario.backend_configs import DEFAULT_IMAGE, Mount
from trainquake.scenario.models import Profile
from trainquake.scenario.plan import Plan

ROCM_DEVICES = ("/dev/kfd", "/dev/dri")
_STANDARD_ERROR = 2
_CHOOSES_THE_ENGINE = ("DOCKER_HOST", "DOCKER_CONTEXT", "DOCKER_CERT_PATH", "DOCKER_TLS_VERIFY")


class DockerBackend:
    def __init__(self, plan: Plan, ledger: Ledger) -> None:
        self._plan = plan
        self._config = plan.profile.docker
        self._ledger = ledger
        self._python = self._config.python or ["python3"]
        self._names = Names()
        self._placement = Placement(plan, [THIS_MACHINE], pool_of(plan, here=True))
        engine = _chosen_engine()
        self._client = _connect(engine)
        ledger.open()
        # The user may have switched engines by the time of a cleanup.
        ledger.enter(*engine)
        with _refusals("the network"):
            labels = {RUN_LABEL: ledger.run}
            self._network = self._client.networks.create(
                ledger.run, labels=labels, internal=self._config.internal
            )

    @staticmethod
    def validate(plan: Plan) -> None:
        validate_remote(plan, isolated=True, services_keep_their_addresses=True)
        validate_capacity(plan, 1, pool_of(plan, here=True))

    @staticmethod
    def preflight(plan: Plan) -> None:
        image = plan.profile.docker.image
        try:
            with contextlib.closing(_connect(_chosen_engine())) as client, _refusals(f"the image {image!r}"):
                try:
                    client.images.get(image)
                except docker.errors.ImageNotFound:
                    build = f"build it: docker build -t {image} -f containers/cpu.Dockerfile containers"
                    fix = build if image == DEFAULT_IMAGE else "pull or build it first"
                    raise BadInput(
                        f"the Docker engine has no image {image!r}; {fix}", "docker.image"
                    ) from None
        except BackendError as error:
            raise BadInput(str(error)) from None

    @staticmethod
    def sweep(profile: Profile, run: str, entries: list[list[str]]) -> int:
        if not entries:
            return 0
        ours = {"label": f"{RUN_LABEL}={run}"}
        with contextlib.closing(_connect(entries[0])) as client, _refusals("to clean up"):
            containers, networks = (
                client.api.containers(all=True, filters=ours),
                client.api.networks(filters=ours),
            )
            for container in containers:
                with contextlib.suppress(docker.errors.NotFound):
                    client.api.remove_container(container["Id"], force=True, v=True)
            for network in networks:
                with contextlib.suppress(docker.errors.NotFound):
                    client.api.remove_network(network["Id"])
        return len(containers) + len(networks)

    def acquire(self, component: Component, waiting: Waiting) -> list[Host]:
        (slot,) = self._placement.take(component, waiting)
        name, run, api = self._names.next(component), self._ledger.run, self._client.api
        container, alias = full_name(run, name), component if isinstance(component, str) else ""
        options = options_for(self._plan, self._ledger.run_folder, for_a_service=is_service(component))
        owner = None if self._config.user else owner_of(_mounts(self._plan, self._ledger.run_folder))
        with _refusals(name):
            # Only root can become the user by itself.
            if owner and not _runs_as_root(api.inspect_image(self._config.image)):
                options["user"] = f"{os.getuid()}:{os.getgid()}"
                options["group_add"] += map(str, os.getgroups())
            self._client.containers.create(
                self._config.image,
                name=container,
                # The agent is the container's first process, so the end of its lease ends the container.
                entrypoint=[*self._python, *boot.waiting_at(container)],
                labels={RUN_LABEL: run, HOST_LABEL: name},
                network=run,
                networking_config={run: api.create_endpoint_config(aliases=[alias] if alias else None)},
                **options,
            )
            api.start(container)
            address = api.inspect_container(container)["NetworkSettings"]["Networks"][run]["IPAddress"]
        dial, end_reason = (
            functools.partial(self._dial, container),
            functools.partial(self._end_reason, container),
        )
        env = slot.env(self._plan.profile.device)
        return [
            Host(
                name, dial, True, container, address, alias=alias, env=env, owner=owner, end_reason=end_reason
            )
        ]

    def lose(self, hosts: list[Host]) -> str:
        # First, so that its peers hear nothing of its processes' end.
        with _refusals(f"to disconnect {hosts[0].name}"):
            self._network.disconnect(hosts[0].socket, force=True)
        return f"the container {hosts[0].socket} was disconnected and removed"

    def release(self, hosts: list[Host]) -> None:
        with _refusals(f"to remove {hosts[0].name}"), contextlib.suppress(docker.errors.NotFound):
            self._client.api.remove_container(hosts[0].socket, force=True, v=True)

    def close(self) -> None:
        self._placement.close()
        self._client.close()

    def _dial(self, container: str, arguments: list[str]) -> _ContainerStream:
        with _refusals("a channel"):
            command = self._client.api.exec_create(container, [*self._python, *arguments], stdin=True)
            return _ContainerStream(self._client.api.exec_start(command, socket=True))

    def _end_reason(self, container: str) -> str:
        try:
            state = self._client.api.inspect_container(container)["State"]
            if state["Running"]:
                return ""
            said = self._client.api.logs(container, stdout=False, tail=2).decode(errors="replace").split("\n")
        except docker.errors.NotFound:
            return "its container was removed, and not by trainquake"
        except OSError:
            return ""
        how = "ran out of memory" if state["OOMKilled"] else f"ended with status {state['ExitCode']}"
        return ": ".join(filter(None, (f"its container {how}", *said)))


def _runs_as_root(image: dict[str, Any]) -> bool:
    user: str = (image.get("Config") or {}).get("User") or "root"
    return user.partition(":")[0] in ("root", "0")


def _mounts(plan: Plan, run_folder: Path) -> list[Mount]:
    config, command = plan.profile.docker, plan.job.command
    needed = [Mount(source=plan.folder)] if (command or plan.runs_commands) and config.workdir is None else []
    needed += [Mount(source=text, read_only=True)] if (text := plan.job.options.get("text")) else []
    # The user's own come last, and so win.
    return with_run_dir(plan, run_folder, [*needed, *config.mounts])


def options_for(plan: Plan, run_folder: Path, for_a_service: bool) -> dict[str, Any]:
    config, mounts = plan.profile.docker, _mounts(plan, run_folder)
    with_gpus = plan.profile.device != "cpu" and not for_a_service
    options: dict[str, Any] = {
        "mounts": [BindMount(mount.at, mount.source, "bind", mount.read_only) for mount in mounts],
        "shm_size": config.shm_size,
        "mem_limit": config.memory,
        "user": config.user,
        "group_add": list(config.groups),
        "cap_add": ["NET_ADMIN"] if config.network_faults and has_network_faults(plan) else [],
    }
    devices = list(config.devices) if with_gpus or plan.profile.device == "cpu" else []
    if with_gpus and plan.profile.device == "rocm":
        devices += ROCM_DEVICES
        # By number, since an image may have no group named render.
        nodes = [Path("/dev/kfd"), *Path("/dev/dri").glob("renderD*")]
        options["group_add"] += sorted({str(node.stat().st_gid) for node in nodes if node.exists()}) or [
            "video"
        ]
    elif with_gpus:
        options["device_requests"] = [DeviceRequest(count=-1, capabilities=[["gpu"]])]
    if any("infiniband" in device for device in devices):
        # RDMA pins its buffers.
        options["cap_add"].append("IPC_LOCK")
    if not for_a_service:
        options["cap_add"] += [name for name in config.capabilities if name not in options["cap_add"]]
        options["security_opt"] = list(config.security_options)
    options["devices"] = [
        {"PathOnHost": each, "PathInContainer": each, "CgroupPermissions": "rwm"} for each in devices
    ]
    return options


def _chosen_engine() -> list[str]:
    context = os.environ.get("DOCKER_CONTEXT") or docker.context.config.get_current_context_name()
    settings = {**os.environ, "DOCKER_CONTEXT": context}
    return [settings.get(name, "") for name in _CHOOSES_THE_ENGINE]


def _connect(engine: list[str]) -> Any:
    settings = dict(zip(_CHOOSES_THE_ENGINE, engine, strict=True))
    try:
        return docker.from_env(environment=settings, timeout=120, max_pool_size=64)
    except docker.errors.DockerException as error:
        where = settings["DOCKER_HOST"] or "/var/run/docker.sock"
        if "Permission" in str(error):
            raise BackendError(f"you may not use the Docker engine at {where}; join its group") from None
        raise BackendError(f"no Docker engine answers at {where}; start one, or set DOCKER_HOST") from None


@contextlib.contextmanager
def _refusals(what: str) -> Iterator[None]:
    try:
        yield
    except docker.errors.APIError as error:
        raise BackendError(f"Docker refused {what}: {error.explanation}") from None
    except (OSError, docker.errors.DockerException) as error:
        raise BackendError(f"the Docker engine did not answer: {type(error).__name__}") from None


class _ContainerStream:
    """Docker sends both outputs down one connection, in frames."""

    def __init__(self, connection: Any) -> None:
        self.errors = last_lines()
        self._connection = connection
        self._socket = getattr(connection, "_sock", connection)
        self._socket.settimeout(None)

    def read(self) -> bytes:
        with contextlib.suppress(OSError, ValueError, docker.utils.socket.SocketError):
            while True:
                which, size = struct.unpack(">BxxxL", docker.utils.socket.read_exactly(self._connection, 8))
                data: bytes = docker.utils.socket.read_exactly(self._connection, size)
                if which == _STANDARD_ERROR:
                    keep_lines(self.errors, data)
                elif data:
                    return data
        # The SDK keeps the response alive beside its socket, and must be the one to close it.
        getattr(self._connection, "_response", self._connection).close()
        return b""

    def write(self, data: bytes) -> None:
        self._socket.sendall(data)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
