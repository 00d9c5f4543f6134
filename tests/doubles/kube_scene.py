"""A healthy Ray cluster's objects, as each platform's operator and a kubelet would write them."""

from __future__ import annotations

import time

from raykeeper.kube.platforms import DOMINO, KUBERAY

NODE = "node"
IMAGE = "rayproject/ray:2.9.3-py310"
WORKSPACE_IMAGE = "quay.io/domino/standard-environment:ubuntu22-py3.10-r4.3-ray2.9.3-domino5.10"
NAMESPACES = {KUBERAY: "ml", DOMINO: "acme-compute"}
PLATFORM_NAMESPACE = "acme-platform"


def ago(seconds=0):
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() - seconds))


def thing(kind, name, namespace, labels=None, api="v1", **fields):
    metadata = {"name": name, "namespace": namespace, "labels": labels or {}}
    return {"apiVersion": api, "kind": kind, "metadata": metadata, **fields}


def running(name, image):
    return {
        "name": name,
        "image": image,
        "imageID": f"digest-of-{image}",
        "ready": True,
        "restartCount": 0,
        "state": {"running": {}},
    }


def ready_pod(name, namespace, labels, container, image):
    spec = {"nodeName": NODE, "containers": [{"name": container, "image": image}]}
    status = {
        "phase": "Running",
        "conditions": [{"type": "Ready", "status": "True"}],
        "containerStatuses": [running(container, image)],
    }
    return thing("Pod", name, namespace, labels, spec=spec, status=status)


def main(pod):
    return pod["spec"]["containers"][0]


def set_image(pod, image):
    main(pod)["image"] = image
    pod["status"]["containerStatuses"] = [running(main(pod)["name"], image)]


def set_state(pod, state, phase="Running", **more):
    """Makes the pod unready."""
    pod["status"] |= {"phase": phase, "conditions": [{"type": "Ready", "status": "False"}]}
    pod["status"]["containerStatuses"][0] |= {"ready": False, "state": state, **more}


def ended(status, reason="Error", seconds_ago=5):
    return {"terminated": {"exitCode": status, "reason": reason, "finishedAt": ago(seconds_ago)}}


def crash_loop(pod, last=None):
    waiting = {"waiting": {"reason": "CrashLoopBackOff"}}
    set_state(pod, waiting, lastState=last or ended(2), restartCount=6)


class Scene:
    """Change what is to be wrong, then take `objects()`. `logs` are the containers' output, by pod name."""

    def __init__(self, platform, name="train", workers=1):
        self.platform, self.name, self.namespace = platform, name, NAMESPACES[platform]
        self.events, self.policies, self.logs, self.nucleus = [], [], {}, {}
        self.head = self._ray_pod("head", 0)
        self.workers = [self._ray_pod("worker", number) for number in range(workers)]
        labels = dict([platform.operator_selectors[0].split("=")])
        self.operator = ready_pod(
            "operator", self.namespace, labels, platform.operator_container_name, "op:1"
        )
        labels = {"dominodatalab.com/execution-id": name, "ray-client": "true"}
        self.workspace = ready_pod(f"run-{name}-x", self.namespace, labels, "run", WORKSPACE_IMAGE)
        self._set_up_domino() if platform is DOMINO else self._set_up_kuberay()

    @property
    def worker(self):
        return self.workers[0]

    def objects(self):
        own = [self.resource, self.head, *self.workers, self.workspace]
        return [item for item in [*own, *self.services, *self.policies, *self.events] if item]

    def platform_pods(self):
        return [pod for pod in [self.operator, *self.nucleus.values()] if pod]

    def selector(self, role=None):
        return {self.platform.cluster_label: self.name} | ({self.platform.role_label: role} if role else {})

    def event(self, item, reason, message, kind="Warning", seconds_ago=5):
        about = {"kind": item["kind"], **{key: item["metadata"][key] for key in ("name", "namespace")}}
        fields = {"type": kind, "reason": reason, "message": message, "lastTimestamp": ago(seconds_ago)}
        name = f"{self.name}.{len(self.events)}"
        self.events.append(thing("Event", name, about["namespace"], involvedObject=about, **fields))

    def policy(self, name, role=None, **spec):
        kinds = [kind for kind in ("Ingress", "Egress") if kind.lower() in spec]
        spec |= {"podSelector": {"matchLabels": self.selector(role)}, "policyTypes": kinds}
        return thing(
            "NetworkPolicy", f"{self.name}-{name}", self.namespace, api="networking.k8s.io/v1", spec=spec
        )

    def _ray_pod(self, role, number):
        if self.platform is DOMINO:
            name, container = f"{self.name}-ray-{role}-{number}", "ray"
            labels = dict(term.split("=") for term in DOMINO.pod_selector.split(","))
        else:
            name = f"{self.name}-{'head' if role == 'head' else 'small-worker'}-{number:05}"
            container, labels = f"ray-{role}", {"ray.io/group": "headgroup" if role == "head" else "small"}
        pod = ready_pod(name, self.namespace, labels | self.selector(role), container, IMAGE)
        pod["spec"]["volumes"] = [
            {"name": "shm", "emptyDir": {"medium": "Memory"}},
            {"name": "logs", "persistentVolumeClaim": {"claimName": "logs"}},
        ]
        main(pod).update(
            args=["ray", "start", "--block"],
            resources={"limits": {"memory": "4Gi"}},
            volumeMounts=[
                {"name": "shm", "mountPath": "/dev/shm"},
                {"name": "logs", "mountPath": "/tmp/ray"},
            ],
        )
        return pod

    def _service(self, suffix, port, **more):
        spec = {"selector": self.selector("head"), "ports": [{"port": port}], **more}
        return thing("Service", f"{self.name}-{suffix}", self.namespace, spec=spec)

    def _resource(self, spec, status):
        api = self.platform.clusters.api_version
        return thing("RayCluster", self.name, self.namespace, api=api, spec=spec, status=status)

    def _set_up_kuberay(self):
        template = {"spec": {"containers": [{"name": "ray", "image": IMAGE}]}}
        group = {"groupName": "small", "replicas": len(self.workers), "minReplicas": 0, "maxReplicas": 500}
        spec = {"headGroupSpec": {"template": template}, "workerGroupSpecs": [group | {"template": template}]}
        self.resource = self._resource(spec, {"state": "ready"})
        self.services = [self._service("head-svc", 6379)]

    def _set_up_domino(self):
        repository, tag = IMAGE.split(":")
        spec = {"image": {"repository": repository, "tag": tag}, "worker": {"replicas": len(self.workers)}}
        self.resource = self._resource(spec, {"clusterStatus": "Running"})
        self.resource["metadata"]["labels"] = {"dominodatalab.com/execution-id": self.name}
        self.services = [
            self._service("ray-head", 6379, clusterIP="None"),
            self._service("ray-client", 10001),
        ]
        inside = {"from": [{"podSelector": {"matchLabels": self.selector()}}]}
        clients = {
            "from": [{"podSelector": {"matchLabels": {"ray-client": "true"}}}],
            "ports": [{"port": 10001}],
        }
        self.policies = [
            self.policy("ray-cluster", ingress=[inside]),
            self.policy("ray-client", "head", ingress=[clients]),
        ]
        self.nucleus = {
            part: ready_pod(
                f"nucleus-{part}-0", PLATFORM_NAMESPACE, {}, f"nucleus-{part}", "domino/nucleus:5.10.1"
            )
            for part in ("dispatcher", "frontend")
        }
