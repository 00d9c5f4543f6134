"""Who gets in."""

import re
import socket
from urllib.parse import urlencode, urlsplit

import pytest
import requests

from raykeeper.archive.stores.directory import DirectoryStore
from raykeeper.archive.stores.location import ensure_archive
from tests.doubles.sessions import NODE
from tests.server.serving import BEARER, TOKEN, add_run, serving, session_name

RUN = f"/runs/c/{session_name(1)}"
LOG = f"/api/v0/logs/file?node_id={NODE}&filename="
FORM = {"Content-Type": "application/x-www-form-urlencoded"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("access")
    store = DirectoryStore(folder / "archive")
    ensure_archive(store)
    add_run(store, folder, "c", 1, {"j": "<script>secret</script>\n"})
    (folder / "outside.txt").write_text("outside")
    with serving(store.location, folder / "said", "--allow-host", "Ray.example") as server:
        server.outside = folder / "outside.txt"
        yield server


@pytest.mark.parametrize(
    "path", ["/", "/api/jobs/", "/api/jobs/j/logs", f"{LOG}job-driver-j.log", f"{RUN}/files", f"{RUN}/ray/"]
)
def test_everything_needs_the_token(server, path):
    assert server.get(path, {}).status == 401
    assert server.get(path, {"Authorization": "Bearer wrong\xff"}).status == 403
    assert server.get(path).status == 200


@pytest.mark.parametrize(
    "headers", [{"X-Ray-Authorization": f"Bearer {TOKEN}"}, {"Cookie": f"ray-authentication-token={TOKEN}"}]
)
def test_the_token_may_come_as_it_does_to_ray(server, headers):
    assert server.get("/api/jobs/", headers).status == 200


def test_a_client_that_knows_no_tokens_gets_in_by_the_printed_address(server):
    address = re.search(r"RAY_ADDRESS=(\S+)", server.said.read_text())[1]

    assert requests.get(f"{address}/api/jobs/").status_code == 200
    assert requests.get(f"{server.url}/api/jobs/", auth=("key", "wrong")).status_code == 403
    for broken in ("Basic", "Basic Og==", "Basic /w==", "Basic \xff"):
        assert server.get("/api/jobs/", {"Authorization": broken}).status == 403


def test_anyone_may_ask_whether_a_token_is_needed(server):
    assert server.get("/api/authentication_mode", {}).json == {"authentication_mode": "token"}


def test_the_printed_link_logs_in_and_neither_it_nor_the_cookie_holds_rays_token(server):
    reply = server.get(f"/?{urlsplit(server.link).query}", {})

    cookie = reply.headers["Set-Cookie"]
    assert (reply.status, reply.headers["Location"]) == (303, "/")
    assert "HttpOnly" in cookie
    assert TOKEN not in cookie + server.link + server.said.read_text()
    assert server.get("/api/jobs/", {"Cookie": cookie.partition(";")[0]}).status == 200


def test_rays_token_dialog_logs_in(server):
    path = f"{RUN}/ray/api/authenticate"
    cookie = server.get(path, method="POST").headers["Set-Cookie"].partition(";")[0]

    assert server.get("/api/jobs/", {"Cookie": cookie}).status == 200
    assert server.get(path, {"Authorization": "Bearer no"}, "POST").status == 403


@pytest.mark.parametrize(
    ("target", "goes_to"),
    [("/jobs?x=1", "/jobs?x=1"), ("//other.example", "/"), ("/\\other", "/"), ("/?token=old", "/")],
)
def test_the_form_logs_in_and_leads_nowhere_else(server, target, goes_to):
    def post(token):
        return server.get(target, FORM, "POST", urlencode({"token": token}))

    assert post(TOKEN).headers["Location"] == goes_to
    assert (post("wrong").status, post("wrong").headers["Set-Cookie"]) == (403, None)


def test_a_browser_without_the_token_gets_the_form(server):
    reply = server.get('/jobs?"><b>', {"Accept": "text/html"})

    assert reply.status == 401
    assert b'name="token"' in reply.body
    assert b"<b>" not in reply.body


@pytest.mark.parametrize(
    ("host", "status"),
    [("localhost:9", 200), ("[::1]:9", 200), ("ray.example", 200), ("localhost.example", 421), ("", 421)],
)
def test_only_known_names_are_answered(server, host, status):
    assert server.get("/api/jobs/", {**BEARER, "Host": host}).status == status


def test_no_path_leaves_the_archive(server):
    up = "../" * 12
    for path in (
        f"{LOG}{server.outside}",
        f"{LOG}{up}{server.outside}",
        f"{RUN}/ray/static/{up}{server.outside}",
        f"{RUN}/ray/static/{up.replace('/', '%2F')}{server.outside}",
        f"/runs/..%2Fruns%2Fc/{session_name(1)}/ray/api/jobs/",
    ):
        assert server.get(path).status == 404, path


def test_a_log_is_never_a_page(server):
    reply = server.get(f"{LOG}job-driver-j.log&download_filename=x.html")

    assert reply.headers["Content-Type"].startswith("text/plain")
    assert reply.headers["X-Content-Type-Options"] == "nosniff"


@pytest.mark.parametrize(
    "path",
    [
        "/api/v0/tasks?limit=10001",
        "/api/v0/tasks?limit=many",
        "/api/v0/tasks?filter_keys=state",
        "/api/v0/tasks?filter_keys=colour&filter_predicates=%3D&filter_values=red",
        "/api/v0/tasks/summarize?summary_by=colour",
        f"/api/v0/logs?node_id={NODE}&glob=../*",
        f"/api/v0/logs?node_id={NODE}&glob={'*a' * 200}",
        f"{LOG}raylet.out&lines=-2",
    ],
)
def test_requests_past_the_limits_are_refused(server, path):
    assert server.get(path).status == 400


def test_nothing_can_be_changed_or_uploaded(server):
    assert server.get("/api/jobs/", method="POST", body=b"{}").status == 405
    assert server.get("/login", FORM, "POST", "token=" + "x" * 5000).status == 413


def test_without_a_ray_token_one_is_made_up(serve, tmp_path):
    server = serve(environ={"RAY_AUTH_TOKEN": "", "HOME": str(tmp_path)})
    token = re.search(r"RAY_AUTH_TOKEN=(\w{64})", server.said.read_text())[1]

    assert server.get("/api/jobs/", {"Authorization": "Bearer "}).status == 403
    assert server.get("/api/jobs/", {"Authorization": f"Bearer {token}"}).json == []


def test_no_auth_opens_loopback_and_still_checks_the_host(serve):
    server = serve("--no-auth")

    assert server.get("/api/jobs/", {}).json == []
    assert server.get("/api/jobs/", {"Host": "other.example"}).status == 421


@pytest.mark.usefixtures("serve")
@pytest.mark.parametrize(
    ("options", "says"),
    [
        ("--no-auth --host 0.0.0.0", "whole network"),
        ("--no-auth --live http://127.0.0.1:1", "live dashboard decides"),
        ("--live http://me:secret@127.0.0.1:1", "without credentials"),
        ("--cluster c", "goes with --live"),
    ],
)
def test_unsafe_or_idle_options_are_refused(cli, options, says):
    assert says in cli("serve", "--port", 0, *options.split(), status=2, timeout=60).stderr


@pytest.mark.usefixtures("serve")
def test_a_taken_port_is_named(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"127.0.0.1:{port}: Address already in use" in cli("serve", "--port", port, status=1).stderr
