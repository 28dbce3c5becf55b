"""Requests to Kubernetes' API server. Each is made again while its error may pass, until its deadline."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Callable, Collection
from typing import Any

import urllib3
from kubernetes import client

from trainquake.backends import Waiting, kubeconfig, pod_resources
from trainquake.backends.deadlines import Overdue, within
from trainquake.backends.pods import Document
from trainquake.errors import BackendError
from trainquake.scenario.backend_configs import KubernetesConfig

#: Parallel writes to a quota give 409, and a server that is throttling gives 429.
_PASSING_STATUSES = (408, 409, 429, 500, 502, 503, 504)
#: These come as 403. The last two are of a namespace or a quota that has just been made.
_PASSING_REFUSALS = re.compile(r'exceeded quota|status unknown for quota|serviceaccount "default" not found')
#: The shortest and the longest wait for one answer.
_TIMEOUTS = (2.0, 30.0)


class OverQuota(BackendError):
    """A quota would have no room for the run even if nobody else used it."""


class _PassingError(BackendError):
    def __init__(self, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class ApiServer:
    """Answers are plain data, and empty if the pod that was named is not there."""

    def __init__(self, config: KubernetesConfig) -> None:
        self.access = kubeconfig.load(config)
        self.namespace = self.access.namespace
        # urllib3 would neither repeat a POST nor tell a full quota from a missing right.
        self.access.configuration.retries = 0
        self.access.configuration.connection_pool_maxsize = 64
        self._client = client.ApiClient(self.access.configuration)
        self._api = client.CoreV1Api(self._client)

    def allows(self, verb: str, part: str, waiting: Waiting) -> bool:
        wish = {"namespace": self.namespace, "verb": verb, "resource": "pods", "subresource": part}
        review = client.AuthorizationV1Api(self._client).create_self_subject_access_review
        answer = _repeat(
            lambda: self._once(review, waiting, body={"spec": {"resourceAttributes": wish}}), waiting
        )
        return bool(answer["status"]["allowed"])

    def try_out(self, pod: Document, waiting: Waiting) -> None:
        """Raise BackendError if the server would never take it."""

        def dry_run() -> Document:
            try:
                return self._create(pod, waiting, (), dry_run="All")
            except _PassingError as error:
                # The run will wait for room.
                if "exceeded quota" in str(error):
                    return {}
                raise

        _repeat(dry_run, waiting)

    def create(self, pod: Document, waiting: Waiting, own_pods: Collection[Document]) -> Document:
        """`own_pods` are those that the run holds meanwhile."""

        def create() -> Document:
            try:
                return self._create(pod, waiting, own_pods)
            except _PassingError:
                # It may have been made, and only the answer lost.
                if made := self.read(pod["metadata"]["name"], waiting):
                    return made
                raise

        return _repeat(create, waiting)

    def read(self, name: str, waiting: Waiting) -> Document:
        return self._call(self._api.read_namespaced_pod, waiting, name=name)

    def labelled(self, label: str, waiting: Waiting) -> list[str]:
        found = self._call(self._api.list_namespaced_pod, waiting, label_selector=label)
        return [pod["metadata"]["name"] for pod in found["items"]]

    def delete(self, name: str, waiting: Waiting) -> None:
        self._call(self._api.delete_namespaced_pod, waiting, name=name)

    def evict(self, name: str, waiting: Waiting) -> None:
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        self._call(self._api.create_namespaced_pod_eviction, waiting, name=name, body=eviction)

    def await_gone(self, name: str, waiting: Waiting) -> None:
        while self.read(name, waiting):
            waiting.pause(f"the pod {name} is still there")

    def close(self) -> None:
        self._client.close()

    def _create(
        self, pod: Document, waiting: Waiting, own_pods: Collection[Document], **more: str
    ) -> Document:
        create = self._api.create_namespaced_pod
        try:
            return self._once(
                create, waiting, namespace=self.namespace, body=pod, field_validation="Strict", **more
            )
        except _PassingError as error:
            if reason := pod_resources.why_it_never_fits(str(error), list(own_pods)):
                raise OverQuota(reason) from None
            raise

    def _call(self, method: Callable[..., Any], waiting: Waiting, **arguments: Any) -> Document:
        return _repeat(lambda: self._once(method, waiting, namespace=self.namespace, **arguments), waiting)

    def _once(self, method: Callable[..., Any], waiting: Waiting, **arguments: Any) -> Document:
        timeout = min(max(waiting.left, _TIMEOUTS[0]), _TIMEOUTS[1])

        def request() -> tuple[int, Any, bytes]:
            response = method(**arguments, _preload_content=False, _request_timeout=(timeout, timeout))
            return response.status, response.headers, response.data

        try:
            # The client's timeout does not cover the renewal of credentials.
            status, headers, body = within(timeout, request)
        except client.ApiException as error:
            if not error.status:
                raise self._no_answer(error) from None
            status, headers, body = error.status, error.headers, error.body or error.reason
        except (urllib3.exceptions.HTTPError, Overdue) as error:
            raise self._no_answer(error) from None
        except ValueError as error:
            raise BackendError(f"Kubernetes would not take the pod: {_one_line(error)[:400]}") from None
        if status == 404 and "name" in arguments:
            return {}
        answer = _document(body)
        if 200 <= status < 300 and answer:
            return answer
        # A proxy or a load balancer may answer in the server's place.
        said = _one_line(answer.get("message") or f"status {status}, with no answer of the API server's")
        if status < 300 or status in _PASSING_STATUSES or _PASSING_REFUSALS.search(said):
            after = str((headers or {}).get("Retry-After", ""))
            raise _PassingError(f"Kubernetes refused: {said}", float(after) if after.isdecimal() else 0)
        raise BackendError(f"Kubernetes refused: {said}")

    def _no_answer(self, error: Exception) -> BackendError:
        host = self.access.configuration.host
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            return BackendError(f"the certificate of {host} is not one that your kubeconfig trusts")
        by_proxy = " through the proxy; see no_proxy" if "ProxyError" in repr(error) else ""
        return _PassingError(f"no Kubernetes server answers at {host}{by_proxy}")


def _repeat(request: Callable[[], Document], waiting: Waiting) -> Document:
    while True:
        try:
            return request()
        except _PassingError as error:
            reason, retry_after = str(error), error.retry_after
        waiting.pause(reason, at_least=retry_after)


def _document(body: str | bytes | None) -> Document:
    with contextlib.suppress(ValueError):
        if isinstance(parsed := json.loads(body or ""), dict):
            return parsed
    return {}


def _one_line(text: object) -> str:
    return " ".join(str(text).split())
