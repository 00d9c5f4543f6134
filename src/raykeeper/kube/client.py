"""Reads from a Kubernetes API server. One client serves any number of threads.

The official package supplies credentials and TLS. Its model classes are slow, so objects stay plain dicts.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import msgspec

from raykeeper.errors import UsageError
from raykeeper.kube.calls import ApiCall, PodExecution
from raykeeper.kube.credentials import KubeCredentials, load_credentials
from raykeeper.kube.resources import PODS, KubeError, KubeResource, Object

_PAGE = 500
_CHUNK = 256 * 1024
_CONNECTIONS = 32

Query = Mapping[str, str | int | None]


def connect(
    kubeconfig: Path | str | None = None,
    context: str | None = None,
    namespace: str | None = None,
    *,
    timeout: float = 10,
) -> KubeClient:
    """Makes no call yet. `timeout` is the seconds allowed to each call that does not set its own."""
    return KubeClient(load_credentials(kubeconfig, context), namespace, timeout)


class KubeClient:
    """A client of a Kubernetes API server.

    Calls raise KubeError. Where `namespace` is None they use the client's own.
    """

    def __init__(self, credentials: KubeCredentials, namespace: str | None, timeout: float) -> None:
        from kubernetes.client.rest import RESTClientObject

        credentials.settings.connection_pool_maxsize = _CONNECTIONS
        self.server: str = credentials.settings.host
        self.context = credentials.context
        self.namespace = namespace or credentials.namespace or "default"
        self.timeout = timeout
        self._credentials = credentials
        self._pool = RESTClientObject(credentials.settings).pool_manager
        PODS.path(self.namespace)  # Refuses what cannot be a name.

    def version(self) -> Object:
        return self._read(self._call("get /version"), "/version", {})

    def serves(self, resource: KubeResource) -> bool:
        """Whether the server has this resource at all. Anyone who is signed in may ask."""
        return bool(self.verbs(resource))

    def verbs(self, resource: KubeResource) -> Sequence[str]:
        """What the server can do with this resource, whoever asks. Nothing, if it does not have it."""
        try:
            listing = self._read(self._call(f"get {resource.root}"), resource.root, {})
        except KubeError as error:
            if error.kind == "not-found":
                return ()
            raise
        entries = (entry for entry in listing.get("resources") or () if entry.get("name") == resource.plural)
        return [verb for entry in entries for verb in entry.get("verbs") or ()]

    def get(self, resource: KubeResource, name: str, namespace: str | None = None) -> Object:
        _refuse_secrets(resource)
        namespace = namespace or self.namespace
        call = self._call(resource.permission("get", namespace))
        return self._read(call, resource.path(namespace, name), {})

    def list(
        self,
        resource: KubeResource,
        namespace: str | None = None,
        *,
        labels: str | None = None,
        fields: str | None = None,
        everywhere: bool = False,
    ) -> Sequence[Object]:
        """Every match, page by page, within one call's time. `everywhere` means in all namespaces."""
        _refuse_secrets(resource)
        namespace = None if everywhere else namespace or self.namespace
        call = self._call(resource.permission("list", namespace))
        query: Query = {"labelSelector": labels, "fieldSelector": fields, "limit": _PAGE}
        items = []
        while True:
            page = self._read(call, resource.path(namespace), query)
            # The items of a built-in list do not say what they are.
            identity = {"apiVersion": resource.api_version, "kind": page.get("kind", "").removesuffix("List")}
            items += [identity | item for item in page.get("items") or ()]
            if not (token := page.get("metadata", {}).get("continue")):
                return items
            query = {**query, "continue": token}

    def log(
        self,
        pod: str,
        container: str | None = None,
        namespace: str | None = None,
        *,
        previous: bool = False,
        timestamps: bool = False,
        tail: int | None = None,
        limit_bytes: int | None = None,
        timeout: float | None = None,
    ) -> Generator[bytes, None, None]:
        """A container's output, as it arrives. `limit_bytes` keeps the start of what `tail` selects."""
        query: Query = {
            "container": container,
            "previous": "true" if previous else None,
            "timestamps": "true" if timestamps else None,
            "tailLines": tail,
            "limitBytes": limit_bytes,
        }
        namespace = namespace or self.namespace
        call = self._call(PODS.permission("get", namespace, "log"), timeout)
        return self._fetch(call, PODS.path(namespace, pod, "log"), query)

    def exec(
        self,
        pod: str,
        command: Sequence[str],
        container: str | None = None,
        namespace: str | None = None,
        *,
        timeout: float | None = None,
    ) -> PodExecution:
        """Iterate over the result to run `command`, which has no shell and no input. It must only read."""
        namespace = namespace or self.namespace
        query = [("command", word) for word in command] + [("stdout", "true"), ("stderr", "true")]
        query += [("container", container)] if container else []
        url = f"{self.server}{PODS.path(namespace, pod, 'exec')}?{urlencode(query)}"
        # A WebSocket starts as a GET. Kubernetes 1.35 and later ask for `create` as well.
        permission = PODS.permission("get and create", namespace, "exec")
        return PodExecution(self._credentials, url, self._call(permission, timeout))

    def _call(self, permission: str, timeout: float | None = None) -> ApiCall:
        return ApiCall(self.server, permission, self.timeout if timeout is None else timeout)

    def _read(self, call: ApiCall, path: str, query: Query) -> Object:
        try:
            return msgspec.json.decode(b"".join(self._fetch(call, path, query)), type=Object)
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise call.failed("the answer is not from Kubernetes") from None

    def _fetch(self, call: ApiCall, path: str, query: Query) -> Generator[bytes, None, None]:
        import urllib3

        given = urlencode({key: value for key, value in query.items() if value is not None})
        try:
            with self._open(call, f"{self.server}{path}?{given}") as response:
                if response.status != 200:
                    raise call.rejected(response.status, response.read(_CHUNK))
                chunks = response.stream(_CHUNK)
                while True:
                    if socket := getattr(response.connection, "sock", None):
                        socket.settimeout(call.time_left())
                    if (chunk := next(chunks, None)) is None:
                        return
                    yield chunk
        except (urllib3.exceptions.HTTPError, OSError) as error:
            raise call.unreachable(error) from None

    @contextlib.contextmanager
    def _open(self, call: ApiCall, url: str) -> Iterator[Any]:
        import urllib3

        while True:
            response = self._pool.request(
                "GET",
                url,
                headers={**self._credentials.headers(), "user-agent": "raykeeper"},
                timeout=urllib3.Timeout(total=call.time_left()),
                retries=False,
                preload_content=False,
            )
            try:
                # 429 is how a busy server asks for patience.
                if response.status != 429 or call.time_left() < 2:
                    yield response
                    return
            finally:
                # A connection whose answer was read to the end is back in the pool already.
                response.close()
                response.release_conn()
            time.sleep(1)


def _refuse_secrets(resource: KubeResource) -> None:
    if resource.plural.lower() == "secrets":
        raise UsageError("raykeeper never reads Secrets.")
