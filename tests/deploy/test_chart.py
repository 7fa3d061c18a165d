"""The Helm chart, rendered by Helm and judged by a Kubernetes API server.

tests/cluster/test_jobs.py runs what it renders.
"""

import base64
import copy
import json
import shlex
import socket
import tomllib
from collections import Counter
from importlib.metadata import version

import pytest
import yaml

from quadtone.api.config import KEYS
from quadtone.client.batch.prompts import read_prompts
from quadtone.cluster.placement import lay_out, shortfall
from quadtone.protos.transport import listen
from support.chart import (
    CHART,
    DEPLOY,
    EXAMPLES,
    Release,
    config_of,
    container,
    helm,
    plain_environment,
    pods,
)

MODELS = sorted(path.stem for path in EXAMPLES.glob("*.yaml") if path.stem != "batch")
EVERYTHING = {
    "image": {
        "repository": "example.invalid/quadtone",
        "tag": "1",
        "pullSecrets": [{"name": "pull"}],
    },
    "config": {"max_replicas": 4},
    "stages": {"denoise": {"replicas": 2}},
    "secrets": {
        "apiToken": "api",
        "keys": "keys",
        "hubToken": "hub",
        "tls": "tls",
        "rayToken": "ray",
        "storage": "cloud",
    },
    "modelCache": {"size": "1Ti", "storageClass": "fast"},
    "state": {"size": "10Gi"},
    "metrics": {"annotations": True, "dashboard": True},
    "service": {"type": "LoadBalancer", "port": 443, "httpPort": 8443, "annotations": {"a": "b"}},
    "workers": {
        "gpuResource": "amd.com/gpu",
        "nodeSelector": {"pool": "gpu"},
        "tolerations": [{"key": "gpu", "operator": "Exists"}],
    },
    "env": [{"name": "NCCL_DEBUG", "value": "WARN"}],
    "podAnnotations": {"team": "art"},
    "podLabels": {"team": "art"},
    "serviceAccountName": "quadtone",
}


@pytest.mark.parametrize("mode", [(), ("batch",)], ids=["serve", "batch"])
@pytest.mark.parametrize("example", [*MODELS, None])
def test_the_api_server_accepts_each_release_and_its_pods_as_restricted(kubernetes, example, mode):
    release = Release(example, *mode) if example else Release(*mode, **EVERYTHING)
    assert kubernetes.refusal(release.objects + pods(release)) == ""


def test_the_api_server_would_notice_a_typo_a_bad_name_or_root(kubernetes):
    release = Release()
    named, rooted = copy.deepcopy(pods(release))
    named["spec"]["containers"][0]["name"] = "Not_A_Name"
    rooted["spec"]["securityContext"]["runAsUser"] = 0
    container(release.head)["readynessProbe"] = {}
    refusal = kubernetes.refusal([*release.all("RayCluster"), named, rooted])
    assert all(fault in refusal for fault in ("readynessProbe", "Not_A_Name", "runAsUser=0")), (
        refusal
    )


@pytest.mark.parametrize(
    ("example", "values", "gpus_by_pod"),
    [
        ("cpu-demo", {}, [0]),
        ("flux-svdquant", {}, [1]),
        ("wan22-fp8-tp4", {}, [4]),
        (
            "wan22-fp8-tp4",
            {"stages": {"denoise": {"tp": 2, "sp": 2, "cfg_parallel": True}, "decode": {"tp": 8}}},
            [8],
        ),
        ("minimax-h3", {}, [2, 4, 1]),
        ("minimax-h3", {"stages": {"denoise": {"sp": 2}, "decode": {"tp": 4}}}, [2, 8, 4]),
        (
            "minimax-h3",
            {"stages": {"denoise": {"replicas": 2}, "decode": {"replicas": 2}}},
            [2, 4, 4, 1, 1],
        ),
        (
            "wan22-fp8-tp4",
            {"stages": {"encode": {"tp": 4, "replicas": 2}, "denoise": {"replicas": 3}}},
            [4, 4, 4],
        ),
    ],
)
def test_placement_fits_the_worker_groups_exactly(tmp_path, example, values, gpus_by_pod):
    release = Release(example, **values)
    config = config_of(release, tmp_path)
    groups = [group for group in release.workers for _ in range(group["replicas"])]
    nodes = [
        {name: int(group["rayStartParams"][f"num-{name.lower()}s"]) for name in ("CPU", "GPU")}
        | {f"{label}={value}": 1 for label, value in group["labels"].items()}
        for group in groups
    ]
    assert [node["GPU"] for node in nodes] == gpus_by_pod
    assert [
        int(container(group)["resources"]["limits"].get("nvidia.com/gpu", 0)) for group in groups
    ] == gpus_by_pod
    assert all(
        group["minReplicas"] == group["replicas"] == group["maxReplicas"] for group in groups
    )
    assert release.head["rayStartParams"]["num-cpus"] == "0"

    layout = lay_out(config.pools(), sum(gpus_by_pod) if config.device == "cuda" else None)
    assert shortfall(layout, nodes) is None
    if config.device == "cuda":
        # Each tensor-parallel group has one pod to itself, and no GPU is idle.
        assert sorted(len(group.bundles) for group in layout.groups.values()) == sorted(gpus_by_pod)
        before_any_pod = lay_out(config.pools(), 0)
        assert (before_any_pod.groups, before_any_pod.replicas) == (layout.groups, layout.replicas)


@pytest.mark.parametrize("layout", ["shared", "separate"])
def test_on_cpus_a_pod_has_room_for_one_denoiser(tmp_path, layout):
    """Or all of them would take the first pod to arrive."""
    release = Release("cpu-demo", workers={"layout": layout})
    [room] = [
        int(one["rayStartParams"]["num-cpus"])
        for one in release.workers
        if one["groupName"] == "denoise"
    ]
    denoiser = config_of(release, tmp_path).stages.denoise
    assert room // (denoiser.cpus * denoiser.mesh.size) == 1


@pytest.mark.parametrize("example", sorted(set(MODELS) - {"cpu-demo"}))
def test_workers_that_download_to_their_own_disk_ask_for_it(example):
    def asking(release):
        return {
            "ephemeral-storage" in container(group)["resources"]["requests"]
            for group in release.workers
        }

    release = Release(example)
    claims = [claim["metadata"]["name"] for claim in release.all("PersistentVolumeClaim")]
    assert (asking(release), claims) == ({True}, ["heron-state"])
    assert asking(Release(example, modelCache={"existingClaim": "models"})) == {False}


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="this machine has no IPv6")
def test_the_gateways_http_ports_take_both_kinds_of_address(tmp_path):
    with listen(config_of(Release(), tmp_path).host, 0) as listener:
        assert listener.family == socket.AF_INET6
        assert not listener.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY)
        socket.create_connection(("127.0.0.1", listener.getsockname()[1])).close()


@pytest.mark.parametrize(("encoders", "decoders", "most"), [(4, 2, 1), (8, 8, 2)])
def test_encoders_and_vaes_spread_over_the_denoisers_gpus(tmp_path, encoders, decoders, most):
    stages = {
        "encode": {"replicas": encoders},
        "denoise": {"replicas": 8},
        "decode": {"replicas": decoders},
    }
    layout = lay_out(config_of(Release(stages=stages), tmp_path).pools(), 8)
    assert layout.total("GPU") == 8
    assert (
        max(Counter(one.group for one in layout.replicas if one.stage != "denoise").values())
        == most
    )


def test_the_service_and_the_probes_aim_at_the_gateways_ports(tmp_path):
    release = Release(metrics={"podMonitor": True, "podMonitorLabels": {"release": "prometheus"}})
    config, head, service = (
        config_of(release, tmp_path),
        container(release.head),
        release.spec("Service"),
    )
    ports = {port["name"]: port["containerPort"] for port in head["ports"]}
    assert (config.host, config.port) == ("0.0.0.0", ports[service["ports"][0]["targetPort"]])
    assert ports[head["readinessProbe"]["httpGet"]["port"]] == config.metrics_port
    monitor = release.spec("PodMonitor")
    assert ports[monitor["podMetricsEndpoints"][0]["port"]] == config.metrics_port
    assert release.all("PodMonitor")[0]["metadata"]["labels"]["release"] == "prometheus"
    for selector in (service["selector"], monitor["selector"]["matchLabels"]):
        assert [
            one["metadata"]["labels"].items() >= selector.items() for one in release.templates()
        ] == [True, False]


def test_the_http_port_and_the_state_reach_the_gateway(tmp_path):
    release = Release(**EVERYTHING)
    config, head = config_of(release, tmp_path), container(release.head)
    ports = {port["name"]: port["containerPort"] for port in head["ports"]}
    assert {one["port"]: ports[one["targetPort"]] for one in release.spec("Service")["ports"]}[
        8443
    ] == config.http_port
    assert {"name": "state", "mountPath": str(config.state_dir)} in head["volumeMounts"]
    claim = {"name": "state", "persistentVolumeClaim": {"claimName": "heron-state"}}
    assert [claim in pod["spec"]["volumes"] for pod in release.templates()] == [True, False]
    assert "heron-state" in [
        one["metadata"]["name"] for one in release.all("PersistentVolumeClaim")
    ]
    assert config_of(Release(), tmp_path).http_port is None


def test_the_state_is_on_a_volume_by_default(tmp_path):
    release = Release()
    config = config_of(release, tmp_path)
    assert config.state_outlives_server
    assert release.spec("PersistentVolumeClaim")["resources"]["requests"] == {"storage": "10Gi"}
    assert config.job_storage_mib < 10 << 10


@pytest.mark.parametrize("state", [{"size": ""}, None], ids=["turned off", "absent"])
def test_with_no_volume_the_server_is_told_that_nothing_is_kept(state, tmp_path):
    release = Release(state=state)
    config = config_of(release, tmp_path)
    assert (config.keep_state, config.state_dir) == (False, None)
    assert release.all("PersistentVolumeClaim") == []


def test_no_probe_waits_for_what_waits_for_it():
    def waiting_for_quadtone(release):
        return [
            (container(group)["name"], probe)
            for group in (release.head, *release.workers)
            for probe in ("startupProbe", "livenessProbe", "readinessProbe")
            if container(group)[probe]["httpGet"]["path"] != "/api/healthz"
        ]

    serving = Release()
    assert waiting_for_quadtone(serving) == [("head", "readinessProbe")]
    assert serving.head["headService"]["spec"]["publishNotReadyAddresses"]
    assert waiting_for_quadtone(Release("batch")) == []


def test_workers_outlast_the_drain_and_pods_outlast_both():
    release = Release(config={"drain_timeout": 900})
    for group in (release.head, *release.workers):
        ray_waits = int(plain_environment(group)["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
        assert 900 < ray_waits < group["template"]["spec"]["terminationGracePeriodSeconds"]


@pytest.mark.parametrize("mode", [(), ("batch",)], ids=["serve", "batch"])
def test_the_head_has_the_file_that_stops_rays_metadata_probe(mode):
    release = Release(*mode, config={"max_replicas": 2})
    for one in (container(release.head), release.cluster["autoscalerOptions"]):
        environment = {item["name"]: item.get("value") for item in one["env"]}
        mount = {mount["mountPath"]: mount for mount in one["volumeMounts"]}[
            f"{environment['HOME']}/ray_bootstrap_config.yaml"
        ]
        assert yaml.safe_load(release.files[mount["subPath"]]) == {}
        assert environment["RAY_USAGE_STATS_ENABLED"] == "0"


@pytest.mark.parametrize("mode", [(), ("batch",)], ids=["serve", "batch"])
def test_only_the_head_has_the_signing_key(mode, tmp_path):
    release = Release(*mode, secrets={"signing": "c2pa"})
    mounts = {one["name"]: one["mountPath"] for one in container(release.head)["volumeMounts"]}
    config = config_of(release, tmp_path)
    assert str(config.sign_cert) == f"{mounts['signing']}/tls.crt"
    assert str(config.sign_key) == f"{mounts['signing']}/tls.key"
    volume = {"name": "signing", "secret": {"secretName": "c2pa"}}
    assert volume in release.head["template"]["spec"]["volumes"]
    assert not any(volume in group["template"]["spec"]["volumes"] for group in release.workers)


def test_secrets_reach_the_pods_that_need_them(tmp_path):
    def secrets(group):
        references = (item for item in container(group)["env"] if "valueFrom" in item)
        return {item["name"]: item["valueFrom"]["secretKeyRef"]["name"] for item in references}

    release = Release(**EVERYTHING)
    assert secrets(release.head) == {"HF_TOKEN": "hub", "QUADTONE_TOKEN": "api"}
    assert secrets(release.workers[0]) == {"HF_TOKEN": "hub"}
    assert release.cluster["authOptions"] == {"mode": "token", "secretName": "ray"}
    assert release.all("Secret") == []
    mounts = {
        mount["name"]: mount["mountPath"] for mount in container(release.head)["volumeMounts"]
    }
    assert str(config_of(release, tmp_path).tls_key) == f"{mounts['tls']}/tls.key"
    assert str(config_of(release, tmp_path).keys_file) == f"{mounts['keys']}/keys.yaml"
    keys = {"name": "keys", "secret": {"secretName": "keys"}}
    assert [keys in pod["spec"]["volumes"] for pod in release.templates()] == [True, False]
    assert not any(
        "subPath" in one for one in container(release.head)["volumeMounts"] if one["name"] == "keys"
    )

    release = Release()
    assert secrets(release.head) == {"QUADTONE_TOKEN": release.all("Secret")[0]["metadata"]["name"]}
    assert release.cluster["authOptions"] == {"mode": "token"}


def test_only_the_gateway_has_the_secret_that_signs_callbacks(tmp_path):
    allow = ["https://app.example.com/hooks/"]
    release = Release(config={"callbacks": {"allow": allow}}, secrets={"callbacks": "hooks"})
    mounts = {
        mount["name"]: mount["mountPath"] for mount in container(release.head)["volumeMounts"]
    }
    callbacks = config_of(release, tmp_path).callbacks
    assert list(callbacks.allow) == allow
    assert str(callbacks.secret_file) == f"{mounts['callbacks']}/secret"
    volume = {"name": "callbacks", "secret": {"secretName": "hooks"}}
    assert [volume in pod["spec"]["volumes"] for pod in release.templates()] == [True, False]


@pytest.mark.parametrize(
    ("examples", "values", "ports"),
    [
        ([], {}, {9051}),
        ([], {"metrics": {"annotations": True}}, {9051, 9090}),
        ([], {"service": {"httpPort": 80}}, {9051, 9080}),
        ([], {"networkPolicy": {"clients": []}}, set()),
        (["batch"], {}, {8265}),
    ],
)
def test_outsiders_reach_only_the_ports_meant_for_them(examples, values, ports):
    release = Release(*examples, **values)
    policy = release.spec("NetworkPolicy")
    own, *others = policy["ingress"]
    assert own == {"from": [{"podSelector": policy["podSelector"]}]}
    selector = policy["podSelector"]["matchLabels"]
    assert all(one["metadata"]["labels"].items() >= selector.items() for one in release.templates())
    assert {port["port"] for rule in others for port in rule["ports"]} == ports
    assert all(rule["from"] for rule in others)


def test_a_batch_gets_its_prompts_its_flags_and_a_volume_that_outlives_it(tmp_path):
    flags = ["--negative-prompt", "(blurred: 1.2),  a 5\" cat's\npaw; *", "--negative-prompt", ""]
    release = Release("batch", batch={"args": flags})
    words = shlex.split(release.job["entrypoint"])
    assert words[:5] == ["quadtone", "batch", "/etc/quadtone/prompts.csv", "--out", "/data/out"]
    assert words[-4:] == flags
    (tmp_path / "prompts.csv").write_bytes(
        base64.b64decode(release.all("ConfigMap")[0]["binaryData"]["prompts.csv"])
    )
    assert [row.options for row in read_prompts(tmp_path / "prompts.csv")] == [
        {"seed": 1},
        {"seed": 2},
        {},
    ]
    [claim] = release.all("PersistentVolumeClaim")
    assert claim["metadata"]["annotations"] == {"helm.sh/resource-policy": "keep"}

    release = Release(
        mode="batch", batch={"promptsFile": "in/p.tsv", "data": {"existingClaim": "mine"}}
    )
    assert "/data/in/p.tsv" in release.job["entrypoint"]
    volumes = release.head["template"]["spec"]["volumes"]
    assert {"name": "data", "persistentVolumeClaim": {"claimName": "mine"}} in volumes
    assert release.all("PersistentVolumeClaim") == []


def test_a_batch_in_a_bucket_has_no_volume():
    batch = {"promptsFile": "s3://in/p.csv", "out": "gs://out/day=1"}
    release = Release(mode="batch", batch=batch, secrets={"storage": "cloud"})
    words = shlex.split(release.job["entrypoint"])
    assert words[:5] == ["quadtone", "batch", "s3://in/p.csv", "--out", "gs://out/day=1"]
    assert release.all("PersistentVolumeClaim") == []
    assert "persistentVolumeClaim" not in json.dumps(release.job)
    assert "/data" not in json.dumps(release.job)
    assert container(release.head)["envFrom"] == [{"secretRef": {"name": "cloud"}}]


def test_only_a_servers_head_gets_the_buckets_credentials():
    labels = {"azure.workload.identity/use": "true"}
    release = Release(config={"results": "az://b"}, secrets={"storage": "cloud"}, podLabels=labels)
    assert container(release.head)["envFrom"] == [{"secretRef": {"name": "cloud"}}]
    assert "envFrom" not in container(release.workers[0])
    assert release.head["template"]["metadata"]["labels"].items() >= labels.items()


def test_a_prompt_file_reaches_the_batch_byte_for_byte(tmp_path):
    (path := tmp_path / "p.csv").write_bytes("prompt\r\ncafé\r\n".encode("cp1252"))
    result = helm(
        "template", "heron", CHART, f"--set-file=batch.prompts={path}", examples=["batch"]
    )
    assert base64.b64encode(path.read_bytes()).decode() in result.stdout


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (
            {"mode": "batch", "batch": {"promptsFile": "s3://b/p.txt", "prompts": "a"}},
            "batch.prompts must be empty",
        ),
        ({"ray": {"objectStore": "1Gi"}}, "must be smaller than head.sharedMemory (512Mi)"),
        (
            {"workers": {"sharedMemory": "128Mi"}},
            "must be smaller than workers.sharedMemory (128Mi)",
        ),
        ({"workers": {"sharedMemory": "64Gi"}}, "must be smaller than the pod's memory"),
        ({"stages": {"encode": {"tp": 2}}}, "set workers.layout=separate"),
        ({"config": {"tp": 2}}, "config.tp is set by the chart"),
        ({"config": {"port": 1}}, "config.port is set by the chart"),
        ({"config": {"quantisation": "fp8"}}, "quantisation"),
        ({"config": {"callbacks": {"allow": ["https://a.test"]}}}, "needs secrets.callbacks"),
        ({"config": {"keys_file": "/keys"}}, "config.keys_file is set by the chart"),
        (
            {"config": {"max_replicas": 2}, "stages": {"denoise": {"replicas": 3}}},
            "max_replicas is below",
        ),
        ({"config": {"max_replicas": "many"}}, "max_replicas"),
        ({"metrics": {"alerts": True}}, "metrics.alerts needs metrics.podMonitor"),
        ({"modelCache": {"perPod": "50 GB"}}, "perPod"),
        ({"state": {"perPod": "1Gi"}}, "perPod"),
        ({"mode": "batch"}, "a batch needs prompts"),
        ({"stages": {"denoise": {"replica": 2}}}, "replica"),
        ({"stages": {"decode": {"tp": 2}}}, "decode"),
        ({"stages": {"encode": {"sp": 2}}}, "encode"),
        ({"config": {"sp": 2}}, "config.sp"),
        ({"head": {"memory": "6 GB"}}, "memory"),
        ({"batch": {"args": ["$(id)"]}}, "args"),
    ],
)
def test_values_that_cannot_work_are_refused(values, message):
    result = helm("template", "heron", CHART, values=values)
    assert result.returncode != 0
    assert message in result.stderr


def test_the_chart_and_the_image_follow_the_project():
    project = tomllib.loads((DEPLOY.parent / "pyproject.toml").read_text())
    assert (
        yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"]
        == project["project"]["version"]
    )
    assert yaml.safe_load((CHART / "values.yaml").read_text())["ray"]["version"] == version("ray")
    schema = json.loads((CHART / "values.schema.json").read_text())
    assert set(schema["properties"]["config"]["propertyNames"]["enum"]) == set(KEYS[0])
    in_context = {
        line[1:]
        for line in (DEPLOY.parent / ".dockerignore").read_text().splitlines()
        if line[:1] == "!"
    }
    assert in_context >= {
        *project["tool"]["setuptools"]["package-dir"].values(),
        project["project"]["readme"],
    }
