"""A store on S3, GCS or Azure, through obstore."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import timedelta

import obstore
from obstore import exceptions
from obstore.store import from_url

from raykeeper.archive.store import Entry
from raykeeper.errors import MissingObjectError, StoreError, StoreRefusedError, UsageError

_PART_SIZE = 5 << 20
_CREDENTIALS = "Check the credentials in the environment, and that they may list, get, put and delete there."
_REGION = "Set AWS_REGION to the bucket's region."
# By the store's own code, since the status misleads: S3 gives 400 for an expired token, 403 for a wrong
# clock, and 200 for a batch that it refused to delete.
_REFUSAL_CODES = {
    "NoSuchBucket|ContainerNotFound": "Create the bucket, or correct --archive.",
    "AccessDenied|InvalidToken": _CREDENTIALS,
    "ExpiredToken|TokenRefreshRequired": "Renew the credentials, and start again. A role's renew themselves.",
    "RequestTimeTooSkewed": "Set this machine's clock.",
    "AuthorizationHeaderMalformed|IllegalLocationConstraintException": _REGION,
}
# Listings report these as generic errors, with the reason only in the text.
_REFUSALS = {
    **{rf"(<Code>|\(code: )({codes})\b": fix for codes, fix in _REFUSAL_CODES.items()},
    r"(?s)\?delete .*<Code>(NotImplemented|MethodNotAllowed)<": "Set AWS_DISABLE_BULK_DELETE=true.",
    "401 Unauthorized|403 Forbidden": _CREDENTIALS,
    "BadScheme": "For an endpoint without TLS, set {vendor}_ALLOW_HTTP=true.",
    "without LOCATION|incorrectly configured region": _REGION,
}
# With no keys, obstore asks the machine's metadata service. That may be only busy, so it is no refusal.
_ASKED_FOR_A_ROLE = r"/latest/(api/token|meta-data/iam)|/computeMetadata/v1/|/metadata/identity/oauth2/"
_NO_KEYS = (
    "The environment has no keys, and this machine gave none for a role. "
    "Set them as variables: profiles, such as those in ~/.aws, are not read."
)
_VENDORS = {"s": "AWS", "g": "GOOGLE", "a": "AZURE"}  # By a URL's first letter.


class BucketStore:
    is_default = False
    is_remote = True

    def __init__(self, url: str) -> None:
        self.location = url.rstrip("/")
        self._vendor = _VENDORS[url[0]]
        _check_settings({name: value for name, value in os.environ.items() if name.startswith(self._vendor)})
        try:
            self._bucket = from_url(
                self.location,
                # Brief: writers retry for ever with their own backoff, and readers have someone waiting.
                retry_config={"max_retries": 4, "retry_timeout": timedelta(seconds=15)},
            )
        except (exceptions.BaseError, ValueError) as error:
            # Even an endpoint without TLS needs them.
            lacks_certificates = "No CA certificates" in str(error)
            fix = " Install ca-certificates, or set SSL_CERT_FILE." if lacks_certificates else ""
            raise UsageError(f"Cannot use {url} as an archive: {_gist(error)}.{fix}") from None

    def put(self, key: str, data: bytes | Iterable[bytes]) -> None:
        chunks = iter([data] if isinstance(data, bytes) else data)
        first = _take(chunks, _PART_SIZE)
        second = _take(chunks, 1)
        if not second:
            with self._explained("write to"):
                obstore.put(self._bucket, key, first, use_multipart=False)
            return
        failures: list[BaseException] = []
        parts = _noting_failure(itertools.chain([first, second], chunks), failures)
        try:
            with self._explained("write to"):
                obstore.put(self._bucket, key, parts, chunk_size=_PART_SIZE, max_concurrency=2)
        finally:
            if failures:
                raise failures[0]

    def get(self, key: str, start: int = 0, end: int | None = None) -> bytes:
        with self._explained("read"):
            if end is not None:
                return bytes(obstore.get_range(self._bucket, key, start=start, end=end))
            return bytes(obstore.get(self._bucket, key).bytes())[start:]

    def entries(self, prefix: str) -> list[Entry]:
        with self._explained("read"):
            listed = obstore.list(self._bucket, prefix or None, chunk_size=1000).collect()
        return sorted(Entry(meta["path"], meta["size"], meta["last_modified"].timestamp()) for meta in listed)

    def folders(self, prefix: str) -> list[str]:
        with self._explained("read"):
            listed = obstore.list_with_delimiter(self._bucket, prefix or None)
        return sorted(path.rstrip("/").rpartition("/")[2] for path in listed["common_prefixes"])

    def delete(self, keys: Sequence[str]) -> None:
        try:
            with self._explained("delete from"):
                obstore.delete(self._bucket, list(keys))
        except MissingObjectError:
            # Azure, GCS and some S3 servers stop a batch at the first object that has gone.
            for key in keys:
                with contextlib.suppress(MissingObjectError), self._explained("delete from"):
                    obstore.delete(self._bucket, key)

    def sweep(self, prefix: str, before: float) -> None:
        """A bucket has no folders, and only its own lifecycle rule can end an abandoned upload."""

    @contextlib.contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except (exceptions.BaseError, OSError) as error:
            problem = f"Cannot {action} the archive {self.location}: {_gist(error)}."
            for pattern, fix in _REFUSALS.items():
                if re.search(pattern, str(error)):
                    raise StoreRefusedError(f"{problem} {fix.format(vendor=self._vendor)}") from None
            if isinstance(error, exceptions.PermissionDeniedError | exceptions.UnauthenticatedError):
                raise StoreRefusedError(f"{problem} {_CREDENTIALS}") from None
            if re.search(_ASKED_FOR_A_ROLE, str(error)):
                raise StoreError(f"{problem} {_NO_KEYS}") from None
            is_missing = isinstance(error, FileNotFoundError | exceptions.NotFoundError)
            # What a put misses is its own upload, and callers would take it for one of its sources.
            if (is_missing or "(code: NoSuchKey)" in str(error)) and action != "write to":
                raise MissingObjectError(problem) from None
            # A writer repeats the same put, so one that is too large for the link would never get through.
            is_slow = action == "write to" and "kind: Timeout" in str(error)
            more = f" On a slow link, set {self._vendor}_TIMEOUT=5m." if is_slow else ""
            raise StoreError(f"{problem} Check that the store is up and can be reached.{more}") from None
        except BaseException as error:
            # obstore panics on a request that it cannot even form, and a panic is no Exception.
            if type(error).__name__ != "PanicException":
                raise
            raise StoreRefusedError(
                f"Cannot {action} the archive {self.location}: its settings are malformed. "
                "Check the endpoint, region and credentials in the environment."
            ) from None


def _check_settings(environment: Mapping[str, str]) -> None:
    for name, value in environment.items():
        if re.fullmatch(r"AWS_ENDPOINT(_URL(_S3)?)?", name) and not re.fullmatch(r"https?://\S+", value):
            raise UsageError(f"{name} must be a URL, such as https://s3.example.com:9000.")
        if re.fullmatch(r"AWS_\w*(KEY|KEY_ID|TOKEN|REGION)", name) and value != value.strip():
            raise UsageError(f"{name} begins or ends with a space or a newline. Remove it.")
        # obstore would quote the "path" that it cannot open, private key and all.
        if re.fullmatch(r"GOOGLE_(SERVICE_ACCOUNT(_PATH)?|APPLICATION_CREDENTIALS)", name) and "{" in value:
            raise UsageError(f"{name} must name a file. Give the key itself as GOOGLE_SERVICE_ACCOUNT_KEY.")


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
    causes = re.findall(r'message: "([^"]*)"', text)
    return "; ".join([text.partition("\n")[0][:300], *causes[-1:]]).rstrip(".")
