"""What `inject` prints and deploy/kubernetes/ holds, before a real API server and KubeRay's own CRDs."""

import json
import subprocess

import pytest
import yaml

from tests.doubles.fixtures import RAYKEEPER
from tests.testbed.kube_api import RAY_JOBS, RAY_SERVICES, REAL_CRDS, Rejected
from tests.testbed.tools import PROJECT

SAMPLE = PROJECT / "tests" / "kube" / "manifests" / "ray.yaml"
DEPLOY = PROJECT / "deploy" / "kubernetes"
OPTIONS = {
    "claim": [],
    "bucket": ["--archive=s3://logs/ray", "--secret=keys", "--env=AWS_ALLOW_HTTP=true", "--share-processes"],
}


def injected(options):
    output = subprocess.run([*RAYKEEPER, "inject", SAMPLE, *options], capture_output=True, check=True).stdout
    return {item["kind"]: item for item in yaml.safe_load_all(output)}


def pods_of(spec):
    for group in [spec["headGroupSpec"], *spec.get("workerGroupSpecs", [])]:
        yield {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "ray"}, **group["template"]}


def restricted_namespace(kube_api):
    name = kube_api.namespace()
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    kube_api.request("PATCH", f"/api/v1/namespaces/{name}", {"metadata": {"labels": labels}})
    return name


@pytest.mark.parametrize("archive", OPTIONS)
def test_the_resources_and_the_pods_made_from_them_are_valid(kube_api, archive):
    kube_api.install(RAY_JOBS, RAY_SERVICES)
    space, items = kube_api.namespace(), injected(OPTIONS[archive])
    cluster, job, service = (
        kube_api.create(items[kind], space, dry_run=True)["spec"]
        for kind in ("RayCluster", "RayJob", "RayService")
    )

    # A CRD does not check that a mount names a volume, or that a pod meets a security standard.
    for pod in [*pods_of(cluster), *pods_of(service["rayClusterConfig"])]:
        made = kube_api.create(pod, space, dry_run=True)
        assert made["spec"]["initContainers"][0]["restartPolicy"] == "Always"
    kube_api.create(next(pods_of(job["rayClusterSpec"])), restricted_namespace(kube_api), dry_run=True)
    assert kube_api.create(next(pods_of(cluster)), space, dry_run=True)["status"]["qosClass"] == "Guaranteed"

    if REAL_CRDS.exists():
        misspelt = json.loads(json.dumps(items["RayJob"]).replace("restartPolicy", "restart"))
        with pytest.raises(Rejected, match="unknown field"):
            kube_api.create(misspelt, space, dry_run=True)


def test_the_deployment_files_are_valid(kube_api):
    space = restricted_namespace(kube_api)
    items = [item for path in DEPLOY.glob("*.yaml") for item in yaml.safe_load_all(path.read_text())]

    for item in items:
        kube_api.create(item, None if item["kind"] == "ClusterRole" else space, dry_run=True)

    (template,) = [item["spec"]["template"] for item in items if item["kind"] == "Deployment"]
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "serve"}, "spec": template["spec"]}
    assert kube_api.create(pod, space, dry_run=True)["status"]["phase"] == "Pending"
