"""A store on S3, GCS or Azure, through obstore."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import obstore
from obstore import exceptions
from obstore.store import from_url

from raykeeper.archive.cloud import refusals
from raykeeper.archive.cloud.access import UNSENDABLE, is_sendable
from raykeeper.archive.cloud.connection import VENDORS, BucketConnection
from raykeeper.archive.keys import CATALOG, MARKER, RUNS
from raykeeper.archive.stores.protocol import StoreEntry, exists
from raykeeper.errors import (
    MissingObjectError,
    NoRoleError,
    SlowLinkError,
    StoreError,
    StoreRefusedError,
    UsageError,
)

if TYPE_CHECKING:
    from obstore.store import ObjectStore

_Result = TypeVar("_Result")
_PART_SIZE = 5 << 20
_SENT_VARIABLE = re.compile(
    r"AWS_(ACCESS_KEY_ID|SECRET_ACCESS_KEY|(SESSION_|CONTAINER_AUTHORIZATION_)?TOKEN|(DEFAULT_)?REGION)"
    r"|GOOGLE_BEARER_TOKEN|AZURE_(STORAGE_(TOKEN|ACCOUNT_NAME|(ACCOUNT|ACCESS|MASTER)_KEY)|FABRIC_SESSION_TOKEN)"
)
_TELLING_SIZE = 64 << 10  # A smaller upload says little about the link.


class _UploadTimeoutError(StoreError):
    pass


class BucketStore:
    """A `Store` in a bucket."""

    is_default = False
    is_remote = True

    def __init__(self, url: str) -> None:
        self.location = url.rstrip("/")
        self._vendor = VENDORS[url[0]]
        self._has_worked = False
        _check_settings({name: value for name, value in os.environ.items() if name.startswith(self._vendor)})
        self._connection = BucketConnection(self.location, self._build)

    def _build(self, **options: Any) -> ObjectStore:
        try:
            return from_url(self.location, **options)
        except (exceptions.BaseError, ValueError) as error:
            # Even an endpoint without TLS needs them.
            lacks_certificates = "No CA certificates" in str(error)
            fix = " Install ca-certificates, or set SSL_CERT_FILE." if lacks_certificates else ""
            raise UsageError(f"Cannot use {self.location} as an archive: {_gist(error)}.{fix}") from None

    def put(self, key: str, data: bytes | Iterable[bytes]) -> None:
        chunks = iter([data] if isinstance(data, bytes) else data)
        first = _take(chunks, _PART_SIZE)
        began, patience = time.monotonic(), self._connection.patience
        try:
            self._upload(key, first, chunks)
        except _UploadTimeoutError as error:
            exists(self, MARKER)  # This raises if it is the store that is down.
            if self._connection.wait_longer(patience):
                raise SlowLinkError(str(error)) from None
            raise
        if len(first) >= _TELLING_SIZE:
            self._connection.note_upload(time.monotonic() - began)

    def _upload(self, key: str, first: bytes, chunks: Iterator[bytes]) -> None:
        second = _take(chunks, 1)
        if not second:
            self._call("write to", lambda bucket: obstore.put(bucket, key, first, use_multipart=False))
            return
        failures: list[BaseException] = []
        parts = _noting_failure(itertools.chain([first, second], chunks), failures)
        try:
            self._call(
                "write to",
                lambda bucket: obstore.put(bucket, key, parts, chunk_size=_PART_SIZE, max_concurrency=2),
                may_repeat=False,  # The parts can be read only once.
            )
        finally:
            if failures:
                raise failures[0]

    def get(self, key: str, start: int = 0, end: int | None = None) -> bytes:
        if end is not None:
            return bytes(
                self._call("read", lambda bucket: obstore.get_range(bucket, key, start=start, end=end))
            )
        return bytes(self._call("read", lambda bucket: obstore.get(bucket, key).bytes()))[start:]

    def entries(self, prefix: str) -> list[StoreEntry]:
        listed = self._call(
            "read", lambda bucket: obstore.list(bucket, prefix or None, chunk_size=1000).collect()
        )
        if prefix.partition("/")[0] in (RUNS, CATALOG) and _is_unordered(meta["path"] for meta in listed):
            raise StoreRefusedError(
                f"{self.location} lists objects out of order, so a reader could miss what is being merged. "
                "Copy the archive to a directory or to another store."
            )
        return sorted(
            StoreEntry(meta["path"], meta["size"], meta["last_modified"].timestamp()) for meta in listed
        )

    def folders(self, prefix: str) -> list[str]:
        listed = self._call("read", lambda bucket: obstore.list_with_delimiter(bucket, prefix or None))
        return sorted(path.rstrip("/").rpartition("/")[2] for path in listed["common_prefixes"])

    def delete(self, keys: Sequence[str]) -> None:
        try:
            self._delete(list(keys))
        except MissingObjectError:
            # Azure, GCS and some S3 servers stop a batch at the first object that has gone.
            for key in keys:
                with contextlib.suppress(MissingObjectError):
                    self._delete(key)

    def _delete(self, keys: str | list[str]) -> None:
        self._call("delete from", lambda bucket: obstore.delete(bucket, keys))

    def sweep(self, prefix: str, before: float) -> None:
        """A bucket has no folders, and only its own lifecycle rule can end an abandoned upload."""

    def _call(
        self, action: str, request: Callable[[ObjectStore], _Result], *, may_repeat: bool = True
    ) -> _Result:
        with self._explained(action):
            result = self._connection.call(request, may_repeat=may_repeat)
        self._has_worked = True
        return result

    @property
    def _source(self) -> str:
        return f"from {login}" if (login := self._connection.login_name) else "in the environment"

    @contextlib.contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except StoreError as error:  # There were no credentials to make the request with.
            raise type(error)(f"Cannot {action} the archive {self.location}: {error}") from None
        except UsageError as error:  # The client was built late, and callers expect only a StoreError now.
            raise StoreRefusedError(str(error)) from None
        except (exceptions.BaseError, OSError) as error:
            problem = f"Cannot {action} the archive {self.location}: {_gist(error)}."
            fix = refusals.fix_for(str(error), has_worked=self._has_worked)
            if isinstance(error, exceptions.PermissionDeniedError | exceptions.UnauthenticatedError):
                fix = fix or refusals.CHECK_CREDENTIALS
            if fix:
                refusal = NoRoleError if fix == refusals.NO_ROLE else StoreRefusedError
                raise refusal(f"{problem} {fix.format(vendor=self._vendor, source=self._source)}") from None
            if refusals.asked_for_a_role(str(error)):
                raise StoreError(f"{problem} This machine's metadata service is busy or down.") from None
            is_missing = isinstance(error, FileNotFoundError | exceptions.NotFoundError)
            # What a put misses is its own upload, and callers would take it for one of its sources.
            if (is_missing or "(code: NoSuchKey)" in str(error)) and action != "write to":
                raise MissingObjectError(problem) from None
            is_slow = action == "write to" and "kind: Timeout" in str(error)
            kind = _UploadTimeoutError if is_slow else StoreError
            raise kind(f"{problem} Check that the store is up and can be reached.") from None
        except BaseException as error:
            # obstore panics on a request that it cannot even form, and a panic is no Exception.
            if type(error).__name__ != "PanicException":
                raise
            raise StoreRefusedError(
                f"Cannot {action} the archive {self.location}: its settings are malformed. "
                f"Check the endpoint, the region, and the credentials {self._source}."
            ) from None


def _check_settings(environment: Mapping[str, str]) -> None:
    for name, value in environment.items():
        if re.fullmatch(r"AWS_ENDPOINT(_URL(_S3)?)?", name) and not re.fullmatch(r"https?://\S+", value):
            raise UsageError(f"{name} must be a URL, such as https://s3.example.com:9000.")
        if re.fullmatch(r"AWS_\w*(KEY|KEY_ID|TOKEN|REGION)", name) and value != value.strip():
            raise UsageError(f"{name} begins or ends with a space or a newline. Remove it.")
        if _SENT_VARIABLE.fullmatch(name) and not is_sendable(value):
            raise UsageError(f"{name} {UNSENDABLE}. Put it on one line.")
        # obstore would quote the "path" that it cannot open, private key and all.
        if re.fullmatch(r"GOOGLE_(SERVICE_ACCOUNT(_PATH)?|APPLICATION_CREDENTIALS)", name) and "{" in value:
            raise UsageError(f"{name} must name a file. Give the key itself as GOOGLE_SERVICE_ACCOUNT_KEY.")


def _is_unordered(keys: Iterable[str]) -> bool:
    """Stores differ on where a slash sorts, so only names of one length in one folder are compared."""
    latest: dict[tuple[str, int], str] = {}
    for key in keys:
        kind = key.rpartition("/")[0], len(key)
        if key < latest.get(kind, ""):
            return True
        latest[kind] = key
    return False


def _take(chunks: Iterator[bytes], at_least: int) -> bytes:
    taken, size = [], 0
    for chunk in chunks:
        taken.append(chunk)
        size += len(chunk)
        if size >= at_least:
            break
    return b"".join(taken)


def _noting_failure(chunks: Iterator[bytes], failures: list[BaseException]) -> Iterator[bytes]:
    """obstore wraps an exception from its input in one of its own. Keep the original."""
    try:
        yield from chunks
    except Exception as error:
        failures.append(error)
        raise


def _gist(error: Exception) -> str:
    text = str(error)
    if reply := re.search(r"<Code>([^<]*)</Code>\s*<Message>([^<\n]*)", text):
        return f"{reply[1]}: {reply[2]}".rstrip(".")
    if reply := re.search(r'"error_description": ?"(.{1,300}?)(?:"|\\r|\\n| Trace ID)', text):  # OAuth's.
        return reply[1].rstrip(". ")
    causes = re.findall(r'message: "([^"]*)"', text)
    return "; ".join([text.partition("\n")[0][:300], *causes[-1:]]).rstrip(". ")
