"""Ordinary scripts give the same output and status under `run` as bare, and each leaves one whole run."""

import json
import re
from typing import NamedTuple

import pytest

_SMALL = "object_store_memory=10**8, include_dashboard=False"
_RAY_START = "ray start --head --num-cpus 2 --object-store-memory 100000000"
_THREE_X = '{"x": 3}'
_FILES = {
    "reward.py": """
        import ray
        ray.init()
        ray.get(ray.remote(lambda batch: batch["reward"]).remote({}))
    """,
    "up.sh": f"{_RAY_START} --resources '{{\"x\": 3}}' --include-dashboard=false",
    "up.py": f"import subprocess; subprocess.run({[*_RAY_START.split(), '--resources', _THREE_X]})",
    "count.py": f"""
        import ray, sys
        ray.init(num_cpus=int(sys.argv[1]), {_SMALL})
        print(ray.get(ray.remote(lambda: ray.cluster_resources()["CPU"]).remote()))
    """,
}


class Script(NamedTuple):
    text: str  # Python, unless it has a #! line.
    prints: str
    status: int = 0
    jobs: int = 1
    cause: str | None = None
    gaps: int = 0


_QUICK = {
    "two clusters in turn": Script(
        f"""
        import os, ray
        @ray.remote
        class Registry:
            def fold(self): return os.environ["FOLD"]
        for fold in "ab":
            os.environ["FOLD"] = fold
            ray.init(num_cpus=2, resources={{fold: 1}}, {_SMALL})
            try:
                options = dict(name="registry", namespace="cv", lifetime="detached", resources={{fold: 1}})
                print(ray.get(Registry.options(**options).remote().fold.remote()))
                ray.get(ray.remote(lambda fold: {{"a": 1}}[fold]).remote(fold))
            finally:
                ray.shutdown()
        """,
        "a\nb\n",
        status=1,
        jobs=2,
        cause="user-exception",
    ),
}
_LONG = {
    "a helper in Python starts Ray unless it runs": Script(
        """#!/bin/sh
        ray status >/dev/null 2>&1 || python up.py >&2
        python -c 'import ray; ray.init("auto"); print(ray.cluster_resources()["x"])'
        """,
        "3.0\n",
    ),
    "it writes a token of its own": Script(
        """#!/bin/sh
        mkdir -p ~/.ray; echo abcdef0123 > ~/.ray/auth_token; ray get-auth-token; echo
        """,
        "abcdef0123\n",
        jobs=0,
    ),
    "it clears its scratch directory": Script(
        """#!/bin/sh -e
        export RAY_TMPDIR=${RAY_TMPDIR:-/tmp/scratch}
        rm -rf "$RAY_TMPDIR"; mkdir -p "$RAY_TMPDIR"
        python count.py 1
        [ -n "$RAYKEEPER_RUN" ] || rm -rf "$RAY_TMPDIR"
        """,
        "1.0\n",
        gaps=1,
    ),
    "a child with no token file to begin with": Script(
        f"""
        import os, ray, subprocess, sys
        context = ray.init(num_cpus=1, {_SMALL})
        env = {{name: os.environ[name] for name in ("PATH", "HOME")}}
        env["RAY_ADDRESS"] = context.address_info["gcs_address"]
        child = "import ray; ray.init('auto'); print(ray.cluster_resources()['CPU'])"
        subprocess.run([sys.executable, "-c", child], env=dict(env), check=True)
        """,
        "1.0\n",
        jobs=2,
    ),
    "a launcher": Script(
        f"""#!/bin/bash
        export PYTHONPATH=$PWD
        ray stop --force >&2
        {_RAY_START} >&2
        ray job submit --address=http://127.0.0.1:8265 -- python $PWD/reward.py | grep ^KeyError: | uniq
        status=${{PIPESTATUS[0]}}
        ray stop --force >&2
        ray status 2>/dev/null || echo stopped
        exit $status
        """,
        "KeyError: 'reward'\nstopped\n",
        status=1,
        cause="user-exception",
    ),
    "it starts Ray unless it finds one": Script(
        f"""#!/bin/sh
        [ -x "$(command -v ray)" ] || exit 9
        ray status >/dev/null 2>&1 || {_RAY_START} --resources '{{"x": 3}}' >&2
        python -c 'import ray; ray.init("auto"); print(ray.cluster_resources()["x"])'
        """,
        "3.0\n",
    ),
    "a helper starts Ray": Script(
        """#!/bin/sh
        if ! ray status >/dev/null 2>&1; then sh "$(dirname "$0")/up.sh" >&2; fi
        python -c 'import ray; ray.init("auto"); print(ray.cluster_resources()["x"])'
        """,
        "3.0\n",
    ),
    "ray start in an environment of its own": Script(
        f"""
        import os, ray, subprocess, sys
        env = {{name: os.environ[name] for name in ("HOME", "RAY_USAGE_STATS_ENABLED")}}
        env["PATH"] = os.path.dirname(sys.executable) + ":/usr/bin"
        subprocess.run("{_RAY_START} --include-dashboard=false >&2", shell=True, env=env, check=True)
        ray.init("127.0.0.1:6379")
        print(ray.get(ray.remote(lambda: 7).remote()))
        """,
        "7\n",
    ),
    "a pool of drivers": Script(
        f"""
        import contextlib, multiprocessing, ray
        def work(number):
            with contextlib.suppress(ConnectionError):
                ray.init("auto")
            ray.init(num_cpus=number, {_SMALL})
            return ray.cluster_resources()["CPU"]
        with multiprocessing.Pool(1) as pool:
            print(pool.map(work, [3]))
        """,
        "[3.0]\n",
    ),
    "sizes and settings": Script(
        f"""
        import ray
        config = {{"object_timeout_milliseconds": 7777}}
        ray.init(num_cpus=5, num_gpus=2, resources={{"x": 1}}, _system_config=config, {_SMALL})
        @ray.remote(num_gpus=2, resources={{"x": 1}})
        def size(): return ray._config.object_timeout_milliseconds()
        print(ray.cluster_resources()["CPU"], ray.get(size.remote()), ray.get_runtime_context().get_job_id())
        """,
        "5.0 7777 01000000\n",
    ),
    "what it sets before init": Script(
        f"""
        import os, ray
        os.environ.update(CUDA_VISIBLE_DEVICES="3", HF_HOME="/models")
        os.chdir("/usr")
        os.umask(0o027)
        ray.init(num_gpus=1, {_SMALL})
        def look(): return os.environ["CUDA_VISIBLE_DEVICES"], os.environ["HF_HOME"], os.getcwd(), os.umask(0)
        print(*ray.get(ray.remote(num_gpus=1)(look).remote()))
        """,
        "3 /models /usr 23\n",
    ),
    "a test that clears the environment": Script(
        f"""
        import os, ray
        from unittest import mock
        for kept in (("PATH", "HOME", "RAY_USAGE_STATS_ENABLED"), tuple(os.environ)):
            with mock.patch.dict(os.environ, {{name: os.environ[name] for name in kept}}, clear=True):
                ray.init({_SMALL})
                print(ray.get(ray.remote(lambda: 7).remote()))
                ray.shutdown()
        """,
        "7\n7\n",
        jobs=2,
    ),
    "no call of init": Script("import ray; print(ray.get(ray.remote(lambda: 6 * 7).remote()))", "42\n"),
    "no Ray at all": Script("#!/bin/sh\necho ${RAY_ADDRESS-unset}; exit 3", "unset\n", 3, 0, "unknown"),
    "a temp dir of its own": Script(
        f"""
        import os, ray
        ray.init(_temp_dir="/tmp/scratch", {_SMALL})
        print(os.path.exists("/tmp/scratch/session_latest/logs/raylet.out"))
        ray.get(ray.remote(lambda: 1 / 0).remote())
        """,
        "True\n",
        status=1,
        cause="user-exception",
    ),
    "drivers side by side": Script(
        "#!/bin/sh\npython count.py 1 > one & python count.py 3 > three; wait; cat one three",
        "1.0\n3.0\n",
        jobs=2,
    ),
    "a driver killed, then another": Script(
        f"""#!/bin/sh
        python -c 'import os, ray; ray.init({_SMALL}); os.kill(os.getpid(), 9)'
        echo $?
        python count.py 2
        """,
        "137\n2.0\n",
        jobs=2,
        cause="worker-killed",
    ),
    "its own PYTHONPATH": Script(
        "#!/bin/sh\nexport PYTHONPATH=.\npython count.py 3; python count.py 2", "3.0\n2.0\n", jobs=2
    ),
    "it joins a cluster or starts one": Script(
        f"""
        import ray
        try:
            ray.init("auto")
        except ConnectionError:
            ray.init(resources={{"x": 3}}, {_SMALL})
        print(ray.cluster_resources()["x"])
        """,
        "3.0\n",
    ),
    "another Python": Script(
        f"""#!/bin/sh
        python -m venv --without-pip other
        packages=$(echo other/lib/*/site-packages)
        python -c 'import ray, os; print(os.path.dirname(ray.__path__[0]))' > $packages/ray.pth
        other/bin/python -c 'import ray, sys; ray.init({_SMALL})
        print(ray.get(ray.remote(lambda: sys.prefix).remote()) == sys.prefix)'
        """,
        "True\n",
    ),
    "a head and a worker left running": Script(
        f"""#!/bin/sh
        {_RAY_START} --include-dashboard=false >&2
        ray start --address=127.0.0.1:6379 --num-cpus 3 --object-store-memory 100000000 >&2
        python -c 'import ray; ray.init("auto"); print(ray.cluster_resources()["CPU"])'
        """,
        "5.0\n",
    ),
    "Ray's cluster for tests": Script(
        """
        import ray
        from ray.cluster_utils import Cluster
        size = dict(num_cpus=1, object_store_memory=10**8)
        cluster = Cluster(initialize_head=True, head_node_args=dict(size, include_dashboard=False))
        ray.init(cluster.address)
        worker = cluster.add_node(**size)
        print(len(ray.nodes()))
        cluster.remove_node(worker)
        ray.shutdown()
        cluster.shutdown()
        """,
        "2\n",
    ),
}


@pytest.mark.parametrize(
    "script",
    [
        *(pytest.param(script, id=name) for name, script in _QUICK.items()),
        *(pytest.param(script, id=name, marks=pytest.mark.long) for name, script in _LONG.items()),
    ],
)
def test_a_script_does_under_run_what_it_does_bare(network, script):
    is_in_the_home = "env=env" in script.text
    if is_in_the_home or any(words in script.text for words in ("clear=True", "env=dict", "auth_token")):
        del network.env["RAY_AUTH_TOKEN"]  # Bare, both clusters must then use the one in the home.
    host = network.add("host")
    command = ("./script",) if script.text.startswith("#!") else ("python", "script.py")

    def outcome(*prefix):
        for name, text in {**_FILES, command[-1]: script.text}.items():
            text = re.sub(r"(?m)^ {8}", "", text)
            host.run("sh", "-c", 'cat > "$0"; chmod +x "$0"', name, stdin=text)
        if is_in_the_home:
            host.run("ray", "get-auth-token", "--generate")
        done = host.run(*prefix, *command, check=False, timeout=90)
        assert (done.stdout, done.returncode) == (script.prints, script.status), done.stderr

    outcome()
    host.power_off()
    host.power_on(wipe=True)
    outcome("raykeeper", "run", "--")

    assert host.processes() == []
    assert [*host.path("/tmp").glob("rk-*"), *host.path("/tmp").glob("*/session_*")] == []
    assert not host.path("/tmp/ray/ray_current_cluster").exists()
    (run,) = json.loads(host.run("raykeeper", "ls", "--json").stdout)
    assert (run["facts"]["exit_status"], run["jobs"]) == (str(script.status), script.jobs)
    assert run["gaps"] <= script.gaps
    findings = json.loads(host.run("raykeeper", "why", "--json").stdout)["findings"]
    assert [finding["cause"] for finding in findings] == [*filter(None, [script.cause])], findings


def test_a_script_finds_a_cluster_and_stops_only_its_own(network):
    host = network.add("host")
    host.run(*_RAY_START.split(), "--include-dashboard=false")
    theirs = {process.pid for process in host.processes("raylet/raylet") + host.processes("gcs_server")}
    step = "ray start --head --port 6390 --dashboard-agent-listen-port 0 --object-store-memory 100000000"
    host.run("tee", "another_step.sh", stdin=step)
    script = """
        export RAY_TMPDIR=/tmp
        python -c 'import ray; ray.init("auto"); print(ray.cluster_resources()["CPU"])'
        theirs='import ray; ray.init("127.0.0.1:6379"); print(ray.cluster_resources()["CPU"])'
        python -c "$theirs"
        sh another_step.sh >&2
        sh -c 'PYTHONPATH= ray stop --force' >&2
        PATH=${PATH#*:} PYTHONPATH= ray stop --force >&2
        PATH=${PATH#*:} PYTHONPATH= timeout 60 ray stop --force >&2 && echo stopped
        python -I -m ray.scripts.scripts stop --force >&2 || echo caught
    """

    done = host.run(
        "raykeeper", "run", "--num-cpus=7", "--include-dashboard=false", "--", "bash", "-c", script
    )

    assert done.stdout == "7.0\n2.0\nstopped\ncaught\n"
    assert "only the command's own was stopped" in done.stderr
    assert host.path("/tmp/ray/ray_current_cluster").read_text().endswith(":6379")
    assert theirs <= {process.pid for process in host.processes()}
    assert json.loads(host.run("raykeeper", "why", "--json").stdout)["findings"] == []


@pytest.mark.long
def test_a_launcher_works_beside_a_cluster_that_has_the_usual_ports(network):
    host = network.add("host")
    host.run(*_RAY_START.split())
    script = f"""set -e; ray stop --force; {_RAY_START} --resources '{{"mine": 1}}'
        python -c 'import ray; ray.init("localhost:6379"); ray.cluster_resources()["mine"]'
        python -c 'import ray; ray.init("ray://127.0.0.1:10001"); ray.cluster_resources()["mine"]'
        test "$(cat $RAY_AUTH_TOKEN_PATH)" != {network.env["RAY_AUTH_TOKEN"]}
        ray job submit --address=http://127.0.0.1:8265 --submission-id=mine -- echo submitted
    """

    done = host.run("raykeeper", "run", "--", "sh", "-c", script, timeout=120)

    assert "Another Ray has the usual ports" in done.stderr
    assert "submitted" in host.run("raykeeper", "logs", "mine").stdout
    assert "mine" not in host.run("ray", "job", "list", "--address=http://127.0.0.1:8265").stdout
