"""obstore's client for one bucket, kept supplied with credentials and corrected by what the store replies."""

from __future__ import annotations

import contextlib
import os
import re
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from obstore import exceptions

from raykeeper.archive.cloud import aws, azure, google
from raykeeper.archive.cloud.access import BucketAccess, read_text
from raykeeper.archive.cloud.credentials import CredentialProvider
from raykeeper.errors import StoreRefusedError, UsageError

if TYPE_CHECKING:
    from obstore.store import ObjectStore

_Result = TypeVar("_Result")
VENDORS = {"s": "AWS", "g": "GOOGLE", "a": "AZURE"}  # By a URL's first letter.
_MOST_CORRECTIONS = 3
# Brief: writers retry for ever with their own backoff, and readers have someone waiting.
_RETRIES, _RETRY_TIME = 4, timedelta(seconds=15)
_LEAST_PATIENCE, _MOST_PATIENCE, _PATIENCE_STEP = 30.0, 1920.0, 4
_WRONG_REGION = re.compile(
    r"without LOCATION|incorrectly configured region"
    r"|(<Code>|\(code: )(AuthorizationHeaderMalformed|IllegalLocationConstraint|PermanentRedirect)"
)
_NO_BATCHES = re.compile(r"(?s)\?delete .*<Code>(NotImplemented|MethodNotAllowed)<")
_WRONG_CREDENTIALS = re.compile(
    r"401 Unauthorized|403 Forbidden|<Code>(ExpiredToken|InvalidToken|TokenRefresh)"
)
_CLIENT_VARIABLE = re.compile(
    r"(AWS|AZURE|GOOGLE)_(ALLOW_(HTTP|INVALID_CERTIFICATES)|(CONNECT_|READ_|POOL_IDLE_)?TIMEOUT|HTTP[12]_ONLY"
    r"|HTTP2_KEEP_ALIVE_(INTERVAL|TIMEOUT|WHILE_IDLE)|POOL_MAX_IDLE_PER_HOST|PROXY_(URL|EXCLUDES|CA_CERTIFICATE)"
    r"|DEFAULT_CONTENT_TYPE|RANDOMIZE_ADDRESSES|USER_AGENT)"
)


def find_access(url: str, environ: Mapping[str, str], region: str | None = None) -> BucketAccess:
    """This reads files only."""
    if url.startswith("s3"):
        return aws.find_access(_host(url), environ, region)
    return google.find_access(environ) if url.startswith("gs") else azure.find_access(_host(url), environ)


def _host(url: str) -> str:
    return url.partition("://")[2].partition("/")[0]


def _client_options(
    url: str, access: BucketAccess, environ: Mapping[str, str], patience: float
) -> dict[str, str]:
    # `read_timeout` bounds the wait for a reply, upload included, and then each pause within the reply.
    options = {"timeout": "1day", "read_timeout": f"{round(1000 * patience)}ms"}
    if access.settings.get("endpoint", "").startswith("http:"):  # The CLIs ask for no more consent than that.
        options["allow_http"] = "true"
    if access.ca_bundle:
        if not (certificates := read_text(Path(os.path.expanduser(access.ca_bundle)))):
            raise StoreRefusedError(
                f"{access.ca_bundle} is missing or empty. Correct AWS_CA_BUNDLE or ca_bundle."
            )
        options["root_certificate"] = certificates
    # Given any option, obstore drops those that it has read from the environment.
    for name, value in environ.items():
        if (match := _CLIENT_VARIABLE.fullmatch(name)) and match[1] == VENDORS[url[0]]:
            options[match[2].lower()] = value
    return options


@dataclass(frozen=True)
class _Client:
    store: ObjectStore
    access: BucketAccess
    credentials: CredentialProvider | None


class BucketConnection:
    """obstore's client for one bucket, which is built again when its settings must change.

    `build` makes obstore's client from the keyword arguments of its `from_url`.
    """

    def __init__(self, url: str, build: Callable[..., ObjectStore]) -> None:
        self.patience = _LEAST_PATIENCE  # Seconds for which a request may wait for the store's next byte.
        self._url = url
        self._is_down = False  # Until it answers, each request is made only once.
        self._build = build
        self._lock = threading.Lock()
        self._region: str | None = None
        self._learned: dict[str, str] = {}
        self._client: _Client | None = None
        # A login that cannot be used fails each request instead: a node must start without its archive.
        with contextlib.suppress(StoreRefusedError):
            self._connect()

    @property
    def login_name(self) -> str | None:
        return self._client.access.login.name if self._client and self._client.access.login else None

    def call(self, request: Callable[[ObjectStore], _Result], *, may_repeat: bool) -> _Result:
        """Make a request, and make it again if its refusal has taught us something."""
        repeats = _MOST_CORRECTIONS if may_repeat else 0
        while True:
            client = self._ready()
            grant = client.credentials and client.credentials.grant
            try:
                result = request(client.store)
            except (exceptions.BaseError, OSError) as error:
                is_down = isinstance(error, exceptions.GenericError)
                if client.credentials and _WRONG_CREDENTIALS.search(str(error)):
                    client.credentials.doubt()
                    is_corrected = client.credentials.grant != grant
                else:
                    is_corrected = self._correct(client, str(error))
                if not (is_corrected and repeats):
                    self._set_down(is_down)
                    raise
                repeats -= 1
            else:
                self._set_down(False)
                return result

    def wait_longer(self, than: float) -> bool:
        """False if that was the longest already."""
        self._set_patience(max(self.patience, min(_MOST_PATIENCE, than * _PATIENCE_STEP)))
        return self.patience > than

    def note_upload(self, seconds: float) -> None:
        """Once the link is fast again, a store that hangs must be noticed as soon as before."""
        if seconds * _PATIENCE_STEP**2 < self.patience:
            self._set_patience(max(_LEAST_PATIENCE, self.patience / _PATIENCE_STEP))

    def _set_patience(self, seconds: float) -> None:
        with self._lock, contextlib.suppress(StoreRefusedError, UsageError):
            if seconds != self.patience:
                self.patience = seconds
                self._connect()

    def _set_down(self, is_down: bool) -> None:
        with self._lock, contextlib.suppress(StoreRefusedError, UsageError):
            if is_down != self._is_down:
                self._is_down = is_down
                self._connect()

    def _ready(self) -> _Client:
        with self._lock:
            client = self._client or self._connect()
        if client.credentials:
            client.credentials.renew()
        return client

    def _connect(self) -> _Client:
        access = find_access(self._url, os.environ, self._region)
        if access.uses_machine_role and self._url.startswith("s3") and aws.forbids_machine_role(os.environ):
            raise StoreRefusedError(
                "there are no credentials for it, and AWS_EC2_METADATA_DISABLED rules out the "
                "machine's role. Set AWS_PROFILE, or keys in the environment."
            )
        credentials = self._client.credentials if self._client else None
        if not credentials or credentials.login != access.login:
            credentials = CredentialProvider(access.login) if access.login else None
        store = self._build(
            config={**access.settings, **self._learned},
            client_options=_client_options(self._url, access, os.environ, self.patience),
            credential_provider=credentials,
            retry_config={"max_retries": 0 if self._is_down else _RETRIES, "retry_timeout": _RETRY_TIME},
        )
        self._client = _Client(store, access, credentials)
        return self._client

    def _correct(self, client: _Client, refusal: str) -> bool:
        """Whether the request that met this refusal would now be made differently."""
        if not self._url.startswith("s3"):
            return False
        with self._lock:
            if _WRONG_REGION.search(refusal):
                if self._client is not client:  # Another thread has met the same.
                    return True
                region = aws.look_up_region(_host(self._url), client.access, refusal)
                if region in (None, client.access.settings["region"]):
                    return False
                self._region = region
            elif _NO_BATCHES.search(refusal):
                self._learned["disable_bulk_delete"] = "true"
            else:
                return False
            self._connect()
        return True
