"""What an installed raykeeper does before any Ray is started."""

import pytest

from tests.doubles.sessions import SESSION
from tests.promises.sample import SAMPLES, copy_of
from tests.versions.user import in_each

IMPORT_ALL = """
import importlib, pkgutil, sys, raykeeper
assert raykeeper.__file__.startswith(sys.prefix), raykeeper.__file__
for module in pkgutil.walk_packages(raykeeper.__path__, "raykeeper."):
    if not module.name.endswith("__main__"):
        importlib.import_module(module.name)
"""
POD = """
apiVersion: ray.io/v1
kind: RayCluster
metadata: {name: c}
spec:
  headGroupSpec:
    template:
      spec:
        containers: [{name: ray, image: rayproject/ray}]
"""


@in_each()
def test_installing_changes_no_package(user):
    assert user.environment.packages_before().items() < user.environment.packages().items()
    user.types("python", "-m", "pip", "check")


@in_each(lambda environment: environment.extras)
def test_every_module_imports(user):
    user.types("python", "-c", IMPORT_ALL)


@in_each()
def test_the_reading_commands_work(user):
    copy_of(SAMPLES / "format-1", user.archive)
    user.write("pasted.txt", "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB\n")
    user.write("ray.yaml", POD)

    assert SESSION in [run["id"] for run in user.asks("ls")]
    assert user.asks("ls", "tasks", SESSION)
    assert user.asks("why", SESSION)["findings"]
    assert user.asks("why", "pasted.txt")["findings"]
    assert "job-driver-train.log" in user.types("raykeeper", "grep", "-l", ".", SESSION)
    user.types("raykeeper", "export", SESSION, "exported")
    (log,) = user.home.glob("exported/*/*/logs/job-driver-train.log")
    assert log.read_text() in user.types("raykeeper", "logs", SESSION, "--file", log.name)
    user.types("raykeeper", "import", "exported", "--archive=second")
    user.types("raykeeper", "bundle", SESSION, "--no-host", "-o", "bundle.tar.gz")
    user.types("raykeeper", "compact")
    user.types("raykeeper", "verify")
    assert "raykeeper:1" in user.types(
        "raykeeper", "inject", "ray.yaml", "--image=raykeeper:1", "--archive=s3://b"
    )


@in_each()
def test_the_pages_work(user):
    copy_of(SAMPLES / "format-1", user.archive)
    (cluster,) = (run["cluster"] for run in user.asks("ls") if run["id"] == SESSION)
    run = f"/runs/{cluster}/{SESSION}"

    with user.serves() as server:
        for page in ("/", "/jobs", "/search?q=raylet", run, f"{run}/files"):
            reply = server.get(page)
            assert (reply.status, SESSION.encode() in reply.body) == (200, True), page
        dashboard = server.get(f"{run}/ray/")

    if user.environment.ray:
        assert (dashboard.status, b"static/js/main" in dashboard.body) == (200, True)
    else:
        assert (dashboard.status, b"pip install 'ray[default]'" in dashboard.body) == (501, True)


@in_each()
def test_bash_completes_commands_and_options(user):
    def offered(line):
        script = f"""
            eval "$(_RAYKEEPER_COMPLETE=bash_source raykeeper)"
            COMP_WORDS=({line}) COMP_CWORD={len(line.split()) - 1}
            $(complete -p raykeeper | grep -o '_raykeeper\\w*') raykeeper
            echo "${{COMPREPLY[@]}}"
        """
        return user.types("bash", "-c", script).split()

    assert sorted(offered("raykeeper st")) == ["stacks", "start", "status", "stop"]
    assert offered("raykeeper logs --ta") == ["--tail"]


@in_each(lambda environment: not environment.ray)
@pytest.mark.parametrize("command", ["run --start-first -- true", "start --head"])
def test_a_command_says_that_it_needs_ray(user, command):
    assert "pip install 'ray[default]'" in refusal(user, command)


@in_each(lambda environment: environment.ray and not environment.extras)
@pytest.mark.parametrize(
    ("command", "package"),
    [
        ("start --peers 127.0.0.1,127.0.0.2,127.0.0.3", "redis"),
        ("doctor --kubernetes", "kubernetes"),
        ("bundle --kubernetes", "kubernetes"),
    ],
)
def test_a_command_says_which_extra_it_needs(user, command, package):
    assert f"pip install '{package}>=" in refusal(user, command)


def refusal(user, command):
    (line,) = user.types("raykeeper", *command.split(), status=1).splitlines()
    return line
