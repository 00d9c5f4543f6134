"""What `inject` prints and deploy/kubernetes/ holds, before a real API server and KubeRay's own CRDs."""

import json
import subprocess

import pytest
import yaml

from raykeeper.kube.platforms import DOMINO, KUBERAY
from tests.doubles.bundles import Bundle
from tests.doubles.fixtures import RAYKEEPER
from tests.testbed.kube_api import RAY_CRON_JOBS, RAY_JOBS, RAY_SERVICES, REAL_CRDS, Rejected
from tests.testbed.pod_server import pod_server, ray_cluster, ray_labels
from tests.testbed.tools import PROJECT

SAMPLE = PROJECT / "tests" / "kube" / "manifests" / "ray.yaml"
DEPLOY = PROJECT / "deploy" / "kubernetes"
OPTIONS = {
    "claim": [],
    "bucket": ["--archive=s3://logs/ray", "--secret=keys", "--env=AWS_ALLOW_HTTP=true", "--share-processes"],
    "stacks": ["--allow-stacks"],
}


def injected(options):
    output = subprocess.run([*RAYKEEPER, "inject", SAMPLE, *options], capture_output=True, check=True).stdout
    return {item["kind"]: item for item in yaml.safe_load_all(output)}


def pods_of(spec):
    for group in [spec["headGroupSpec"], *spec.get("workerGroupSpecs", [])]:
        metadata = {**group["template"].get("metadata", {}), "name": "ray"}
        yield {"apiVersion": "v1", "kind": "Pod", **group["template"], "metadata": metadata}


def restricted_namespace(kube_api):
    name = kube_api.namespace()
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    kube_api.request("PATCH", f"/api/v1/namespaces/{name}", {"metadata": {"labels": labels}})
    return name


@pytest.mark.parametrize("archive", OPTIONS)
def test_the_resources_and_the_pods_made_from_them_are_valid(kube_api, archive):
    kube_api.install(RAY_JOBS, RAY_SERVICES, RAY_CRON_JOBS)
    space, items = kube_api.namespace(), injected(OPTIONS[archive])
    cluster, job, service, cron = (
        kube_api.create(items[kind], space, dry_run=True)["spec"]
        for kind in ("RayCluster", "RayJob", "RayService", "RayCronJob")
    )

    hourly = cron["jobTemplate"]["rayClusterSpec"]
    assert hourly["autoscalerOptions"]["volumeMounts"] == [{"name": "log-volume", "mountPath": "/tmp/ray"}]

    # A CRD does not check that a mount names a volume, or that a pod meets a security standard.
    for pod in [*pods_of(cluster), *pods_of(service["rayClusterConfig"]), *pods_of(hourly)]:
        made = kube_api.create(pod, space, dry_run=True)
        assert made["spec"]["initContainers"][0]["restartPolicy"] == "Always"
    kube_api.create(next(pods_of(job["rayClusterSpec"])), restricted_namespace(kube_api), dry_run=True)
    assert kube_api.create(next(pods_of(cluster)), space, dry_run=True)["status"]["qosClass"] == "Guaranteed"

    if REAL_CRDS.exists():
        misspelt = json.loads(json.dumps(items["RayJob"]).replace("restartPolicy", "restart"))
        with pytest.raises(Rejected, match="unknown field"):
            kube_api.create(misspelt, space, dry_run=True)


def test_the_server_leaves_a_gangs_collector_without_requests(kube_api):
    space = kube_api.namespace()
    cluster = kube_api.create(injected(["--gang-scheduled"])["RayCluster"], space, dry_run=True)

    pod = kube_api.create(next(pods_of(cluster["spec"])), space, dry_run=True)

    assert pod["spec"]["initContainers"][0]["resources"]["requests"] == {"cpu": "0", "memory": "0"}
    assert pod["status"]["qosClass"] == "Burstable"


SIZE = {"cpu": "1", "memory": "4Gi"}


@pytest.mark.parametrize("rays", [{}, {"limits": SIZE}, {"requests": {"cpu": "1"}}])
@pytest.mark.parametrize("own", [{"limits": SIZE}, {"requests": SIZE, "limits": SIZE}, {"requests": SIZE}])
def test_a_pod_with_resources_of_its_own_keeps_its_size_and_class(kube_api, own, rays):
    space = kube_api.namespace()
    pod = {"resources": own, "containers": [{"name": "ray", "image": "ray:1", "resources": rays}]}
    spec = {"headGroupSpec": {"template": {"spec": pod}}}
    text = json.dumps({"apiVersion": "ray.io/v1", "kind": "RayCluster", "spec": spec}).encode()

    def inject(content):
        command = [*RAYKEEPER, "inject", "--image=keeper:1"]
        return subprocess.run(command, input=content, capture_output=True, check=True).stdout

    once = inject(text)

    before, after = (
        kube_api.create(next(pods_of(one)), space, dry_run=True) for one in (spec, json.loads(once)["spec"])
    )
    assert after["spec"]["resources"] == before["spec"]["resources"]
    assert after["status"]["qosClass"] == before["status"]["qosClass"]
    assert inject(once) == once


def test_the_deployment_files_are_valid(kube_api):
    space = restricted_namespace(kube_api)
    items = [item for path in DEPLOY.glob("*.yaml") for item in yaml.safe_load_all(path.read_text())]

    for item in items:
        kube_api.create(item, None if item["kind"] == "ClusterRole" else space, dry_run=True)

    (template,) = [item["spec"]["template"] for item in items if item["kind"] == "Deployment"]
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "serve"}, "spec": template["spec"]}
    assert kube_api.create(pod, space, dry_run=True)["status"]["phase"] == "Pending"


def bind(kube_api, role, account, namespace):
    binding = {
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "RoleBinding" if namespace else "ClusterRoleBinding",
        "metadata": {"generateName": "support-"},
        "roleRef": {"kind": "ClusterRole", "name": role},
        "subjects": [{"kind": "Group", "name": f"system:serviceaccounts:{account}"}],
    }
    kube_api.create(binding, namespace)


@pytest.mark.long
def test_the_roles_are_enough_for_doctor_and_bundle(kube_api, cli, tmp_path):
    kube_api.install(RAY_JOBS, RAY_SERVICES)
    space, platform = kube_api.namespace("roles-compute"), kube_api.namespace("roles-platform")
    for role in yaml.safe_load_all((DEPLOY / "support-rbac.yaml").read_text()):
        kube_api.create(role)
    for role, where in [("doctor", space), ("exec", space), ("platform", platform)]:
        bind(kube_api, f"raykeeper-{role}", space, where)
    user = kube_api.user(space)
    with pod_server(kube_api, tmp_path / "pods") as pods:
        for one in (KUBERAY, DOMINO):
            kube_api.create(ray_cluster(one, one.id), space)
            pods.add_pod(space, f"{one.id}-head", ray_labels(one, one.id, "head"))
            label, value = one.operator_selectors[0].split("=")
            pods.add_pod(space, f"{one.id}-operator", {label: value})
        for part in ("dispatcher", "frontend"):
            pods.add_pod(platform, f"nucleus-{part}-1", {}, container=f"nucleus-{part}")

        def refusals():
            cli("bundle", "-o", tmp_path / "out.tar.gz", "--kubeconfig", user)
            return [
                line for line in Bundle(tmp_path / "out.tar.gz").summary.splitlines() if "may not" in line
            ]

        argv = [*RAYKEEPER, "doctor", "--json", "--kubeconfig", user]
        checks = json.loads(subprocess.run(argv, capture_output=True).stdout)["checks"]
        assert len(checks) > 5
        assert [check for check in checks if "may not" in check["summary"]] == []
        assert refusals()
        (tmp_path / "out.tar.gz").unlink()
        bind(kube_api, "raykeeper-bundle", space, space)
        bind(kube_api, "raykeeper-nodes", space, None)
        assert refusals() == []
