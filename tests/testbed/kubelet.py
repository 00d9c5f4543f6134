"""A real Kubernetes cluster of one node on a test machine, in which pods run Ray and raykeeper.

    with kubernetes(tmp_path) as cluster:
        cluster.apply(pod("head", "ray start --head --block"))
        cluster.wait_for_log("head", "Ray runtime started")
        cluster.raykeeper("doctor", "--kubernetes")

There is no operator, no DNS and no kube-proxy. Pods reach each other, the API server and connected
machines by address, and nothing else.
"""

from __future__ import annotations

import contextlib
import json
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tests.testbed import docker_sandbox
from tests.testbed.kubelet_image import IMAGE, PAUSE_IMAGE, runtime_spec, write_images
from tests.testbed.machines import Argument, Machine, Network
from tests.testbed.tools import require_root, require_tool
from tests.testbed.waiting import wait_until

Manifest = dict[str, Any]

NODE = "node"
KUBECONFIG = "/tmp/kube/kubeconfig"

_STATE = "/tmp/kube"
_CNI_PLUGINS = "/usr/lib/cni"
_PROGRAMS = "etcd kube-apiserver kube-controller-manager kube-scheduler kubelet kubectl containerd ctr runc"
_PODS, _SERVICES, _API_SERVICE, _REACHABLE = "10.75.0.0/24", "10.75.1.0/24", "10.75.1.1", "10.72.0.0/14"
_TOKEN = "admin-token"

_NODE_SCRIPT = f"""
set -e
cd {_STATE}
# The kubelet would otherwise set these for the whole host.
for name in vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops \\
        kernel/keys/root_maxkeys kernel/keys/root_maxbytes; do
    [ ! -e /proc/sys/$name ] || grep -q " /proc/sys/$name " /proc/self/mountinfo
done
mount -t tmpfs tmpfs /var/log
containerd --config containerd.toml &
until ctr version >/dev/null 2>&1; do sleep 0.1; done
ctr --namespace k8s.io images import images.tar
exec kubelet --config kubelet.json --kubeconfig kubeconfig --root-dir /tmp/kubelet --node-ip "$1"
"""

_CONTAINERD = f"""
version = 2
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "{PAUSE_IMAGE}"
  restrict_oom_score_adj = true
  disable_apparmor = true
  disable_hugetlb_controller = true
[plugins."io.containerd.grpc.v1.cri".cni]
  bin_dir = "{_CNI_PLUGINS}"
  conf_dir = "{_STATE}/cni"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
  runtime_type = "io.containerd.runc.v2"
  base_runtime_spec = "{_STATE}/spec.json"
"""

_POD_NETWORK = {
    "cniVersion": "0.4.0",
    "name": "pods",
    "plugins": [
        {
            "type": "bridge",
            "bridge": "cni0",
            "isGateway": True,
            "ipam": {"type": "host-local", "subnet": _PODS, "routes": [{"dst": _REACHABLE}]},
        }
    ],
}

_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "cgroupDriver": "cgroupfs",
    "failSwapOn": False,
    "oomScoreAdj": 0,
    "maxOpenFiles": 20000,
    "makeIPTablesUtilChains": False,
    "resolvConf": "",
    "volumePluginDir": f"{_STATE}/volume-plugins",
    "imageGCHighThresholdPercent": 100,
    "evictionHard": {"memory.available": "100Mi"},
}


def pod(name: str, script: str, *, labels: dict[str, str] | None = None, **container: Any) -> Manifest:
    """A pod whose one container, `ray`, runs a bash script as uid 1000. Keywords add to the container."""
    containers = [{"name": "ray", "image": IMAGE, "command": ["bash", "-c", script], **container}]
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": labels or {}},
        "spec": {"restartPolicy": "Never", "terminationGracePeriodSeconds": 5, "containers": containers},
    }


class Cluster:
    """An administrator's view. `machine` is the node: a `hostPath` under /tmp is at `machine.path(...)`."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.network = machine.network

    def kubectl(self, *argv: Argument, **options: Any) -> subprocess.CompletedProcess[str]:
        """Takes the options of `Machine.run`."""
        return self.machine.run("kubectl", *argv, **options)

    def raykeeper(self, *argv: Argument, **options: Any) -> subprocess.CompletedProcess[str]:
        """Run it on the node, with the kubeconfig. `root=True` can read what pods wrote to a volume."""
        return self.machine.run("raykeeper", *argv, **options)

    def apply(self, *manifests: Manifest | str) -> None:
        for manifest in manifests:
            text = manifest if isinstance(manifest, str) else json.dumps(manifest)
            self.kubectl("apply", "--server-side", "--filename=-", stdin=text)

    def get(self, *argv: str) -> Manifest:
        """The object, or {} if there is none."""
        return json.loads(self.kubectl("get", *argv, "--ignore-not-found", "--output=json").stdout or "{}")

    def wait_for_log(self, name: str, text: str, *options: str, timeout: float = 180) -> str:
        """Return a pod's log once it holds the text. `options` go to `kubectl logs`."""

        def log() -> str | None:
            printed = self.kubectl("logs", name, *options, check=False).stdout
            return printed if text in printed else None

        try:
            return wait_until(log, timeout, f"the pod {name} to print {text!r}", interval=0.5)
        except TimeoutError as error:
            asked = [("describe", "pod", name), ("logs", name, "--all-containers", "--tail=30")]
            told = (self.kubectl(*words, check=False).stdout for words in asked)
            raise TimeoutError("\n".join([str(error), *told])) from None

    def connect(self, machine: Machine) -> None:
        """Give another machine of the network a way to answer the pods."""
        machine.run("ip", "route", "add", _PODS, "via", self.machine.ip, root=True)

    def add_claim(self, name: str, namespace: str = "default") -> str:
        """Make a bound volume claim, owned by root like a new disk. Return where it is on the node."""
        folder = f"/tmp/volumes/{namespace}/{name}"
        self.machine.path(folder).mkdir(parents=True)
        here = {"key": "kubernetes.io/hostname", "operator": "In", "values": [NODE]}
        size, both = {"storage": "1Gi"}, {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
        volume = {
            "capacity": size,
            "local": {"path": folder},  # Unlike a hostPath, it honours fsGroup.
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [here]}]}},
            "claimRef": {"name": name, "namespace": namespace},
        }
        claim = {"resources": {"requests": size}, "volumeName": f"{namespace}-{name}"}
        for kind, metadata, spec in [
            ("PersistentVolume", {"name": claim["volumeName"]}, volume),
            ("PersistentVolumeClaim", {"name": name, "namespace": namespace}, claim),
        ]:
            self.apply({"apiVersion": "v1", "kind": kind, "metadata": metadata, "spec": {**both, **spec}})
        return folder


@contextlib.contextmanager
def kubernetes(directory: Path, *, image_names: Iterable[str] = ()) -> Iterator[Cluster]:
    """Everything vanishes at the end. `image_names` are more names for `IMAGE`; any other fails to pull."""
    for program in [*_PROGRAMS.split(), "openssl", f"{_CNI_PLUGINS}/bridge"]:
        require_tool(program)
    require_root()
    with docker_sandbox.child_cgroup() as cgroup, Network(directory) as network:
        network.env["KUBECONFIG"] = KUBECONFIG
        cluster = Cluster(machine := network.add(NODE))
        _write_settings(machine, list(image_names))
        _start_api_server(cluster)
        _start_controllers(machine)
        sandbox = (sys.executable, "-I", docker_sandbox.__file__, cgroup)
        machine.spawn(*sandbox, "sh", "-c", _NODE_SCRIPT, "sh", machine.ip, root=True)
        _wait_for(cluster, "wait", f"node/{NODE}", "--for=condition=Ready")
        _wait_for(cluster, "get", "serviceaccount/default", "configmap/kube-root-ca.crt")
        yield cluster


def _write_settings(machine: Machine, image_names: list[str]) -> None:
    server = {"server": f"https://{machine.ip}", "certificate-authority": f"{_STATE}/apiserver.crt"}
    kubeconfig = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "test",
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "admin", "user": {"token": _TOKEN}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
    }
    files = {
        "kubeconfig": json.dumps(kubeconfig),
        "tokens.csv": f"{_TOKEN},admin,1,system:masters\n",
        "kubelet.json": json.dumps(_KUBELET),
        "containerd.toml": _CONTAINERD,
        "cni/pods.conflist": json.dumps(_POD_NETWORK),
        "spec.json": json.dumps(runtime_spec(json.loads(machine.run("ctr", "oci", "spec").stdout))),
    }
    state = machine.path(_STATE)
    (state / "cni").mkdir(parents=True)
    for name, text in files.items():
        (state / name).write_text(text)
    write_images(state / "images.tar", image_names)
    machine.run("openssl", "genrsa", "-out", f"{_STATE}/accounts.key", "2048", root=True)


def _start_api_server(cluster: Cluster) -> None:
    machine = cluster.machine
    # With this address, and port 443, pods find the API server where they expect it without kube-proxy.
    machine.run("ip", "address", "add", f"{_API_SERVICE}/32", "dev", "lo", root=True)
    machine.spawn("etcd", "--data-dir=/dev/shm/etcd", root=True)
    machine.spawn(
        "kube-apiserver",
        "--etcd-servers=http://127.0.0.1:2379",
        f"--cert-dir={_STATE}",
        "--secure-port=443",
        f"--advertise-address={machine.ip}",
        f"--service-cluster-ip-range={_SERVICES}",
        f"--service-account-key-file={_STATE}/accounts.key",
        f"--service-account-signing-key-file={_STATE}/accounts.key",
        "--service-account-issuer=https://kubernetes.default.svc",
        f"--token-auth-file={_STATE}/tokens.csv",
        "--authorization-mode=RBAC",
        "--kubelet-preferred-address-types=InternalIP",
        root=True,
    )
    _wait_for(cluster, "get", "--raw=/readyz")


def _start_controllers(machine: Machine) -> None:
    common = (f"--kubeconfig={KUBECONFIG}", "--leader-elect=false", "--secure-port=0")
    machine.spawn("kube-scheduler", *common, root=True)
    machine.spawn(
        *("kube-controller-manager", *common),
        f"--service-account-private-key-file={_STATE}/accounts.key",
        f"--root-ca-file={_STATE}/apiserver.crt",
        f"--flex-volume-plugin-dir={_STATE}/volume-plugins",
        root=True,
    )


def _wait_for(cluster: Cluster, *argv: str) -> None:
    def succeeds() -> bool:
        if ended := [process for process in cluster.machine.spawned if process.poll() is not None]:
            raise RuntimeError(f"{ended[0]} has ended\n{ended[0].tail()}")
        return cluster.kubectl(*argv, check=False).returncode == 0

    wait_until(succeeds, 180, f"`kubectl {' '.join(argv)}` to succeed", interval=0.5)
