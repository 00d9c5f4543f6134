"""What is removed and what must stay. Keys are made up here, from pieces, so that no scanner reports them."""

import base64
import json
import random
import string
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from raykeeper.errors import RaykeeperError
from raykeeper.redact import redactor as redactor_module
from raykeeper.redact.redactor import Redactor
from tests.redact.spellings import INNOCENT, SECRET, TELLING
from tests.samples.folders import CASES, error_texts


def noise(length, alphabet=string.ascii_letters + string.digits):
    return "".join(random.Random(length).choices(alphabet, k=length))


KEY_LINES = base64.encodebytes(random.Random(0).randbytes(400)).decode().split()
BEGIN, END = (f"-----{word} RSA PRIVATE " + "KEY-----" for word in ("BEGIN", "END"))
PEM = "\n".join([BEGIN, *KEY_LINES, END])
SHAPED = [
    "AK" + "IA" + noise(16, string.ascii_uppercase),
    "AI" + "za" + noise(35),
    "dap" + "i" + noise(32, "0123456789abcdef"),
    "ey" + f"J{noise(30)}.{noise(60)}.{noise(43)}",
    "abc8" + "Q~" + noise(34),
    base64.b64encode(PEM.encode()).decode(),
    *(
        name + mark + noise(36)
        for mark, names in {
            "_": "ghp github_pat hf sk_live npm",
            "-": "sk sk-proj glpat xoxb",
            ".": "ya29",
        }.items()
        for name in names.split()
    ),
]


def quotings(text):
    """As loggers write it: bare, after a timestamp, in a repr, in JSON, and in JSON within JSON."""
    once = json.dumps({"message": text})
    return [
        text,
        f"2026-01-01T00:00:00Z é {text}\n".replace("\n", "\r\n"),
        repr(text),
        once,
        json.dumps({"log": once}),
    ]


def streamed(data, size, redactor=None):
    return b"".join((redactor or Redactor()).stream(data[at : at + size] for at in range(0, len(data), size)))


def test_a_secret_is_removed_in_every_spelling_and_quoting():
    assert [text for line in TELLING for text in quotings(line) if SECRET in Redactor().text(text)] == []


def test_json_stays_json_and_twice_is_once():
    for line in [*TELLING, PEM]:
        for text in quotings(line)[-2:]:
            once = Redactor().text(text)
            assert json.loads(once).keys() == json.loads(text).keys()
            assert Redactor().text(once) == once


def test_errors_names_and_hashes_stay():
    texts = [text for line in INNOCENT for text in quotings(line)]
    assert [Redactor().text(text) for text in texts] == texts


def test_a_key_is_known_by_its_look_alone():
    for key in SHAPED:
        for text, wanted in zip(quotings(f"got {key} back"), quotings("got [secret] back"), strict=True):
            assert Redactor().text(text) == wanted


@pytest.mark.parametrize("kept", [slice(None), slice(4), slice(3, None)], ids=["whole", "no end", "no start"])
@pytest.mark.parametrize("prefix", ["", "  ", "2026-01-01T00:00:00.1Z (Trainer pid=7) "])
def test_no_line_of_a_private_key_is_left(kept, prefix):
    lines = ["before", *PEM.splitlines()[kept], "ValueError: after"]
    for text in quotings("".join(f"{prefix}{line}\n" for line in lines)):
        result = Redactor().text(text)
        assert [line for line in KEY_LINES if line[-12:] in result] == []
        assert "before" in result
        assert "ValueError: after" in result
        assert result.count("\n") == text.count("\n")


def test_it_makes_no_difference_where_a_window_ends(monkeypatch):
    monkeypatch.setattr(redactor_module, "OVERLAP", 1024)
    parts = [
        PEM,
        *SHAPED[:4],
        f"--password '{noise(40)} é'",
        f"redis://:{noise(41)}@host",
        f"token: |\n  {noise(42)}",
    ]
    data = "".join(f"{part}\n{'é plain words ' * 40}\n" for part in parts).encode()
    whole = Redactor()
    wanted = whole.text(data.decode()).encode()
    assert wanted.count(b"[secret]") >= len(parts)
    for window in range(1000, 1400, 7):
        monkeypatch.setattr(redactor_module, "WINDOW", window)
        redactor = Redactor()
        assert streamed(data, 13, redactor) == wanted, window
        assert redactor.counts == whole.counts


def test_a_value_longer_than_any_window_is_removed_to_its_end(monkeypatch):
    monkeypatch.setattr(redactor_module, "WINDOW", 4096)
    monkeypatch.setattr(redactor_module, "OVERLAP", 1024)
    assert streamed(f"token={noise(30_000)} next\n".encode(), 999) == b"token=[secret] next\n"


def test_bytes_that_are_not_text_pass_unchanged():
    junk = bytes(range(128, 256)) + b"\0\r\n\xe2\x82"
    assert streamed(junk + f" password={SECRET} ".encode() + junk, 5) == junk + b" password=[secret] " + junk


@pytest.mark.parametrize(
    ("argv", "wanted"),
    [
        (["ray", "--redis-password", "a b", "--port=1"], ["ray", "--redis-password", "[secret]", "--port=1"]),
        (["--redis_password=a b,c=d"], ["--redis_password=[secret]"]),
        (["/bin/redis-cli", "-a", "x", "ping"], ["/bin/redis-cli", "-a", "[secret]", "ping"]),
        (["sh", "-c", "API_KEY=x python job.py"], ["sh", "-c", "API_KEY=[secret] python job.py"]),
        (["--password", "--next", "--startup-token", "1234567", "--token-file", "t"], None),
    ],
)
def test_command_lines(argv, wanted):
    assert Redactor().structure({"command": argv}) == {"command": wanted or argv}


def cluster(secret):
    """`secret` is given the name of each place."""
    in_yaml = secret("yaml").replace("[secret]", "'[secret]'")
    container = {
        "image": "rayproject/ray@sha256:" + noise(64, "0123456789abcdef"),
        "args": [f"ray start --redis-password={secret('args')} --block"],
        "env": [
            {"name": "INNOCENT", "value": secret("env")},
            {"name": "RAY_ADDRESS", "value": "head:6379"},
            {"name": "RAY_memory_usage_threshold", "value": "0.9"},
            {"name": "TOKEN", "valueFrom": {"secretKeyRef": {"name": "ray-token", "key": "token"}}},
        ],
        "livenessProbe": {"httpGet": {"httpHeaders": [{"name": "X-Any", "value": secret("probe")}]}},
    }
    return {
        "metadata": {
            "annotations": {
                "kubectl.kubernetes.io/last-applied-configuration": secret("applied"),
                "other": json.dumps({"env": [{"name": "A", "value": secret("annotation")}]}),
            }
        },
        "spec": {
            "kerberosKeytab": {"contents": secret("keytab"), "mountPath": "/etc/keytab"},
            "envVars": [{"name": "B", "value": secret("domino")}],
            "rayStartParams": {"redis-password": secret("params"), "num-cpus": "1"},
            "redisPassword": {"value": secret("redis")},
            "runtimeEnvYAML": f"env_vars:\n  C: {in_yaml}\npip:\n- torch\n",
            "containers": [container],
            "imagePullSecrets": [{"name": "registry"}],
            "automountServiceAccountToken": False,
            "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
            "volumes": [{"name": "tls", "secret": {"secretName": "ray-tls", "defaultMode": 420}}],
        },
    }


def test_a_kubernetes_object_loses_its_secrets_and_nothing_else():
    redactor, planted = Redactor(), cluster(lambda place: f"in-{place}")
    assert redactor.structure(planted) == cluster(lambda _: "[secret]")
    assert planted == cluster(lambda place: f"in-{place}")
    assert redactor.counts == {"environment value": 5, "last-applied annotation": 1, "named value": 4}


def test_what_cannot_be_read_safely_is_removed_whole():
    aliases = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(30))
    for text in (f"env_vars: {{A: {SECRET}", aliases):
        assert Redactor().structure({"runtimeEnvYAML": text}) == {"runtimeEnvYAML": "[secret]"}
    deep = SECRET
    for _ in range(5000):
        deep = [deep]
    assert SECRET not in str(Redactor().structure(deep))
    assert SECRET not in str(Redactor().structure({"kind": "Secret", "data": {"name": SECRET}}))


def test_a_secret_of_an_object_is_known_again_in_logs_but_a_name_is_not():
    redactor, run = Redactor(), "65a1b2c3d4e5f6a7b8c9d0e1"
    values = {"DB_PASSWORD": "open sesame/1", "OTHER": noise(30), "STAGE": "production", "RUN": run}
    values["PEER"] = f"ray-{run}-head"
    redactor.structure({"env": [{"name": name, "value": value} for name, value in values.items()]})
    assert redactor.text(f"open sesame/1, open%20sesame%2F1, {noise(30)}, production, ray-{run}-head") == (
        f"[secret], [secret], [secret], production, ray-{run}-head"
    )


def test_the_users_own_patterns():
    redactor = Redactor([r"ACME-\d+", r"patient (?P<secret>\w+)"])
    assert streamed(b"ACME-12 of patient Ann\n", 3, redactor) == b"[secret] of patient [secret]\n"
    assert redactor.structure({"ACME-1": ["ACME-2"]}) == {"[secret]": ["[secret]"]}
    assert redactor.counts == {"your pattern": 4}
    for pattern, message in (("(", "not a regular expression"), ("x*", "matches empty text")):
        with pytest.raises(RaykeeperError, match=message):
            Redactor([pattern])


def test_threads_lose_no_count():
    redactor = Redactor()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(redactor.text, (f"password=word{number}" for number in range(400))))
    assert redactor.counts == {"named value": 400}


def test_real_logs_and_error_texts_come_through_unchanged():
    redactor = Redactor()
    for case in sorted(CASES.glob("*.tar.gz")):
        with tarfile.open(case) as archive:
            data = b"\n".join(archive.extractfile(member).read() for member in archive if member.isfile())
        assert streamed(data, 1 << 16, redactor) == data, case.name
    for text in (one["text"] for one in error_texts()):
        assert redactor.text(text) == text
