"""A support bundle of 200 pods.

The API server and etcd are real. The logs and exec are served by a stand-in for the kubelet, on the same
cores, which runs the real picker in a new Python for each pod. There is no network delay.
"""

import time
from pathlib import Path

from benchmarks import corpus
from benchmarks.measuring import RAYKEEPER, Figures, cost_of
from raykeeper.kube.platforms import KUBERAY
from tests.doubles.bundles import Bundle
from tests.doubles.sessions import Session
from tests.testbed.kube_api import LoopbackKubeApi
from tests.testbed.pod_server import PodServer, pod_server, ray_cluster, ray_labels
from tests.testbed.tools import require_tool

PODS, WORKERS = 200, 8


def of_many_pods(scratch: Path) -> Figures:
    (scratch / "api").mkdir()
    api = LoopbackKubeApi(scratch / "api")
    try:
        api.start()
        api.install(KUBERAY.clusters)
        with pod_server(api, scratch / "pods") as server:
            namespace = api.namespace()
            names, kubeconfig = _fill(server, namespace), api.kubeconfig(namespace)
            target = scratch / "bundle.tar.gz"
            cost = cost_of(RAYKEEPER, "bundle", "--kubeconfig", kubeconfig, "-o", target)
            started = time.perf_counter()
            for name in names:
                cost_of(require_tool("kubectl"), "--kubeconfig", kubeconfig, "logs", "--timestamps", name)
            by_hand = time.perf_counter() - started
    finally:
        api.stop()
    made = Bundle(target)
    for ending in ("/ray.log", "/raylet.out"):
        if (
            count := sum(name.endswith(ending) for name in made.files)
        ) != PODS or "why.json" not in made.files:
            raise RuntimeError(f"the bundle has {ending} of {count} pods:\n{made.summary}")
    cuts = len(made.omitted("cut").splitlines())
    yield "kubectl logs, pod by pod: container logs only", f"{by_hand:.1f} s"
    yield (
        f"raykeeper bundle, {PODS} pods, kubelet stood in for",
        f"{cost.wall:.1f} s, {cost.wall / by_hand:.1f}x; {cost.cpu:.1f} s of CPU, {cost.peak_mib:.0f} MiB",
    )
    yield (
        "what it holds",
        f"{len(made.files)} files, {made.manifest['size'] / 1e6:.0f} MB, {cuts} cuts; "
        f"{target.stat().st_size / 1e6:.0f} MB packed",
    )
    yield "raykeeper why, of that bundle", f"{cost_of(RAYKEEPER, 'why', target).wall:.1f} s"


def _fill(server: PodServer, namespace: str) -> list[str]:
    """Each pod has 50 kB of output, and about 1 MB of Ray's logs, so that the bundle reaches its limit."""
    server.api.create(ray_cluster(KUBERAY, "big"), namespace)
    output, daemon, worker = (corpus.text(seed, size) for seed, size in enumerate((50_000, 600_000, 50_000)))
    names = [f"big-{number}" for number in range(PODS)]
    for number, name in enumerate(names):
        variables = [{"name": f"SETTING_{n}", "value": f"value {n}"} for n in range(20)]
        labels = ray_labels(KUBERAY, "big", "worker" if number else "head")
        server.add_pod(namespace, name, labels, env=variables)
        server.logs[name, "ray", False] = output
        session = Session(server.temp_dir(name))
        session.start_node(f"{number + 1:04x}" * 14, f"10.0.0.{number}", head=not number, host=name)
        session.append("raylet.out", daemon)
        for index in range(WORKERS):
            session.append(corpus.worker_log(number * WORKERS + index), worker)
    return names
