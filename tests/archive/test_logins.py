"""A bucket opens where its cloud's CLI would open it. The real libraries run against stand-in servers."""

import hashlib
import json
import os
import re
import ssl
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode

import pytest

from raykeeper.archive.stores.location import check_writable, open_store, refuse_unwritable
from raykeeper.doctor.host import storage
from raykeeper.errors import StoreError, StoreRefusedError, UsageError
from tests.doubles.clouds import Server, from_now, program, write
from tests.testbed.tools import require_tool
from tests.testbed.waiting import wait_until


@pytest.fixture
def serve():
    servers = []

    def start(answer, tls=None):
        servers.append(Server(answer, tls))
        return servers[-1]

    yield start
    for server in servers:
        server.close()


@pytest.fixture
def setenv(monkeypatch):
    return lambda **variables: [monkeypatch.setenv(name, str(value)) for name, value in variables.items()]


@pytest.fixture(autouse=True)
def home(tmp_path, serve, setenv, monkeypatch):
    """A home with no login, on a machine whose role must never be asked for."""
    metadata = serve(lambda _: (404, ""))
    host = metadata.url.removeprefix("http://")
    monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
    setenv(HOME=tmp_path, PATH=f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    setenv(AWS_METADATA_ENDPOINT=metadata.url, AWS_EC2_METADATA_SERVICE_ENDPOINT=metadata.url)
    setenv(
        GCE_METADATA_HOST=host, GCE_METADATA_ROOT=host, GCE_METADATA_IP=host, AZURE_MSI_ENDPOINT=metadata.url
    )
    yield tmp_path
    assert metadata.requests == []


@pytest.fixture
def bucket(serve, setenv):
    """It takes any put, in the name of any cloud."""
    server = serve(lambda _: (200, ""))
    setenv(AWS_ENDPOINT_URL_S3=server.url, GOOGLE_BASE_URL=server.url, AZURE_STORAGE_ENDPOINT=server.url)
    setenv(AWS_ALLOW_HTTP="true", GOOGLE_ALLOW_HTTP="true", AZURE_ALLOW_HTTP="true")
    return server


@pytest.fixture
def skip_ahead(monkeypatch):
    """Moves this process's clock."""

    def skip(seconds):
        earlier = time.time
        monkeypatch.setattr(time, "time", lambda: earlier() + seconds)

    return skip


def signer(bucket, store=None):
    """The key and the region that a put is signed with."""
    (store or open_store("s3://bucket/p")).put("a", b"x")
    return re.search(r"Credential=(\w+)/\d+/([\w-]+)/", bucket.authorization).groups()


def bearer(bucket, url):
    open_store(url).put("a", b"x")
    return bucket.authorization.removeprefix("Bearer ")


def keys(profile, key):
    return f"[{profile}]\naws_access_key_id = {key}\naws_secret_access_key = secret\n"


def process_profile(home, key, seconds=3600, error=None):
    reply = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": "s", "Expiration": from_now(seconds)}
    path = program(home / "bin/keys", reply, error)
    write(home / ".aws/config", f"[default]\ncredential_process = {path}\n")


def calls(home):
    return (home / "bin/calls").read_text().splitlines()


def s3_error(code):
    return f"<Error><Code>{code}</Code><Message>No.</Message></Error>"


def test_aws_takes_keys_then_the_named_profile_then_the_default(home, bucket, setenv):
    write(home / ".aws/credentials", keys("default", "DEFAULT") + keys("my lab", "LAB"))
    write(home / ".aws/config", "[default]\nregion = eu-west-1\n[profile 'my lab']\nregion = eu-north-1\n")
    assert signer(bucket) == ("DEFAULT", "eu-west-1")
    setenv(AWS_PROFILE="my lab")
    assert signer(bucket) == ("LAB", "eu-north-1")
    setenv(AWS_ACCESS_KEY_ID="PLAIN", AWS_SECRET_ACCESS_KEY="s")
    assert signer(bucket) == ("PLAIN", "eu-north-1")
    setenv(AWS_REGION="us-west-2", AWS_DEFAULT_REGION="us-west-1")
    assert signer(bucket) == ("PLAIN", "us-west-2")


def test_a_profile_alone_opens_minio(home, minio, cli):
    write(
        home / ".aws/config",
        f"[profile lab]\nservices = own\nendpoint_url = http://127.0.0.1:9\n"
        f"aws_access_key_id = {minio.env['AWS_ACCESS_KEY_ID']}\n"
        f"aws_secret_access_key = {minio.env['AWS_SECRET_ACCESS_KEY']}\n"
        f"[services own]\ns3 =\n  endpoint_url = {minio.env['AWS_ENDPOINT_URL']}\n",
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_PROFILE", "lab")
        assert storage.examine(minio.url("profile"), os.environ)[0].status == "pass"
        store = open_store(minio.url("profile"))
        check_writable(store)
        store.put("large", [bytes(6 << 20), b"end"])
        with ThreadPoolExecutor(16) as pool:
            assert set(pool.map(lambda _: store.entries("")[0].size, range(64))) == {(6 << 20) + 3}
        assert cli("ls", "--json", "--archive", store.location, env=dict(os.environ)).stdout == b"[]\n"


def test_a_role_is_assumed_and_then_renewed(home, bucket, serve, setenv, skip_ahead):
    def assume(_):
        granted = (
            f"<AccessKeyId>ROLE{len(sts.requests)}</AccessKeyId><SecretAccessKey>s</SecretAccessKey>"
            f"<SessionToken>t</SessionToken><Expiration>{from_now(3600 * len(sts.requests))}</Expiration>"
        )
        result = f"<AssumeRoleResult><Credentials>{granted}</Credentials></AssumeRoleResult>"
        return 200, f"<AssumeRoleResponse>{result}</AssumeRoleResponse>"

    sts = serve(assume)
    write(home / ".aws/credentials", keys("me", "ME"))
    write(
        home / ".aws/config",
        "[profile ops]\nrole_arn = arn:aws:iam::123456789012:role/ops\nsource_profile = me\n",
    )
    setenv(AWS_PROFILE="ops", AWS_ENDPOINT_URL_STS=sts.url)
    store = open_store("s3://bucket/p")

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: signer(bucket, store)[0], range(8))) == {"ROLE1"}
    assert "Credential=ME/" in sts.authorization
    assert bucket.requests[-1].headers["x-amz-security-token"] == "t"
    skip_ahead(3500)
    assert signer(bucket, store)[0] == "ROLE2"


def test_sso_opens_a_bucket_once_its_user_has_logged_in(home, bucket, serve, setenv, skip_ahead):
    role = {"accessKeyId": "SSO", "secretAccessKey": "s", "sessionToken": "t"}
    sso = serve(lambda _: (200, {"roleCredentials": {**role, "expiration": int(time.time() + 3600) * 1000}}))
    write(
        home / ".aws/config",
        "[profile work]\nsso_session = corp\nsso_account_id = 123456789012\nsso_role_name = Dev\n"
        "[sso-session corp]\nsso_start_url = https://corp.invalid/start\nsso_region = us-east-1\n",
    )
    setenv(AWS_PROFILE="work", AWS_ENDPOINT_URL_SSO=sso.url)
    store = open_store("s3://bucket/p")
    with pytest.raises(StoreRefusedError, match="Run `aws sso login --profile work`"):
        store.put("a", b"")

    token = {"accessToken": "from-login", "expiresAt": from_now(3600)}
    write(home / f".aws/sso/cache/{hashlib.sha1(b'corp').hexdigest()}.json", token)
    skip_ahead(10)

    assert signer(bucket, store)[0] == "SSO"
    assert sso.requests[0].headers["x-amz-sso_bearer_token"] == "from-login"


def test_credentials_outlast_a_failed_renewal_but_not_their_end(home, bucket, skip_ahead):
    process_profile(home, "FIRST")
    store = open_store("s3://bucket/p")
    assert signer(bucket, store)[0] == "FIRST"

    process_profile(home, "", error="the vault is locked")
    skip_ahead(3400)
    assert (signer(bucket, store)[0], len(calls(home))) == ("FIRST", 2)
    skip_ahead(300)
    with pytest.raises(StoreRefusedError, match=r"profile default cannot be used: .*the vault is locked"):
        store.put("a", b"")


def test_keys_that_were_replaced_in_their_file_are_read_again(home, bucket):
    write(home / ".aws/credentials", keys("default", "OLD"))
    store = open_store("s3://bucket/p")
    assert signer(bucket, store)[0] == "OLD"

    write(home / ".aws/credentials", keys("default", "NEW"))
    bucket.answer = lambda _: (400, s3_error("ExpiredToken")) if "OLD" in bucket.authorization else (200, "")
    assert signer(bucket, store)[0] == "NEW"

    bucket.answer = lambda _: (403, s3_error("AccessDenied"))
    with pytest.raises(StoreRefusedError, match="Check the credentials from the AWS profile default"):
        store.put("a", b"")


def test_a_containers_role_is_not_passed_over(bucket, serve, setenv):
    role = {"AccessKeyId": "TASK", "SecretAccessKey": "s", "Token": "t", "Expiration": from_now(3600)}
    setenv(AWS_CONTAINER_CREDENTIALS_FULL_URI=serve(lambda _: (200, role)).url)
    assert signer(bucket)[0] == "TASK"


@pytest.mark.parametrize(
    ("config", "error"),
    [
        ("", "profile lab is in neither"),
        ("[profile lab]\nregion = eu-west-1\n", "profile lab has no credentials"),
        ("[profile lab]\nhunter2\n", "cannot be parsed at line 2"),
        ("[profile lab]\ncredential_process = echo hunter2\n", "its answer is not JSON"),
        ("[profile lab]\nsso_region = eu-west-1\n", "profile lab cannot be used"),
        (
            "[profile lab]\nrole_arn = arn:aws:iam::1:role/writer\nsource_profile = me\nmfa_serial = x\n"
            + keys("profile me", "ME"),
            "needs an MFA code. Enter one at `aws",
        ),
    ],
    ids=["missing", "empty", "malformed", "bad process", "half of sso", "mfa"],
)
def test_a_profile_that_cannot_be_used_is_refused(home, bucket, setenv, config, error):
    write(home / ".aws/config", config)
    setenv(AWS_PROFILE="lab")
    store = open_store("s3://bucket/p")  # A node starts even so.

    with pytest.raises(
        StoreRefusedError, match=f"^Cannot write to the archive s3://bucket/p: .*{error}"
    ) as refusal:
        store.put("a", b"")

    assert "hunter2" not in str(refusal.value)
    assert bucket.requests == []


def test_a_login_that_hangs_is_ended(home, bucket, az_login, monkeypatch):
    monkeypatch.setattr("raykeeper.archive.cloud.credentials.FETCH_SECONDS", 1)
    os.mkfifo(home / "alive")
    write(home / "bin/az", f"#!/bin/sh\nexec sleep 600 3> {home}/alive\n")

    with open(os.open(home / "alive", os.O_RDONLY | os.O_NONBLOCK), "rb") as alive:
        with pytest.raises(StoreError, match="no answer came in 1 s"):
            open_store("az://box/p").put("a", b"")
        wait_until(lambda: alive.read() == b"", 10, "`az` to end")


@pytest.mark.parametrize(
    ("file", "text", "url", "source"),
    [
        (
            ".aws/credentials",
            keys("default", "K") + "aws_session_token = a\n hunter2",
            "s3",
            "token.*/credentials",
        ),
        (".aws/config", keys("default", "K\n hunter2"), "s3", "aws_access_key_id .* default in .*/config"),
        (".aws/config", keys("default", "K") + "region = a\n hunter2", "s3", "region in the AWS profile"),
        (".azure/config", "[storage]\nkey = a2V5\naccount = a\n hunter2", "az", "account in .*/config"),
    ],
    ids=["token", "key", "region", "azure"],
)
def test_a_wrapped_value_in_a_file_is_named_and_not_shown(home, bucket, capfd, file, text, url, source):
    write(home / file, text)
    with pytest.raises(StoreRefusedError, match=f"{source}.* has a line break") as refusal:
        open_store(f"{url}://bucket/p").put("a", b"")
    assert "hunter2" not in str(refusal.value)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("name", "url"),
    [("AWS_SESSION_TOKEN", "s3"), ("GOOGLE_BEARER_TOKEN", "gs"), ("AZURE_STORAGE_TOKEN", "az")],
)
def test_a_wrapped_variable_is_named_and_not_shown(bucket, setenv, name, url):
    setenv(
        AWS_ACCESS_KEY_ID="K", AWS_SECRET_ACCESS_KEY="s", AZURE_STORAGE_ACCOUNT="a", **{name: "a\nhunter2"}
    )
    with pytest.raises(UsageError, match=f"^{name} has a line break") as refusal:
        open_store(f"{url}://bucket/p").put("a", b"")
    assert "hunter2" not in str(refusal.value)


def test_a_wrapped_token_from_a_program_is_named_and_not_shown(home, bucket, az_login):
    write(home / "reply", {"accessToken": "a\nhunter2", "expires_on": int(time.time()) + 3600})
    write(home / "bin/az", f"#!/bin/sh\ncat {home}/reply\n")
    with pytest.raises(StoreRefusedError, match=r"`az` .* token .* has a line break") as refusal:
        open_store("az://box/p").put("a", b"")
    assert "hunter2" not in str(refusal.value)


def test_a_containers_token_file_with_a_line_break_is_named(home, bucket, setenv):
    setenv(AWS_CONTAINER_CREDENTIALS_FULL_URI=bucket.url)
    setenv(AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE=write(home / "token", "hunter2\n"))
    with pytest.raises(StoreRefusedError, match=f"{home}/token, .* has a line break") as refusal:
        open_store("s3://bucket/p").put("a", b"")
    assert "hunter2" not in str(refusal.value)


def test_a_wrapped_key_of_a_source_profile_is_not_shown(home, bucket, setenv):
    role = "[default]\nrole_arn = arn:aws:iam::123456789012:role/r\nsource_profile = base\n"
    write(home / ".aws/config", role + keys("profile base", "K\n hunter2"))
    setenv(AWS_ENDPOINT_URL_STS=bucket.url, AWS_MAX_ATTEMPTS=1)
    with pytest.raises(StoreRefusedError, match=r"profile default .* has a line break") as refusal:
        open_store("s3://bucket/p").put("a", b"")
    assert "hunter2" not in str(refusal.value)


def test_doctor_fails_a_profile_that_is_missing(bucket, setenv):
    setenv(AWS_PROFILE="lab")
    (check,) = storage.examine("s3://bucket/p", os.environ)
    assert (check.status, check.fix) == ("fail", "Add it there, or correct AWS_PROFILE.")


def test_the_machines_role_can_be_switched_off(bucket, setenv):
    setenv(AWS_EC2_METADATA_DISABLED="true")
    with pytest.raises(StoreRefusedError, match="no credentials"):
        open_store("s3://bucket/p").put("a", b"")


def test_the_machines_role_is_used_when_nothing_else_is_named(home, bucket, serve, setenv):
    role = {"AccessKeyId": "MACHINE", "SecretAccessKey": "s", "Token": "t", "Expiration": from_now(3600)}
    metadata = serve(lambda request: (200, role if request.path.endswith("/name") else "name"))
    setenv(AWS_EC2_METADATA_SERVICE_ENDPOINT=metadata.url)
    write(home / ".aws/config", "[default]\nregion = eu-west-1\n")
    assert signer(bucket) == ("MACHINE", "eu-west-1")


def test_a_buckets_region_is_looked_up_once(bucket, setenv):
    def answer(request):
        if "/ap-south-1/" in request.headers.get("authorization", ""):
            return 200, ""
        return 301, s3_error("PermanentRedirect"), {"x-amz-bucket-region": "ap-south-1"}

    bucket.answer = answer
    setenv(AWS_ACCESS_KEY_ID="PLAIN", AWS_SECRET_ACCESS_KEY="s")
    store = open_store("s3://bucket/p")

    assert signer(bucket, store) == signer(bucket, store) == ("PLAIN", "ap-south-1")
    assert [request.method for request in bucket.requests] == ["PUT", "HEAD", "PUT", "PUT"]


@pytest.fixture
def tls(home):
    """For a server whose authority is in ca.pem."""

    def openssl(words):
        subprocess.run([require_tool("openssl"), *words.split()], cwd=home, check=True, capture_output=True)

    new = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1"
    openssl(f"{new} -subj /CN=ca -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign")
    openssl(
        f"{new} -subj /CN=store -keyout key -out pem -CA ca.pem -CAkey ca.key "
        "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(home / "pem", home / "key")
    return tls


def test_a_profiles_own_certificate_authority_is_trusted(home, serve, setenv, tls):
    bucket = serve(lambda _: (200, ""), tls)
    write(home / ".aws/config", f"[default]\nendpoint_url = {bucket.url}\nca_bundle = {home}/ca.pem\n")
    setenv(AWS_ACCESS_KEY_ID="PLAIN", AWS_SECRET_ACCESS_KEY="s", AWS_USER_AGENT="mine")

    assert signer(bucket)[0] == "PLAIN"
    assert bucket.requests[-1].headers["user-agent"] == "mine"


def test_no_clouds_library_is_loaded_and_no_signal_stays_blocked(home, bucket):
    """As under `run`, whose collector blocks every signal and does not get its children's exit statuses."""
    process_profile(home, "KEY")
    with (home / "bin/keys").open("a") as script:
        script.write(f"exec grep SigBlk /proc/self/status > {home}/mask\n")
    write(home / "json.py", "raise SystemExit('a file of the user was run')")
    code = (
        "import signal, sys; from raykeeper.archive.stores.location import open_store\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())\n"
        "signal.signal(signal.SIGCHLD, signal.SIG_IGN)\n"
        "open_store('s3://bucket/p').put('a', b'')\n"
        "print([name for name in sys.modules if name.startswith(('boto', 'google.auth', 'requests'))])"
    )

    assert subprocess.check_output([sys.executable, "-I", "-c", code], cwd=home, text=True) == "[]\n"
    assert "Credential=KEY/" in bucket.authorization
    assert (home / "mask").read_text().split()[1] == "0" * 16


@pytest.fixture
def google(home, serve, setenv, tls):
    def answer(request):
        if request.path.endswith(":generateAccessToken"):
            source = request.headers["authorization"].removeprefix("Bearer ")
            assert json.loads(request.body)["scope"]
            return 200, {"accessToken": f"robot-for-{source}", "expireTime": from_now(3600)}
        if "subject_token=from-the-cluster" in request.body:
            return 200, {"access_token": "federated", "expires_in": 3600}
        if urlencode({"refresh_token": "good"}) in request.body:
            return 200, {"access_token": "user", "expires_in": 3600}
        return 400, {"error": "invalid_grant", "error_description": "It was revoked."}

    setenv(REQUESTS_CA_BUNDLE=home / "ca.pem")
    return serve(answer, tls)


def federation(home, google, subject="from-the-cluster"):
    return {
        "type": "external_account",
        "audience": "//iam.googleapis.com/projects/1/locations/global/workloadIdentityPools/p/providers/k",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": f"{google.url}/v1/token",
        "credential_source": {"file": str(write(home / "subject", subject))},
    }


def test_a_google_federation_file_opens_a_bucket_until_it_is_revoked(home, bucket, google, setenv):
    setenv(GOOGLE_APPLICATION_CREDENTIALS=write(home / "pool.json", federation(home, google)))
    assert bearer(bucket, "gs://bucket/p") == "federated"

    write(home / "subject", "stale")
    with pytest.raises(StoreRefusedError, match=r"pool\.json cannot be used: .*It was revoked"):
        bearer(bucket, "gs://bucket/p")


def test_a_google_impersonation_file_opens_a_bucket(home, bucket, google):
    source = {"type": "external_account_authorized_user", "token_url": f"{google.url}/v1/token"}
    robot = "projects/-/serviceAccounts/robot@p.invalid"
    write(
        home / ".config/gcloud/application_default_credentials.json",
        {
            "type": "impersonated_service_account",
            "service_account_impersonation_url": f"{google.url}/v1/{robot}:generateAccessToken",
            "source_credentials": {**source, "client_id": "i", "client_secret": "s", "refresh_token": "good"},
        },
    )
    assert bearer(bucket, "gs://bucket/p") == "robot-for-user"


def test_gclouds_own_login_comes_before_the_application_default(home, bucket, google):
    write(home / ".config/gcloud/application_default_credentials.json", federation(home, google))
    write(home / ".config/gcloud/active_config", "work")
    write(home / ".config/gcloud/configurations/config_work", "[core]\naccount = me@corp.invalid\n")
    program(home / "bin/gcloud", {"credential": {"access_token": "cli", "token_expiry": from_now(3600)}})
    assert bearer(bucket, "gs://bucket/p") == "cli"

    program(home / "bin/gcloud", error="ERROR: Reauthentication failed.")
    with pytest.raises(StoreRefusedError, match=r"Reauthentication failed\. Run `gcloud auth login`"):
        bearer(bucket, "gs://bucket/p")


@pytest.fixture
def az_login(home, setenv):
    setenv(AZURE_STORAGE_ACCOUNT="account")
    write(home / ".azure/azureProfile.json", "\ufeff" + json.dumps({"subscriptions": [{"isDefault": True}]}))
    program(home / "bin/az", {"accessToken": "cli", "expires_on": int(time.time()) + 3600})


def test_az_login_opens_a_container_unless_a_key_is_given(home, bucket, az_login, setenv):
    assert bearer(bucket, "az://box/p") == "cli"
    assert calls(home) == ["account get-access-token --resource https://storage.azure.com/ --output json"]

    setenv(AZURE_STORAGE_KEY="a2V5")
    assert bearer(bucket, "az://box/p").startswith("SharedKey account:")
    setenv(
        AZURE_STORAGE_CONNECTION_STRING=f"AccountName=other;AccountKey=a2V5cw==;BlobEndpoint={bucket.url}/other"
    )
    assert bearer(bucket, "az://box/p").startswith("SharedKey other:")
    assert bucket.requests[-1].path == "/other/box/p/a"


@pytest.mark.parametrize(
    ("problem", "kind"),
    [
        ("AADSTS700082: The refresh token has expired", StoreRefusedError),
        ("Max retries exceeded", StoreError),
    ],
)
def test_a_login_that_has_ended_is_told_from_one_that_is_out_of_reach(home, bucket, az_login, problem, kind):
    program(home / "bin/az", error=f"ERROR: {problem} for {'eyJ0eXAi' * 8}")
    with pytest.raises(StoreError, match=f"{problem} for. Run `az login`") as failure:
        open_store("az://box/p").put("a", b"")
    assert type(failure.value) is kind


def test_a_server_without_batches_gets_one_delete_for_each_object(bucket, setenv):
    setenv(AWS_ACCESS_KEY_ID="PLAIN", AWS_SECRET_ACCESS_KEY="s")
    bucket.answer = lambda request: (
        (400, s3_error("NotImplemented")) if request.method == "POST" else (204, "")
    )
    open_store("s3://bucket/p").delete(["a", "b"])
    assert {one.path for one in bucket.requests if one.method == "DELETE"} == {"/bucket/p/a", "/bucket/p/b"}


def test_a_store_whose_listings_have_no_order_is_refused(bucket, setenv):
    setenv(AWS_ACCESS_KEY_ID="PLAIN", AWS_SECRET_ACCESS_KEY="s")
    facts = f"<Size>1</Size><LastModified>{from_now(0)}</LastModified>"
    contents = "".join(f"<Contents><Key>p/runs/c/{name}</Key>{facts}</Contents>" for name in "21")
    bucket.answer = lambda _: (200, f"<ListBucketResult>{contents}</ListBucketResult>")

    with pytest.raises(StoreRefusedError, match="out of order"):
        open_store("s3://bucket/p").entries("runs/c")
    with pytest.raises(UsageError, match="directory bucket"):
        open_store("s3://logs--usw2-az1--x-s3/p")


def sts_error(code):
    return f"<ErrorResponse><Error><Code>{code}</Code><Message>No.</Message></Error></ErrorResponse>"


ENTRA = {"error": "invalid_request", "error_description": "AADSTS70021: No matching record. Trace ID: 1"}
ISSUER_REPLIES = [
    ("sts", 400, sts_error("InvalidIdentityToken"), "InvalidIdentityToken: No. STS refused"),
    ("sts", 403, sts_error("AccessDenied"), "trust policy"),
    ("sts", 400, sts_error("Throttling"), None),
    ("sts", 400, sts_error("IDPCommunicationError"), None),
    ("sts", 503, "", None),
    ("entra", 400, ENTRA, "AADSTS70021: No matching record. Entra refused"),
    ("entra", 401, ENTRA, "Entra refused"),
    ("entra", 403, "", "Entra refused"),
    ("entra", 400, {"error": "temporarily_unavailable"}, None),
    ("entra", 429, "", None),
    ("eks", 404, "", "given no role"),
    ("ec2", 404, "", "gave none for a role"),
    ("ec2", 429, "", None),
    ("gce", 404, "", "gave none for a role"),
    ("gce", 503, "", None),
    ("azure", 400, {"error_description": "Identity not found"}, "gave none for a role"),
    ("azure", 410, "", None),
]


@pytest.fixture
def use_issuer(home, bucket, serve, setenv, tls, monkeypatch):
    """Sets a pod's or a machine's identity up, with `answer` as its issuer. Gives the store."""
    monkeypatch.setattr("raykeeper.archive.cloud.connection._RETRIES", 0)
    token = write(home / "token", "a-token")

    def use(issuer, answer):
        url = serve(answer, tls if issuer in ("sts", "entra") else None).url
        host = url.partition("://")[2]
        variables = {
            "sts": {"AWS_ROLE_ARN": "arn", "AWS_WEB_IDENTITY_TOKEN_FILE": token, "AWS_ENDPOINT_URL_STS": url},
            "eks": {
                "AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{url}/v1/credentials",
                "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": token,
            },
            "ec2": {"AWS_METADATA_ENDPOINT": url, "AWS_EC2_METADATA_SERVICE_ENDPOINT": url},
            "gce": {"GCE_METADATA_HOST": host, "GCE_METADATA_ROOT": host, "GCE_METADATA_IP": host},
            "entra": {
                "AZURE_CLIENT_ID": "client",
                "AZURE_TENANT_ID": "tenant",
                "AZURE_FEDERATED_TOKEN_FILE": token,
                "AZURE_AUTHORITY_HOST": url,
            },
            "azure": {"AZURE_MSI_ENDPOINT": f"{url}/metadata/identity/oauth2/token"},
        }
        setenv(SSL_CERT_FILE=home / "ca.pem", AZURE_STORAGE_ACCOUNT="account", **variables[issuer])
        return open_store({"gce": "gs", "entra": "az", "azure": "az"}.get(issuer, "s3") + "://bucket/p")

    return use


@pytest.mark.parametrize(("issuer", "status", "reply", "refusal"), ISSUER_REPLIES)
def test_an_issuer_that_refuses_is_told_from_one_that_is_down(use_issuer, issuer, status, reply, refusal):
    store = use_issuer(issuer, lambda _: (status, reply))

    for call in (lambda: store.put("a", b"x"), lambda: store.get("a"), lambda: store.entries("a")):
        with pytest.raises(StoreError, match=refusal) as failure:
            call()
        assert isinstance(failure.value, StoreRefusedError) if refusal else type(failure.value) is StoreError


@pytest.mark.parametrize("issuer", ["sts", "entra"])
def test_an_identity_without_its_token_file_is_refused(home, use_issuer, issuer):
    store = use_issuer(issuer, lambda _: (500, ""))
    (home / "token").unlink()

    with pytest.raises(StoreRefusedError, match="token file is mounted"):
        store.put("a", b"x")


def test_a_role_that_was_given_once_is_waited_for(use_issuer):
    replies = [(200, {"access_token": "t", "expires_in": 0})]
    store = use_issuer("gce", lambda _: replies.pop() if replies else (404, ""))
    store.put("a", b"x")

    with pytest.raises(StoreError, match="busy or down") as failure:
        store.put("a", b"x")
    assert type(failure.value) is StoreError


def test_no_metadata_service_stops_a_collector_but_not_a_node(bucket, setenv):
    setenv(AWS_METADATA_ENDPOINT="http://127.0.0.1:9", AWS_EC2_METADATA_SERVICE_ENDPOINT="http://127.0.0.1:9")
    store = open_store("s3://bucket/p")

    refuse_unwritable(store)
    with pytest.raises(StoreRefusedError, match="gave none for a role"):
        refuse_unwritable(store, needs_role_now=True)
