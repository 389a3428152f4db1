"""The image, Compose and Kubernetes files, checked without a container engine or a cluster."""

import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path
from urllib.parse import urlsplit

import jsonschema
import kubernetes_validate
import pytest
import typer
import yaml

from benchmarks.scaling import SHAPES
from benchmarks.tools import CHECKOUT
from cluster.errors import InputError
from cluster.fleet import DISK, Resources, node_types
from cluster.sizes import parse_size
from jobs import dry_run, load_recipe
from jobs.cli import app
from jobs.recipes.nightly import load_nightly
from tests.conftest import required_tool
from tests.support.models import hollow_model
from tests.support.servers import free_ports

INFRA = CHECKOUT / "infra"
PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
DOCKERFILE = (INFRA / "Dockerfile").read_text()
CLUSTER = yaml.safe_load((INFRA / "kubernetes/cluster.yaml").read_text())
CONFIG_MAP, CRON_JOB = yaml.safe_load_all((INFRA / "kubernetes/nightly.yaml").read_text())
HEAD, WORKERS = CLUSTER["spec"]["headGroupSpec"], CLUSTER["spec"]["workerGroupSpecs"]
CRON_POD = CRON_JOB["spec"]["jobTemplate"]["spec"]["template"]["spec"]
(SUBMITTER,) = CRON_POD["containers"]
SECRETS = {"RAY_AUTH_TOKEN": "token", "AWS_ACCESS_KEY_ID": "key", "AWS_SECRET_ACCESS_KEY": "secret"}
COMPOSE, COMPOSE_GPU = INFRA / "compose/compose.yaml", INFRA / "compose/compose.gpu.yaml"


def planted(document, right, wrong):
    assert right in json.dumps(document)
    return json.loads(json.dumps(document).replace(right, wrong))


def container(group):
    return group["template"]["spec"]["containers"][0]


def environment(group):
    return {entry["name"]: entry["value"] for entry in container(group)["env"]}


def infra_text():
    return "\n".join(path.read_text() for path in INFRA.rglob("*") if path.is_file())


def pod_template(group):
    return {
        "apiVersion": "v1",
        "kind": "PodTemplate",
        "metadata": {"name": "t"},
        "template": group["template"],
    }


@pytest.mark.parametrize(
    ("document", "field"),
    [
        (CONFIG_MAP, '"data"'),
        (CRON_JOB, '"concurrencyPolicy"'),
        *((pod_template(group), '"envFrom"') for group in (HEAD, *WORKERS)),
    ],
)
def test_built_in_kinds_fit_the_kubernetes_schemas(document, field):
    kubernetes_validate.validate(document, "1.37", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError, match="misspelt"):
        kubernetes_validate.validate(planted(document, field, '"misspelt"'), "1.37", strict=True)


def closed(schema):
    """A CRD lets unknown fields through, for the API server to drop."""
    if not isinstance(schema, dict):
        return schema
    schema = {key: closed(value) for key, value in schema.items()}
    if schema.get("type") == "object" and "properties" in schema:
        schema["additionalProperties"] = schema.get("x-kubernetes-preserve-unknown-fields", False)
    return schema


def test_the_cluster_fits_kuberays_crd():
    if not (folder := os.environ.get("QUANTFLEET_KUBERAY_CRDS")):
        pytest.skip("set QUANTFLEET_KUBERAY_CRDS to a folder that holds KubeRay's RayCluster CRD")
    (path,) = Path(folder).glob("*rayclusters.yaml")
    crd = yaml.load(path.read_text(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))["spec"]
    (version,) = [v for v in crd["versions"] if f"{crd['group']}/{v['name']}" == CLUSTER["apiVersion"]]
    validator = jsonschema.Draft4Validator(closed(version["schema"]["openAPIV3Schema"]))
    assert CLUSTER["kind"] == crd["names"]["kind"]
    validator.validate(CLUSTER)
    for field in ("secretName", "idleTimeoutSeconds", "tolerations"):
        with pytest.raises(jsonschema.ValidationError, match="misspelt"):
            validator.validate(planted(CLUSTER, field, "misspelt"))


def test_the_cluster_keeps_the_operators_rules():
    spec = CLUSTER["spec"]
    assert re.fullmatch(r"[a-z]([-a-z0-9]{0,51}[a-z0-9])?", CLUSTER["metadata"]["name"])
    assert spec["authOptions"]["mode"] == "token"
    assert [int(part) for part in spec["rayVersion"].split(".")] >= [2, 52]
    assert len({group["groupName"] for group in WORKERS}) == len(WORKERS)
    assert all(g["minReplicas"] <= g["replicas"] <= g["maxReplicas"] for g in WORKERS)
    assert spec["autoscalerOptions"]["version"] == "v2"
    assert {group["template"]["spec"]["restartPolicy"] for group in (HEAD, *WORKERS)} == {"Never"}


def test_the_head_asks_for_gpus_while_there_are_none():
    (gpus,) = [group for group in WORKERS if "nvidia.com/gpu" in container(group)["resources"]["limits"]]
    assert CLUSTER["spec"]["enableInTreeAutoscaling"]
    assert gpus["minReplicas"] == 0 < gpus["maxReplicas"]
    assert HEAD["rayStartParams"]["num-cpus"] == "0"
    assert environment(HEAD)["QUANTFLEET_DEVICE"] == "cuda"
    assert parse_size(environment(HEAD)["QUANTFLEET_GPU_MEMORY"]) > 10**9


@pytest.fixture
def as_on_the_head(monkeypatch):
    for name, value in environment(HEAD).items():
        monkeypatch.setenv(name, value)


def test_the_head_is_told_of_the_nodes_that_rays_autoscaler_would_add(as_on_the_head):
    # In a process of its own, because Ray reads its settings at import.
    code = (
        "import json, sys\n"
        "from ray.autoscaler._private.kuberay.autoscaling_config import _node_type_from_group_spec as read\n"
        "print(json.dumps([read(group, is_head=False) for group in json.load(sys.stdin)]))"
    )
    kinds = json.loads(
        subprocess.check_output([sys.executable, "-c", code], input=json.dumps(WORKERS).encode())
    )
    theirs = [Resources.of_ray(kind["resources"]) for kind in kinds for _ in range(kind["max_workers"])]
    assert list(node_types()) == theirs


def test_the_default_8b_safetensors_job_fits_and_a_70b_one_is_told_why_not(as_on_the_head, tmp_path):
    def warnings(name):
        recipe = load_recipe(model=str(hollow_model(tmp_path / name, SHAPES[name])), variants="W4A16")
        plan = dry_run(recipe, store=tmp_path / "store", address=f"http://127.0.0.1:{free_ports(1)[0]}")
        assert plan.estimate.gpus == 8
        return " ".join(plan.warnings)

    assert "No node can run" not in warnings("Llama 3.1 8B")
    assert "to write its own text" in warnings("Llama 3.3 70B")


@pytest.mark.parametrize("group", WORKERS, ids=lambda group: group["groupName"])
def test_a_workers_disk_holds_its_cache_and_what_it_offers_tasks(group):
    needed = parse_size(environment(group)["QUANTFLEET_CACHE_SIZE"]) + int(group["resources"][DISK]) * 10**9
    assert parse_size(container(group)["resources"]["limits"]["ephemeral-storage"] + "B") > needed


def parse_command(words):
    """Options by name, as the real command line reads them. Nothing runs."""
    program, *words = words
    assert program in PROJECT["project"]["scripts"]
    command = typer.main.get_command(app)
    while hasattr(command, "commands"):
        command = command.commands[words.pop(0)]
    return command.make_context(program, words).params


def test_the_cron_job_submits_to_this_cluster_and_waits():
    options = parse_command(SUBMITTER["command"])
    assert urlsplit(options["address"]).netloc == f"{CLUSTER['metadata']['name']}-head-svc:8265"
    assert not options["detach"] and not options["dry_run"]
    assert CRON_JOB["spec"]["concurrencyPolicy"] == "Forbid"
    assert len(CRON_JOB["metadata"]["name"]) <= 52
    token = {"name": CLUSTER["spec"]["authOptions"]["secretName"], "key": "auth_token"}
    assert {"name": "RAY_AUTH_TOKEN", "valueFrom": {"secretKeyRef": token}} in SUBMITTER["env"]
    objects = options["store"].replace("s3://", "arn:aws:s3:::") + "/*"
    assert objects in (INFRA / "s3/bucket-policy.json").read_text()
    with pytest.raises(Exception, match="No such option"):
        parse_command(planted(SUBMITTER["command"], "--address", "--adress"))


def test_the_mounted_nightly_file_loads(tmp_path):
    mounted = Path(parse_command(SUBMITTER["command"])["file"])
    (mount,) = [mount for mount in SUBMITTER["volumeMounts"] if mount["mountPath"] == str(mounted.parent)]
    assert {"name": mount["name"], "configMap": {"name": CONFIG_MAP["metadata"]["name"]}} in CRON_POD[
        "volumes"
    ]
    text, path = CONFIG_MAP["data"][mounted.name], tmp_path / mounted.name
    path.write_text(text)
    assert [len(recipe.variants) for recipe in load_nightly(str(path))] == [4, 4]
    path.write_text(text.replace("variants", "varients"))
    with pytest.raises(InputError, match="varients"):
        load_nightly(str(path))


def test_every_setting_is_one_that_the_code_reads():
    def settings(text):
        return set(re.findall(r"QUANTFLEET_[A-Z0-9_]+", text))

    packages = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    known = settings("\n".join(p.read_text() for name in packages for p in (CHECKOUT / name).rglob("*.py")))
    assert settings(infra_text()) <= known
    assert settings(infra_text().replace("NODE_TYPES", "NODE_TYPE")) - known == {"QUANTFLEET_NODE_TYPE"}


def test_versions_follow_the_projects():
    assert f"ray=={CLUSTER['spec']['rayVersion']}" in (CHECKOUT / "constraints.txt").read_text().split()
    assert set(re.findall(r"quantfleet:(\d+\.\S+)", infra_text())) == {PROJECT["project"]["version"]}


def test_the_build_context_holds_what_the_wheel_needs_and_no_more():
    rules = [line for line in (CHECKOUT / ".dockerignore").read_text().splitlines() if line[:1] != "#"]
    project, packages = PROJECT["project"], PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    needed = {"pyproject.toml", "constraints.txt", project["readme"], *project["license-files"]}
    needed.add("vllm-requirements.txt")
    assert rules[0] == "*"
    assert {rule[1:] for rule in rules if rule.startswith("!")} == needed | {
        p.split("/")[0] for p in packages
    }


def test_the_image_is_pinned_and_not_root_and_caches_where_it_may_write():
    assert all("--constraint" in line for line in DOCKERFILE.splitlines() if "pip install" in line)
    assert re.findall(r"^USER (.*)", DOCKERFILE, re.MULTILINE) == ["1000:1000"]
    (owned,) = re.findall(r"install --directory --owner quantfleet .* (\S+)", DOCKERFILE)
    for variable in ("NUMBA_CACHE_DIR", "TRITON_CACHE_DIR", "QUANTFLEET_CACHE"):
        assert f"{variable}={owned}/" in DOCKERFILE
    assert all(container(group)["volumeMounts"][0]["mountPath"] == owned for group in WORKERS)


def compose_config(*files, variables=SECRETS):
    command = [
        required_tool("docker-compose"),
        *(f"--file={file}" for file in files),
        "config",
        "--format=json",
    ]
    return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=60)


def compose_services(*files):
    run = compose_config(*files)
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout)["services"]


@pytest.mark.parametrize("files", [[COMPOSE], [COMPOSE, COMPOSE_GPU]], ids=["cpu", "gpu"])
def test_compose_publishes_on_loopback_only_and_gives_every_node_its_secrets(files):
    services = compose_services(*files)
    ports = {(port["host_ip"], port["target"]) for s in services.values() for port in s.get("ports", [])}
    assert ports == {("127.0.0.1", 8265), ("127.0.0.1", 8333)}
    assert all(services[node]["environment"].items() >= SECRETS.items() for node in ("head", "worker"))
    has_gpus = "reservations" in services["worker"]["deploy"]["resources"]
    assert has_gpus == (COMPOSE_GPU in files)
    assert services["head"]["environment"]["QUANTFLEET_DEVICE"] == ("cuda" if has_gpus else "cpu")
    build = services["head"]["build"]
    assert Path(build["context"], build["dockerfile"]).samefile(INFRA / "Dockerfile")


@pytest.mark.parametrize("missing", SECRETS)
def test_compose_has_no_default_secrets(missing):
    run = compose_config(COMPOSE, variables={name: SECRETS[name] for name in SECRETS if name != missing})
    assert run.returncode != 0 and missing in run.stderr


def test_compose_rejects_a_typo(tmp_path):
    (tmp_path / "compose.yaml").write_text(COMPOSE.read_text().replace("shm_size", "shm_sise"))
    run = compose_config(tmp_path / "compose.yaml")
    assert run.returncode != 0 and "shm_sise" in run.stderr


def flags(words):
    return {word.partition("=")[0] for word in words if word.startswith("-")}


def test_ray_start_has_every_flag():
    # In a process of its own, because Ray reads its settings at import.
    code = "from ray.scripts.scripts import start; print(*(o for p in start.params for o in p.opts))"
    known = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    services = yaml.safe_load(COMPOSE.read_text())["services"]
    used = flags(f"{services['head']['command']} {services['worker']['command']}".split())
    used |= {f"--{name}" for group in (HEAD, *WORKERS) for name in group["rayStartParams"]}
    assert (used | {"--num-cpu"}) - set(known.split()) == {"--num-cpu"}


def test_seaweedfs_has_every_flag():
    usage = subprocess.run([required_tool("weed"), "help", "server"], capture_output=True, text=True)
    known = set(re.findall(r"^\s+(-\S+)", usage.stdout + usage.stderr, re.MULTILINE))
    used = flags(yaml.safe_load(COMPOSE.read_text())["services"]["s3"]["command"])
    assert (used | {"-s3.bind"}) - known == {"-s3.bind"}
