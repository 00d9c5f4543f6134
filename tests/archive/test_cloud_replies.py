"""What the clouds answer and MinIO does not, replayed to the real client."""

import http.server
import os
import re
import socket
import threading

import pytest

from raykeeper.archive.location import open_store
from raykeeper.errors import StoreError, StoreRefusedError, UsageError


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
    ],
)
def test_what_only_a_person_can_mend_is_refused_with_its_fix(cloud, status, code, fix):
    cloud.reply = status, error(code)
    store = open_store("s3://bucket/p")
    for call in (lambda: store.put("a", b""), lambda: store.get("a"), lambda: store.entries("a")):
        with pytest.raises(StoreRefusedError, match=fix):
            call()


@pytest.mark.parametrize(
    ("reply", "fix"),
    [
        ((200, undeleted("AccessDenied")), "Check the credentials"),
        ((400, error("NotImplemented")), "AWS_DISABLE_BULK_DELETE"),
    ],
)
def test_a_batch_that_cannot_be_deleted_is_refused(cloud, reply, fix):
    cloud.reply = reply
    with pytest.raises(StoreRefusedError, match=fix):
        open_store("s3://bucket/p").delete(["a"])


def test_the_fix_for_a_server_without_batches_works(cloud, monkeypatch):
    monkeypatch.setenv("AWS_DISABLE_BULK_DELETE", "true")
    cloud.reply = 204, ""
    open_store("s3://bucket/p").delete(["a", "b"])
    assert cloud.bodies == [b"", b""]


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


def test_a_put_that_runs_out_of_time_names_the_setting(cloud, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("AWS_TIMEOUT", "10ms")
        with pytest.raises(StoreError, match="slow link, set AWS_TIMEOUT"):
            open_store("s3://bucket/p").put("a", b"x")


def test_a_profile_is_said_to_be_unread(cloud, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    cloud.reply = 404, ""
    with pytest.raises(StoreError, match=r"no keys.*profiles") as failure:
        open_store("s3://bucket/p").get("a")
    assert type(failure.value) is StoreError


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
