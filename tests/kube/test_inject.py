"""`inject`, with PyYAML as the judge of what the output means. Like kubectl, it reads YAML 1.1."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from raykeeper.cli.main import raykeeper
from tests.testbed.waiting import wait_until

SAMPLE = (Path(__file__).parent / "manifests" / "ray.yaml").read_text()
BUCKET = ("--archive", "s3://logs/ray")


def run(content, *options):
    return CliRunner().invoke(raykeeper, ["inject", *options], input=content, catch_exceptions=False)


def injected(content, *options):
    result = run(content, *options)
    assert result.exit_code == 0, result.stderr
    return result.stdout_bytes.decode()


def load(text):
    return list(yaml.load_all(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))


def cluster(ray=None, pod=None, params=None, kind="RayCluster", **more):
    def group():
        containers = [{"name": "ray", "image": "ray:1", **(ray or {})}]
        return {"rayStartParams": {}, "template": {"spec": {"containers": containers, **(pod or {})}}}

    spec = {"headGroupSpec": group() | {"rayStartParams": params}, "workerGroupSpecs": [group()], **more}
    spec = spec if kind == "RayCluster" else {"rayClusterSpec": spec}
    return json.dumps({"apiVersion": "ray.io/v1", "kind": kind, "metadata": {"name": "ml"}, "spec": spec})


def pods(text):
    for item in load(text):
        if spec := item.get("spec"):
            spec = spec.get("jobTemplate") or spec
            spec = spec.get("rayClusterSpec") or spec.get("rayClusterConfig") or spec
            for group in [spec["headGroupSpec"], *spec.get("workerGroupSpecs", [])]:
                yield group["template"]["spec"]


def collector(pod):
    (found,) = [container for container in pod["initContainers"] if container["name"] == "raykeeper"]
    return found


def variables(pod):
    return {one["name"]: one.get("value") or one["valueFrom"] for one in collector(pod)["env"]}


def mounts(container):
    return {mount["mountPath"]: mount["name"] for mount in container["volumeMounts"]}


@pytest.fixture(scope="module")
def once():
    return injected(SAMPLE)


def test_every_head_and_worker_gets_a_sidecar_that_shares_rays_temp_dir(once):
    found = list(pods(once))

    names = [variables(pod)["RAYKEEPER_CLUSTER"] for pod in found]
    assert names == ["training"] * 3 + ["nightly"] * 2 + ["ranking", "hourly"]
    temp_dirs = [collector(pod)["args"][-1] for pod in found]
    assert temp_dirs == ["/tmp/ray"] * 3 + ["/scratch/ray"] * 2 + ["/tmp/ray"] * 2
    for pod, temp_dir in zip(found, temp_dirs, strict=True):
        assert collector(pod)["restartPolicy"] == "Always"
        assert mounts(collector(pod))[temp_dir] == mounts(pod["containers"][0])[temp_dir]
        assert {"POD_NAME", "POD_NAMESPACE", "POD_UID", "POD_IP", "NODE_NAME"} <= variables(pod).keys()
        assert pod["securityContext"]["fsGroup"] == 100
        assert pod["terminationGracePeriodSeconds"] == 45
        assert "shareProcessNamespace" not in pod


def test_the_users_lines_stay_as_they_are_and_in_order(once):
    output = iter(once.splitlines())
    flow = ("initContainers: []", "containers: [{")

    assert all(line in output for line in SAMPLE.splitlines() if not line.strip().startswith(flow))
    assert "initContainers:  # none yet\n" in once


def test_twice_is_the_same_as_once(once):
    assert injected(once) == once
    options = (*BUCKET, "--secret", "keys", "--share-processes", "--service-account", "ray")
    first = injected(cluster(), *options)
    assert injected(first, *options) == first == injected(first)


def test_other_options_replace_the_collector_but_keep_its_resources():
    first = injected(yaml.safe_dump(json.loads(cluster()))).replace("256Mi", "1Gi")

    for pod in pods(injected(first, *BUCKET)):
        assert variables(pod)["RAYKEEPER_ARCHIVE"] == "s3://logs/ray"
        assert collector(pod)["resources"]["limits"]["memory"] == "1Gi"
        assert [volume["name"] for volume in pod["volumes"]] == ["ray-logs", "raykeeper-collector"]


@pytest.mark.parametrize(
    "write",
    [
        lambda item: json.dumps(item, indent=2).encode(),
        lambda item: yaml.safe_dump(item, indent=6).replace("\n", "\r\n").encode("utf-8-sig"),
        lambda item: yaml.safe_dump(item, default_flow_style=None).rstrip().encode("utf-16"),
        lambda item: yaml.safe_dump(item, default_style="|", explicit_start=True, explicit_end=True).encode(),
    ],
    ids=["json", "windows", "powershell", "block-scalars"],
)
def test_the_layout_does_not_change_the_meaning(write):
    text = cluster({"env": [{"name": "A", "value": "0644 é\n\n"}]}, {"volumes": []})

    assert load(injected(write(json.loads(text)))) == [json.loads(injected(text))]


def test_a_change_to_an_anchor_does_not_reach_what_else_uses_it():
    text = """
apiVersion: ray.io/v1
kind: RayJob
spec:
  rayClusterSpec:
    headGroupSpec:
      template: &pod
        spec:
          containers:
          - &ray
            name: ray
            image: ray:1
            env: &env
            - {name: ON, value: "no"}
          - <<: [*ray]
            name: helper
          volumes:
          - {name: keys, secret: {defaultMode: 0400}}
  submitterPodTemplate: *pod
"""
    (before,), (after,) = load(text), load(output := injected(text))

    assert after["spec"]["submitterPodTemplate"] == before["spec"]["submitterPodTemplate"]
    assert next(pods(output))["containers"][1] == next(pods(text))["containers"][1]


def test_a_list_is_looked_into():
    text = json.dumps({"apiVersion": "v1", "kind": "List", "items": [{"kind": "Pod"}, json.loads(cluster())]})

    assert json.loads(injected(text))["items"] == [{"kind": "Pod"}, json.loads(injected(cluster()))]


def test_a_volume_that_already_holds_the_temp_dir_is_used_unless_kuberay_would_cover_it():
    mount = {"name": "tmp", "mountPath": "/tmp", "subPathExpr": "$(ME)"}
    ray = {"volumeMounts": [mount], "env": [{"name": "ME", "value": "me"}, {"name": "OTHER", "value": "x"}]}

    head, worker = pods(injected(cluster(ray, enableInTreeAutoscaling=True), *BUCKET))

    assert mounts(collector(head))["/tmp/ray"] == "ray-logs"
    assert collector(worker)["volumeMounts"][0] == mount | {"readOnly": True}
    assert variables(worker).keys() & {"ME", "OTHER"} == {"ME"}


@pytest.mark.parametrize(
    "ray",
    [
        {"env": [{"name": "RAY_TMPDIR", "value": "/big/"}]},
        {"args": ["ray start --temp-dir='/big/ray' --block"]},
    ],
)
def test_the_temp_dir_is_found_wherever_it_is_set(ray):
    assert [collector(pod)["args"][2:] for pod in pods(injected(cluster(ray)))] == [
        ["--temp-dir", "/big/ray"]
    ] * 2


def test_the_collector_gets_rays_token():
    def head(*arguments, **options):
        return next(pods(injected(cluster(*arguments, **options), *BUCKET)))

    for auth, secret in [({}, "ml"), ({"secretName": "mine"}, "mine")]:
        source = variables(head(authOptions={"mode": "token", **auth}))["RAY_AUTH_TOKEN"]
        assert source == {"secretKeyRef": {"name": secret, "key": "auth_token", "optional": True}}
    path = [{"name": "RAY_AUTH_TOKEN_PATH", "value": "/auth/token"}]
    from_file = head({"env": path, "volumeMounts": [{"name": "auth", "mountPath": "/auth"}]})
    assert variables(from_file)["RAY_AUTH_TOKEN_PATH"] == "/auth/token"
    assert mounts(collector(from_file))["/auth"] == "auth"
    sources = [{"secretRef": {"name": "all"}}]
    assert collector(head({"envFrom": sources}))["envFrom"] == sources
    assert "authOptions.secretName" in run(cluster(kind="RayJob", authOptions={"mode": "token"})).stderr


def test_a_buckets_keys_go_to_the_collector_alone():
    options = (*BUCKET, "--secret", "keys", "--env", "AWS_ALLOW_HTTP=true", "--image", "keeper:1")

    for pod in pods(injected(cluster(), *options)):
        assert collector(pod)["envFrom"] == [{"secretRef": {"name": "keys", "optional": True}}]
        assert (collector(pod)["image"], variables(pod)["AWS_ALLOW_HTTP"]) == ("keeper:1", "true")
        assert pod["containers"][0].keys() == {"name", "image", "volumeMounts"}
        assert "securityContext" not in pod


def test_the_collector_is_rays_user_without_its_privileges_and_the_pods_choices_stand():
    ray = {"securityContext": {"runAsUser": 7, "privileged": True, "capabilities": {"add": ["SYS_ADMIN"]}}}
    own = {
        "securityContext": {"fsGroup": 0},
        "serviceAccountName": "mine",
        "terminationGracePeriodSeconds": 0,
    }

    result = run(cluster(ray, own), "--service-account", "other")

    pod = next(pods(result.stdout))
    assert collector(pod)["securityContext"] == {"runAsUser": 7, "allowPrivilegeEscalation": False}
    assert own.items() <= pod.items()
    assert "keep their service account, mine" in result.stderr


def test_fs_group_reaches_a_volume_of_the_users_only_if_they_name_it():
    ray = {"volumeMounts": [{"name": "data", "mountPath": "/data"}]}
    text = cluster(ray, {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]})

    assert "the volume data" in run(text).stderr
    assert "fsGroup" not in injected(text)
    assert "fsGroup" not in injected(text.replace("persistentVolumeClaim", "awsElasticBlockStore"))
    assert "fsGroup" in injected(text, "--fs-group", "100")
    assert "fsGroup" in injected(text.replace('"claimName"', '"readOnly": true, "claimName"'))
    assert "fsGroup" not in injected(text, "--fs-group", "none")
    assert mounts(collector(next(pods(injected(text, "--archive", "/data/logs")))))["/data"] == "data"


@pytest.mark.parametrize(
    ("source", "is_private"),
    [
        ("secret: {secretName: k, defaultMode: 0400}", True),
        ("secret: {secretName: k, defaultMode: 256}", True),
        ("secret: {secretName: k, defaultMode: 0o600}", True),
        ("configMap: {name: k, items: [{key: a, path: a, mode: 384}]}", True),
        ("projected: {sources: [{secret: {name: k, items: [{key: a, path: a, mode: 0600}]}}]}", True),
        ("secret: {secretName: k, defaultMode: 420}", False),
        ("configMap: {name: k, defaultMode: 0755}", False),
        ("secret: {secretName: k}", False),
    ],
)
def test_private_files_are_not_opened_to_a_group_unless_one_is_named(source, is_private):
    text = yaml.safe_dump(json.loads(cluster(pod={"volumes": ["HERE"]})))
    text = text.replace("HERE", f"{{name: keys, {source}}}")

    result = run(text)

    assert ("fsGroup" not in result.stdout) is is_private
    assert ("the volume keys" in result.stderr) is is_private
    assert next(pods(injected(text, "--fs-group", "100")))["securityContext"]["fsGroup"] == 100


@pytest.mark.parametrize(
    ("options", "is_told"),
    [(("--fs-group", "none"), True), (("--fs-group", "7"), True), (BUCKET, True), (("--image", "a"), False)],
)
def test_the_user_is_told_that_an_earlier_fs_group_stays(options, is_told):
    result = run(injected(cluster()), *options)

    assert next(pods(result.stdout))["securityContext"]["fsGroup"] == 100
    assert ("keep their fsGroup, 100" in result.stderr) is is_told


@pytest.mark.parametrize("first", [BUCKET, ("--image", "keeper:1"), ("--claim", "c"), ("--cluster", "c"), ()])
def test_a_group_that_is_added_later_records_where_the_others_do(first):
    grown = json.loads(injected(cluster(), *first))
    grown["spec"]["workerGroupSpecs"] += json.loads(cluster())["spec"]["workerGroupSpecs"]

    if first:
        refused = run(json.dumps(grown))
        assert (refused.exit_code != 0, refused.stdout) == (True, "")
        assert "options of the first injection" in refused.stderr
    head, _, new = pods(injected(json.dumps(grown), *first))
    assert collector(new) == collector(head)


@pytest.mark.parametrize(
    ("command", "temp_dir"),
    [
        ("export RAY_TMPDIR=/scratch; $KUBERAY_GEN_RAY_START_CMD", "/scratch/ray"),
        ("TMPDIR='/big' ray start", "/big/ray"),
        ("export TMPDIR=/big RAY_TMPDIR=/scratch && ray start", "/scratch/ray"),
        ("TMPDIR=/var/tmp pip install x && $KUBERAY_GEN_RAY_START_CMD", "/tmp/ray"),
        ("RAY_TMPDIR=/scratch \\\n  ray start", "/scratch/ray"),
        ("export PIP_TMPDIR=/pip; ray start", "/tmp/ray"),
    ],
)
def test_a_temp_dir_that_the_command_sets_is_found(command, temp_dir):
    assert collector(next(pods(injected(cluster({"args": [command]})))))["args"][-1] == temp_dir


@pytest.mark.parametrize(
    ("temp_dir", "is_refused"),
    [
        *((path, True) for path in ("/home/ray", "/root", "/home/ray/.cache/ray", "/tmp/work/ray")),
        *((path, False) for path in ("/home/ray/logs", "/var/tmp/ray", "/data/logs/ray")),
    ],
)
def test_no_volume_is_added_that_could_hide_a_home_or_give_a_directory_to_root(temp_dir, is_refused):
    params = {"temp-dir": temp_dir}
    ray = {"volumeMounts": [{"name": "own", "mountPath": temp_dir}]}

    assert ("Mount a volume of your own" in run(cluster(params=params)).stderr) is is_refused
    assert run(cluster(ray, {"volumes": [{"name": "own", "emptyDir": {}}]}, params)).exit_code == 0


def test_a_claim_that_the_pod_has_already_is_not_listed_twice():
    text = cluster(pod={"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "shared"}}]})

    for before in (text, injected(text)):
        pod = next(pods(injected(before, "--claim", "shared")))
        assert [one["name"] for one in pod["volumes"] if "persistentVolumeClaim" in one] == ["data"]
        assert mounts(collector(pod))["/var/lib/raykeeper/archive"] == "data"


def test_a_claim_that_the_pod_has_read_only_is_refused():
    source = {"claimName": "shared", "readOnly": True}
    result = run(
        cluster(pod={"volumes": [{"name": "data", "persistentVolumeClaim": source}]}), "--claim=shared"
    )

    assert (result.stdout, "Move `readOnly`" in result.stderr) == ("", True)


def test_ray_gets_the_log_volume_that_kuberay_would_have_given_it():
    pod = {"volumes": [{"name": "ray-logs", "emptyDir": {"sizeLimit": "20Gi"}}]}

    head = next(pods(injected(cluster(pod=pod, enableInTreeAutoscaling=True))))

    assert mounts(head["containers"][0]) == {"/tmp/ray": "ray-logs"}
    assert [one for one in head["volumes"] if "emptyDir" in one] == pod["volumes"]


def test_the_user_is_told_that_rays_keys_may_come_before_the_role():
    text = cluster({"envFrom": [{"secretRef": {"name": "data-keys"}}]})

    assert "before the account's role" in run(text, *BUCKET).stderr
    assert "before the account's role" not in run(text).stderr


@pytest.mark.parametrize(
    ("source", "more", "is_told"),
    [("hostPath", {}, True), ("hostPath", {"subPathExpr": "$(POD_NAME)"}, False), ("emptyDir", {}, False)],
)
def test_the_user_is_told_of_a_temp_dir_that_other_pods_may_share(source, more, is_told):
    ray = {"volumeMounts": [{"name": "logs", "mountPath": "/tmp/ray", **more}]}
    result = run(cluster(ray, {"volumes": [{"name": "logs", source: {}}]}))

    assert ("other pods may use" in result.stderr) is is_told


def test_a_temp_dir_that_may_come_from_a_config_map_has_to_be_named():
    settings = "\n---\nkind: ConfigMap\ndata:\n  RAY_TMPDIR: /scratch\n"
    text = cluster({"envFrom": [{"configMapRef": {"name": "settings"}}]}) + settings

    assert "Name it with --temp-dir" in run(text).stderr
    assert run(text, "--temp-dir", "/scratch/ray").exit_code == run(cluster() + settings).exit_code == 0


def test_a_temp_dir_may_name_a_variable_of_rays():
    me = {"name": "ME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}
    ray = {"env": [me], "volumeMounts": [{"name": "scratch", "mountPath": "/scratch"}]}
    text = cluster(ray, {"volumes": [{"name": "scratch", "hostPath": {"path": "/nvme"}}]})

    result = run(text, "--temp-dir", "/scratch/$(ME)/ray")

    assert me in collector(next(pods(result.stdout)))["env"]
    assert "other pods may use" not in result.stderr


def test_a_mount_whose_variable_the_collector_would_lack_is_refused():
    mount = {"name": "logs", "mountPath": "/tmp/ray", "subPathExpr": "$(RAY_CLUSTER_NAME)/$(POD_NAME)"}
    text = cluster({"volumeMounts": [mount]}, {"volumes": [{"name": "logs", "hostPath": {"path": "/nvme"}}]})

    assert "uses $(RAY_CLUSTER_NAME)" in run(text).stderr
    assert run(text, "--env", "RAY_CLUSTER_NAME=ml").exit_code == 0


def test_the_user_is_told_that_processes_stay_shared():
    first = run(cluster(), "--share-processes")

    assert "keep shareProcessNamespace" not in first.stderr
    assert "keep shareProcessNamespace" in run(first.stdout, *BUCKET, "--secret", "keys").stderr


def test_the_history_server_cannot_mount_a_volume_over_the_one_that_is_recorded():
    ray = {"volumeMounts": [{"name": "tmp", "mountPath": "/tmp"}]}
    pod = {"volumes": [{"name": "tmp", "emptyDir": {}}]}

    for made in pods(injected(cluster(ray, pod, historyServerOptions={"collectorOptions": {"image": "h"}}))):
        assert mounts(made["containers"][0])["/tmp/ray"] == mounts(collector(made))["/tmp/ray"] == "ray-logs"


LOG_VOLUME = {"name": "log-volume", "mountPath": "/tmp/ray"}  # As in KubeRay's Helm chart.


def autoscaled(mount, params=None, **more):
    ray = {"volumeMounts": [mount], "env": [{"name": "ME", "value": "me"}]}
    pod = {"volumes": [{"name": mount["name"], "emptyDir": {}}]}
    return cluster(ray, pod, params, enableInTreeAutoscaling=True, **more)


@pytest.mark.parametrize(
    ("mount", "params", "options"),
    [
        (LOG_VOLUME, None, {"volumeMounts": [LOG_VOLUME]}),
        (LOG_VOLUME | {"mountPath": "/tmp/ray/"}, None, {"volumeMounts": [LOG_VOLUME]}),
        (LOG_VOLUME | {"name": "ray-logs"}, None, None),
        (
            {"name": "ray-logs", "mountPath": "/data"},
            None,
            {"volumeMounts": [LOG_VOLUME | {"name": "ray-temp-1"}]},
        ),
        (
            by_pod := {"name": "ray-logs", "mountPath": "/tmp/ray", "subPathExpr": "$(ME)"},
            None,
            {"volumeMounts": [by_pod], "env": [{"name": "ME", "value": "me"}]},
        ),
        (
            big := {"name": "big", "mountPath": "/big"},
            {"temp-dir": "/big/ray"},
            {"volumeMounts": [big], "env": [{"name": "RAY_TMPDIR", "value": "/big"}]},
        ),
    ],
)
def test_the_autoscaler_logs_where_the_collector_reads(mount, params, options):
    output = injected(autoscaled(mount, params), *BUCKET)

    assert json.loads(output)["spec"].get("autoscalerOptions") == options
    assert injected(output) == injected(output, *BUCKET) == output


TEAM = [{"configMapRef": {"name": "team"}}]


@pytest.mark.parametrize(
    ("variable", "more", "lacking"),
    [
        ("TEAM", {}, None),
        ("RAY_CLUSTER_NAME", {}, "collector"),
        ("TEAM", {"enableInTreeAutoscaling": True}, "autoscaler"),
        ("TEAM", {"enableInTreeAutoscaling": True, "autoscalerOptions": {"envFrom": TEAM}}, None),
    ],
)
def test_no_container_gets_a_mount_whose_variable_it_lacks(variable, more, lacking):
    ray = {"volumeMounts": [LOG_VOLUME | {"subPathExpr": f"$({variable})"}], "envFrom": TEAM}

    result = run(cluster(ray, {"volumes": [{"name": "log-volume", "emptyDir": {}}]}, **more))

    assert f"the {lacking} would not have" in result.stderr if lacking else result.exit_code == 0


def test_the_autoscalers_own_options_stand():
    own = {"idleTimeoutSeconds": 5, "volumeMounts": [{"name": "tls", "mountPath": "/tls"}]}
    after = json.loads(injected(autoscaled(LOG_VOLUME, autoscalerOptions=own)))["spec"]["autoscalerOptions"]
    assert after == own | {"volumeMounts": [*own["volumeMounts"], LOG_VOLUME]}

    other = {"volumeMounts": [LOG_VOLUME | {"name": "other"}]}
    result = run(autoscaled(LOG_VOLUME, autoscalerOptions=other))
    assert json.loads(result.stdout)["spec"]["autoscalerOptions"] == other
    assert "monitor.log will not be recorded" in result.stderr


def test_the_right_to_watch_pods_goes_to_the_collector_alone(once):
    for pod in pods(once):
        assert not pod.keys() & {"serviceAccountName", "automountServiceAccountToken", "imagePullSecrets"}
        volume = mounts(collector(pod))[variables(pod)["RAYKEEPER_SERVICE_ACCOUNT_DIR"]]
        assert {"name": volume, "secret": {"secretName": volume, "optional": True}} in pod["volumes"]
        assert volume not in mounts(pod["containers"][0]).values()
    assert "without the pull secrets" in run(cluster(), "--service-account", "writer").stderr


@pytest.mark.parametrize(
    ("labels", "options", "cpu"),
    [
        ({"ray.io/gang-scheduling-enabled": "true"}, [], "0"),
        ({"ray.io/scheduler-name": "volcano"}, [], "0"),
        ({"volcano.sh/queue-name": "ml"}, [], "0"),
        ({}, ["--gang-scheduled"], "0"),
        ({"ray.io/scheduler-name": "yunikorn", "kueue.x-k8s.io/queue-name": "ml"}, [], "250m"),
    ],
)
def test_a_gangs_pods_request_what_kuberay_counts(labels, options, cpu):
    item = json.loads(cluster(kind="RayJob"))
    item["metadata"]["labels"] = labels

    for pod in pods(injected(json.dumps(item), *options)):
        requests = {"cpu": cpu, "memory": "0" if cpu == "0" else "256Mi"}
        assert collector(pod)["resources"] == {
            "requests": requests,
            "limits": {"cpu": "250m", "memory": "256Mi"},
        }


def test_the_versions_that_are_needed_are_named():
    said = run(cluster(authOptions={"mode": "token", "secretName": "mine"})).stderr

    assert "KubeRay 1.1" in said
    assert "secretName needs KubeRay 1.6" in said


def test_a_sidecar_that_is_stopped_between_tries_stores_once_more():
    command = collector(next(pods(injected(cluster()))))["command"]
    refused_at_first = ["sh", "-c", '[ "$0" = --once ] && echo stored']
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}

    with subprocess.Popen([*command, *refused_at_first], **pipes) as sidecar:
        assert "Not recording" in sidecar.stderr.readline()
        sidecar.terminate()
        assert sidecar.stdout.readline() == "stored\n"


def test_the_sidecar_stays_up_when_the_collector_fails_and_passes_on_sigterm(tmp_path):
    command = collector(next(pods(injected(cluster()))))["command"]
    slow = f"trap 'echo sealed; exit' TERM; touch {tmp_path}/up; while :; do sleep 0.05; done"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}

    with subprocess.Popen([*command, "sh", "-c", slow], **pipes) as working:
        wait_until((tmp_path / "up").exists, 30, "the collector to start")
        working.terminate()
        assert working.communicate()[0] == "sealed\n"
    with subprocess.Popen([*command, "not-installed"], **pipes) as broken:
        assert any("Not recording" in line for line in broken.stderr)
        assert broken.poll() is None
        os.killpg(broken.pid, signal.SIGKILL)


_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
_CHAIN = "a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(100))
_REFUSED = {
    "domino": (
        cluster().replace("ray.io/v1", "distributed-compute.dominodatalab.com/v1alpha1"),
        "docs/kubernetes.md",
    ),
    "empty": ("", "holds no KubeRay"),
    "job-on-a-cluster": ("{apiVersion: ray.io/v1, kind: RayJob, spec: {}}", "Inject the RayCluster"),
    "broken": ("kind: Pod\n---\na: 1\n b: [\n", "line 4: this is not valid YAML"),
    "helm": ("image: {{ .Values.image }}\n", "helm template"),
    "binary": (b"\x1f\x8b\x08\xff\xfe", "not text"),
    "twice": ("a: 1\na: 2\n", "line 2: the key 'a' is given twice"),
    "shape": (cluster({"env": "A=1"}), "RayCluster ml: headGroupSpec: `env` must be a list"),
    "patch": ("{apiVersion: ray.io/v1, kind: RayCluster}", "not a patch"),
    "unknown-temp-dir": (cluster(params={"temp-dir": "$HOME/ray"}), "--temp-dir"),
    "alias-bomb": (_BOMB, "too much to read"),
    "text-bomb": (f"a: &a {'x' * 9999}\nb: [{'*a,' * 999}]", "too much to read"),
    "loop": ("a: &a [*a]", "names no anchor"),
    "deep": ("- " * 100_000, "nested more than"),
    "deep-by-alias": (_CHAIN, "nested more than"),
    "long": (b"a: " + b"x" * (3 << 20), "too much to read"),
    "many": ("---\n" * 20_000, "over 10,000 documents"),
}


@pytest.mark.parametrize("case", _REFUSED)
def test_what_cannot_be_injected_is_refused_with_the_reason(case):
    content, reason = _REFUSED[case]

    result = run(content)

    assert (result.exit_code, result.stdout) == (1, "")
    assert reason in result.stderr


@pytest.mark.parametrize(
    ("options", "status", "reason"),
    [
        (["/dev/zero"], 1, "larger than 16 MiB"),
        (["--archive", "/tmp/ray/archive"], 1, "would go with the pod"),
        (["--archive", "logs"], 2, "absolute path"),
        (["--archive", "s3://key:secret@logs"], 2, "nothing more"),
        ([*BUCKET, "--claim", "logs"], 2, "either"),
        (["--env", "AWS_REGION"], 2, "NAME=VALUE"),
    ],
)
def test_bad_options_are_refused(options, status, reason):
    result = run(cluster(), *options)

    assert (result.exit_code, result.stdout) == (status, "")
    assert reason in result.stderr


@pytest.mark.parametrize(
    ("temp_dir", "is_refused"),
    [("/app", True), ("/app/src", True), ("/app/tmp", False), ("/app/src/tmp/ray", True)],
)
def test_no_volume_is_added_over_the_working_dir(temp_dir, is_refused):
    result = run(cluster({"workingDir": "/app/src"}, params={"temp-dir": temp_dir}))

    assert ("Mount a volume of your own" in result.stderr) is is_refused


def test_only_a_collector_that_trims_may_write_to_rays_logs():
    def logs_and_options(*options):
        container = collector(next(pods(injected(SAMPLE, *options))))
        (mount,) = (one for one in container["volumeMounts"] if one["mountPath"].startswith("/tmp"))
        return mount.get("readOnly", False), container["args"][4:]

    assert logs_and_options("--expire-after=1h") == (True, ["--expire-after=3600s"])
    assert logs_and_options("--trim-local") == (False, ["--trim-after=86400s", "--trim-above=1000000000B"])
