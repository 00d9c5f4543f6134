"""What the clouds answer and MinIO does not, replayed to the real client."""

import http.server
import os
import re
import threading

import pytest

from raykeeper.archive.cloud import connection
from raykeeper.archive.stores.location import open_store
from raykeeper.errors import SlowLinkError, StoreError, StoreRefusedError, UsageError


class Replay(http.server.BaseHTTPRequestHandler):
    def answer(self):
        self.server.bodies.append(self.rfile.read(int(self.headers.get("Content-Length", 0))))
        status, text = self.server.reply
        if status == 200:  # A batch's reply may name only what was asked for.
            text = text.replace("KEY", re.findall("<Key>(.*?)<", self.server.bodies[-1].decode())[0])
        self.send_response(status)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    do_GET = do_PUT = do_POST = do_DELETE = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def cloud(monkeypatch):
    server = http.server.HTTPServer(("127.0.0.1", 0), Replay)
    server.bodies = []
    url = f"http://127.0.0.1:{server.server_port}"
    for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_"))]:
        monkeypatch.delenv(name)
    for name, value in {
        "AWS_ENDPOINT_URL_S3": url,
        "AWS_ENDPOINT_URL": "http://127.0.0.1:9",  # The one above wins, in every obstore that we allow.
        "AWS_METADATA_ENDPOINT": url,
        "AWS_ALLOW_HTTP": "true",
        "AWS_ACCESS_KEY_ID": "key",
        "AWS_SECRET_ACCESS_KEY": "secret",
        "AZURE_STORAGE_ENDPOINT": url,
        "AZURE_STORAGE_ACCOUNT_NAME": "account",
        "AZURE_STORAGE_ACCOUNT_KEY": "a2V5",
    }.items():
        monkeypatch.setenv(name, value)
    threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def error(code, message="No."):
    return f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"


def undeleted(code):
    return f"<DeleteResult>{error(code).replace('<Code>', '<Key>KEY</Key><Code>')}</DeleteResult>"


@pytest.mark.parametrize(
    ("status", "code", "fix"),
    [
        (400, "ExpiredToken", "Renew the credentials"),
        (400, "InvalidToken", "Check the credentials"),
        (400, "AuthorizationHeaderMalformed", "Set AWS_REGION"),
        (400, "IllegalLocationConstraintException", "Set AWS_REGION"),
        (403, "RequestTimeTooSkewed", "clock"),
        (400, "XMinioAdminBucketQuotaExceeded", "bucket's quota"),
        (403, "QuotaExceeded", "bucket's quota"),
    ],
)
def test_what_only_a_person_can_mend_is_refused_with_its_fix(cloud, status, code, fix):
    cloud.reply = status, error(code)
    store = open_store("s3://bucket/p")
    for call in (lambda: store.put("a", b""), lambda: store.get("a"), lambda: store.entries("a")):
        with pytest.raises(StoreRefusedError, match=fix):
            call()


def test_a_batch_that_cannot_be_deleted_is_refused(cloud):
    cloud.reply = 200, undeleted("AccessDenied")
    with pytest.raises(StoreRefusedError, match="Check the credentials"):
        open_store("s3://bucket/p").delete(["a"])


def test_an_object_that_has_gone_does_not_stop_a_batch(cloud):
    cloud.reply = 200, undeleted("NoSuchKey")
    open_store("s3://bucket/p").delete(["a", "b"])
    assert b"p/b" in cloud.bodies[-1]
    assert b"p/a" not in cloud.bodies[-1]


def test_a_lost_upload_is_worth_retrying_whatever_the_key_spells(cloud):
    cloud.reply = 404, error("NoSuchUpload")
    with pytest.raises(StoreError) as failure:
        open_store("s3://bucket/p").put("runs/NoSuchBucket/a", b"x")
    assert type(failure.value) is StoreError


def test_an_upload_that_runs_out_of_time_gets_longer_unless_the_store_is_down(cloud, monkeypatch):
    monkeypatch.setattr(connection, "_LEAST_PATIENCE", 0.2)
    monkeypatch.setattr("raykeeper.archive.cloud.connection._RETRIES", 0)
    store, cloud.reply = open_store("s3://bucket/p"), (404, error("NoSuchKey"))
    monkeypatch.setattr(Replay, "do_PUT", lambda self: self.rfile.read())  # Until the client gives up.

    with pytest.raises(SlowLinkError):
        store.put("a", b"x")
    monkeypatch.setattr(Replay, "do_GET", Replay.do_PUT)
    with pytest.raises(StoreError, match="Cannot read"):
        store.put("a", b"x")

    assert store._connection.patience == 0.8


@pytest.mark.parametrize(
    ("status", "code", "is_refusal"),
    [
        (400, "KMS.DisabledException", True),
        (400, "InvalidBucketName", True),
        (405, "MethodNotAllowed", True),
        (501, "NotImplemented", True),
        (400, "RequestTimeout", False),
        (400, "KMS.ThrottlingException", False),
        (409, "OperationAborted", False),
        (429, "TooManyRequests", False),
        (503, "SlowDown", False),
    ],
)
def test_any_rejection_is_a_refusal_unless_it_passes_by_itself(cloud, monkeypatch, status, code, is_refusal):
    monkeypatch.setattr("raykeeper.archive.cloud.connection._RETRIES", 0)
    cloud.reply = status, error(code)
    with pytest.raises(StoreError, match=code) as failure:
        open_store("s3://bucket/p").put("a", b"x")
    assert isinstance(failure.value, StoreRefusedError) == is_refusal


def test_https_to_an_endpoint_without_tls_is_a_refusal(cloud, monkeypatch):
    monkeypatch.setattr(
        Replay, "handle", lambda self: (self.rfile.read1(), self.wfile.write(b"HTTP/1.1 400\r\n"))
    )
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"https://127.0.0.1:{cloud.server_port}")
    with pytest.raises(StoreRefusedError, match="does not speak TLS"):
        open_store("s3://bucket/p").get("a")


def test_azure_is_explained_in_its_own_terms_and_on_one_line(cloud, monkeypatch):
    with pytest.raises(StoreRefusedError, match="AZURE_ALLOW_HTTP"):
        open_store("az://box/p").get("a")
    monkeypatch.setenv("AZURE_ALLOW_HTTP", "true")
    cloud.reply = 404, error("ContainerNotFound", "It does not exist.\nRequestId:1\nTime:2")
    with pytest.raises(StoreRefusedError, match=r"It does not exist\. Create the bucket"):
        open_store("az://box/p").get("a")


@pytest.mark.parametrize("name", ["GOOGLE_SERVICE_ACCOUNT", "GOOGLE_APPLICATION_CREDENTIALS"])
def test_a_google_key_given_for_a_path_is_not_shown(cloud, monkeypatch, name):
    monkeypatch.setenv(name, '{"private_key": "hush"}')
    with pytest.raises(UsageError, match="must name a file") as refusal:
        open_store("gs://bucket/p")
    assert "hush" not in str(refusal.value)
    assert open_store("s3://bucket/p").is_remote


def test_a_prefix_is_not_cut_short_in_silence():
    with pytest.raises(UsageError, match="nothing more"):
        open_store("s3://bucket/team#2")
