"""Which Kubernetes cluster and namespace to use, chosen as kubectl chooses them."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import kubernetes
import yaml
from kubernetes import client
from kubernetes.config import load_incluster_config, load_kube_config

from trainquake.backends.deadlines import Overdue, within
from trainquake.errors import BackendError
from trainquake.scenario.backend_configs import KubernetesConfig
from trainquake.words import listed, seconds

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
#: A kubeconfig may run a program for its credentials, which may wait for a login in a browser.
LOGIN_WAIT = 300.0
#: As in pyproject.toml. Something else may have installed an older one, without our extra.
_OLDEST_CLIENT = 37


@dataclass
class Access:
    configuration: Any
    #: Both are empty for the account of the controller's own pod.
    files: list[str]
    context: str
    namespace: str


def load(config: KubernetesConfig) -> Access:
    if int(kubernetes.__version__.partition(".")[0]) < _OLDEST_CLIENT:
        raise BackendError(
            f"Kubernetes' client {kubernetes.__version__} is too old:"
            f" pip install 'kubernetes>={_OLDEST_CLIENT}'"
        )
    given = config.kubeconfig or os.environ.get("KUBECONFIG")
    names = given or "~/.kube/config"
    configuration = client.Configuration()
    try:
        paths = [Path(name).expanduser().absolute() for name in names.split(os.pathsep) if name]
        documents = {str(path): _read(path) for path in paths}
        files = [path for path, document in documents.items() if document]
        if not (files or given or config.context) and _OWN_NAMESPACE.exists():
            load_incluster_config(configuration)
            return Access(configuration, [], "", config.namespace or _OWN_NAMESPACE.read_text().strip())
        if not files:
            raise ValueError(f"there is nothing in {names}")
        name, context = _chosen([documents[path] for path in files], config.context, names)
        within(LOGIN_WAIT, lambda: load_kube_config(os.pathsep.join(files), name, configuration))
        return Access(configuration, files, name, config.namespace or context.get("namespace") or "default")
    except BackendError:
        raise
    except Overdue:
        raise BackendError(
            f"the login program of {names} gave no credentials in {seconds(LOGIN_WAIT)};"
            " log in with kubectl first"
        ) from None
    except Exception as error:
        # PyYAML would quote the file, which has secrets.
        said = f"{names} is not YAML" if isinstance(error, yaml.YAMLError) else " ".join(str(error).split())
        raise BackendError(
            f"no Kubernetes cluster is configured ({said[:200]}); set KUBECONFIG or kubernetes.kubeconfig"
        ) from None


def _read(path: Path) -> Any:
    return yaml.safe_load(path.read_bytes()) if path.exists() else None


def _chosen(documents: list[dict[str, Any]], wanted: str | None, names: str) -> tuple[str, dict[str, Any]]:
    """The first file that sets something wins. The client would take the last one's current context."""
    contexts: dict[str, dict[str, Any]] = {}
    for document in documents:
        wanted = wanted or document.get("current-context")
        for entry in document.get("contexts") or ():
            contexts.setdefault(entry["name"], entry["context"])
    if wanted and wanted in contexts:
        return wanted, contexts[wanted]
    lacking = f"no context {wanted!r}" if wanted else "no current context"
    choice = f"; set kubernetes.context to {listed(sorted(contexts)[:20], 'or')}" if contexts else ""
    raise BackendError(f"{names} has {lacking}{choice}")
