"""What is recorded of a program's start, and what is made of two such records."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest

from raykeeper.collect.launches import StartedProgram, describe
from raykeeper.diagnose.changes import bears_on
from raykeeper.diagnose.differences import Difference
from raykeeper.diagnose.ends.exits import finding
from raykeeper.host import checkouts
from raykeeper.redact.launches import masked_command, masked_variables

_KEY = "k8Xq2mZp7Lw4Rv9Tn3Bc"


@pytest.mark.parametrize(
    ("argv", "expected"),
    [
        ("python train.py --lr 3e-4 --model meta-llama/Llama-3.1-8B max_tokens=512", None),
        (
            "python a.py --password hunter2 --api-key=abc123def",
            "python a.py --password [secret] --api-key=[secret]",
        ),
        ("python a.py trainer.wandb_token=letmein99", "python a.py trainer.wandb_token=[secret]"),
        ("python a.py --password -Xy7kQ -v", "python a.py --password [secret] -v"),
        ("python a.py --ask-password -v --key Tr0ub&3", "python a.py --ask-password -v --key [secret]"),
        ("python a.py --db pg://me:p@ss/Xy7@db/x", "python a.py --db pg://me:[secret]@db/x"),
        ("python a.py --cookie id=abc1 in.csv --lr 3", "python a.py --cookie [secret] in.csv --lr 3"),
        ("python a.py --revision 3f9a1c7e5b2d4f60a8c9 --data s3://b/3f9a1c7e5b2d4f60a8c9", None),
        (["sh", "-c", 'python -c "f(1)" && t --bs 8'], "sh -c 'python -c [code] && t --bs 8'"),
        (f"./login {_KEY}", "./login [secret]"),
        ("python a.py --db postgres://me:hunter2@db/x", "python a.py --db postgres://me:[secret]@db/x"),
        ("env DB_PASSWORD=hunter2 python a.py", "env DB_PASSWORD=[secret] python a.py"),
        ("python a.py from-the-env-1", "python a.py [secret]"),
        ("python3 -uc print(1)", "python3 -uc [code]"),
        ("python a.py -c small.yaml", None),
        (["bash", "-c", "cd /w; python -c 'print(1)'"], "bash -c 'cd /w; python -c [code]'"),
    ],
)
def test_a_command_keeps_its_settings_and_loses_its_secrets(argv, expected):
    words = argv.split() if isinstance(argv, str) else argv
    assert masked_command(words, {"MY_TOKEN": "from-the-env-1"}) == (expected or argv)


def test_only_the_values_of_known_settings_are_kept():
    environ = {"NCCL_DEBUG": "INFO", "VLLM_API_KEY": "hunter2", "VLLM_X": _KEY, "MINE": "hunter2", "a b": ""}
    assert masked_variables(environ) == {
        "MINE": None,
        "NCCL_DEBUG": "INFO",
        "VLLM_API_KEY": None,
        "VLLM_X": None,
    }


def test_the_interpreter_packages_and_commit_are_read_from_files(tmp_path):
    (tmp_path / "lib/Py_Test-0.1.dist-info").mkdir(parents=True)
    (tmp_path / "lib/nvidia_cuda_runtime_cu12-12.4.127.dist-info").mkdir()
    (tmp_path / "train.py").write_text("one")
    for words in (("init", "-q"), ("add", "train.py"), ("commit", "-qm", "first")):
        subprocess.run(["git", "-c", "user.name=a", "-c", "user.email=a@b", *words], cwd=tmp_path, check=True)
    environ = {"PATH": os.path.dirname(sys.executable), "PYTHONPATH": f"/rk/shim:{tmp_path}/lib"}

    launch, folder = describe(StartedProgram(0, 1, ["python", "train.py"], environ, str(tmp_path)))

    assert (launch.python_version, launch.cuda) == (sys.version.split()[0], "12.4.127")
    assert launch.packages.items() >= {"pytest": pytest.__version__, "py-test": "0.1"}.items()
    assert launch.variables["PYTHONPATH"] == f"{tmp_path}/lib"
    assert (len(launch.checkout.commit), checkouts.changes_in(folder)) == (40, "")
    (tmp_path / "train.py").write_text("two")
    assert checkouts.changes_in(folder)
    assert checkouts.changes_in("/proc") is None


@pytest.mark.parametrize(
    ("cause", "error", "area", "name", "bears"),
    [
        ("import-error", "No module named 'flash_attn'", "packages", "flash-attn", True),
        ("import-error", "No module named 'yaml'", "packages", "pyyaml", True),
        ("import-error", "No module named 'yaml'", "packages", "tqdm", False),
        ("user-exception", "KeyError: 'DATA_DIR'", "settings", "DATA_DIR", True),
        ("user-exception", "ValueError", "code", "commit", True),
        ("user-exception", "ValueError", "hosts", "kernel", False),
        ("cuda-oom", "", "command", "command", True),
        ("nccl-error", "", "settings", "NCCL_SOCKET_IFNAME", True),
        ("cuda-error", "", "hosts", "GPU driver", True),
        ("disk-full", "", "code", "commit", False),
    ],
)
def test_a_change_is_told_only_where_it_may_bear_on_the_cause(cause, error, area, name, bears):
    found = replace(finding(cause, "certain", "", ""), error=error)
    assert bears_on(Difference(area, name, "a", "b"), found) is bears
