import json
import os
import re
import shutil
import ssl
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

import pytest
import yaml

import tpuobs
from support.processes import (
    ROOT,
    Page,
    SidecarProcess,
    eventually,
    fetch,
    finish,
    free_port,
    program,
    start,
    start_script,
)

EXPORTERS = ROOT / "exporters"
WORKLOADS = ("job", "jobset", "raycluster")
INSTALL = "micromamba create -p .tools/k8s -c conda-forge kubernetes-server kubernetes-client etcd"


def built(name):
    command = [program("kubectl", INSTALL), "kustomize", EXPORTERS / "kubernetes" / name]
    return list(yaml.safe_load_all(subprocess.check_output(command)))


def pod_templates(value):
    if isinstance(value, dict) and "containers" in value.get("spec", {}):
        return [value]
    children = (
        value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    )
    return [template for child in children for template in pod_templates(child)]


@pytest.fixture
def apply(tmp_path):
    """Asks a real kube-apiserver whether it would take an object, under PodSecurity restricted."""
    etcd, peer, port = (
        f"http://127.0.0.1:{free_port()}",
        f"http://127.0.0.1:{free_port()}",
        free_port(),
    )
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "cwd": tmp_path}
    finish(
        start(
            program("openssl", "apt-get install openssl"),
            "genrsa",
            "-out",
            "key",
            2048,
            cwd=tmp_path,
        )
    )
    (tmp_path / "tokens").write_text("secret,admin,1,system:masters\n")
    urls = (
        f"--listen-client-urls={etcd}",
        f"--advertise-client-urls={etcd}",
        f"--listen-peer-urls={peer}",
    )
    start(program("etcd", INSTALL), *urls, **quiet)
    flags = f"""--etcd-servers={etcd} --secure-port={port} --cert-dir=. --token-auth-file=tokens
        --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none
        --service-account-key-file=key --service-account-signing-key-file=key
        --service-account-issuer=https://localhost --service-cluster-ip-range=10.0.0.0/24
        --authorization-mode=RBAC --disable-admission-plugins=ServiceAccount"""
    start(program("kube-apiserver", INSTALL), *flags.split(), **quiet)
    server, certificate = f"https://127.0.0.1:{port}", tmp_path / "apiserver.crt"
    ready = urllib.request.Request(f"{server}/readyz", headers={"Authorization": "Bearer secret"})
    eventually(lambda: fetch(ready, context=ssl.create_default_context(cafile=certificate)))
    kubectl = [
        program("kubectl", INSTALL),
        "-s",
        server,
        f"--certificate-authority={certificate}",
        "--token=secret",
    ]

    def run(*arguments, text=None):
        return subprocess.run([*kubectl, *arguments], input=text, text=True, capture_output=True)

    labels = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")]
    eventually(lambda: run("label", "namespace", "default", *labels).returncode == 0)
    return lambda item: run(
        "apply", "--dry-run=server", "--warnings-as-errors", "-f-", text=json.dumps(item)
    )


def test_a_real_api_server_accepts_every_pod_under_restricted(apply):
    objects = [item for name in WORKLOADS for item in built(name)]
    pods = [
        {"apiVersion": "v1", "kind": "Pod", "spec": template["spec"], "metadata": {"name": "pod"}}
        for template in pod_templates(objects)
    ]
    assert len(pods) == 4
    for item in pods + [item for item in built("job") if item["apiVersion"] in ("v1", "batch/v1")]:
        assert (answer := apply(item)).returncode == 0, answer.stderr
    pods[0]["spec"]["hostNetwork"] = True
    assert "PodSecurity" in apply(pods[0]).stderr


def test_every_workload_has_the_same_native_sidecar_and_the_monitors_select_it():
    templates = [
        t for name in WORKLOADS for t in pod_templates(built(name)) if "initContainers" in t["spec"]
    ]
    (sidecar,) = templates[0]["spec"]["initContainers"]
    assert [template["spec"]["initContainers"] for template in templates] == [[sidecar]] * 3
    assert (sidecar["restartPolicy"], sidecar["image"]) == (
        "Always",
        f"tpuobs-sidecar:{tpuobs.__version__}",
    )
    for name, endpoints in (
        ("pod-monitoring", "endpoints"),
        ("pod-monitor", "podMetricsEndpoints"),
    ):
        spec = built(name)[0]["spec"]
        assert spec[endpoints][0]["port"] == sidecar["ports"][0]["name"]
        assert all(spec["selector"]["matchLabels"] == t["metadata"]["labels"] for t in templates)


def as_user(uid):
    """A prefix that runs a command as that user, who may read but not write root's files."""
    if (
        os.geteuid()
        or not shutil.which("setpriv")
        or "4294967295" not in Path("/proc/self/uid_map").read_text()
    ):
        return []
    keep = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    return ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups", *keep]


def test_the_manifests_sidecar_sees_its_trainer_as_another_user():
    objects = built("job")
    (template,) = pod_templates(objects)
    settings = next(item["data"] for item in objects if item["kind"] == "ConfigMap")
    (sidecar,), (trainer,) = template["spec"]["initContainers"], template["spec"]["containers"]
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as root:

        def launch(container, *command):
            variables = dict(settings)
            for entry in container["env"]:  # every field of the downward API is loopback here
                value = re.sub(
                    r"\$\((\w+)\)", lambda m: variables[m[1]], entry.get("value", "127.0.0.1")
                )
                variables[entry["name"]] = root + value if value.startswith("/") else value
            for mount in container["volumeMounts"]:
                os.makedirs(root + mount["mountPath"], exist_ok=True)
                os.chmod(root + mount["mountPath"], 0o777)
            user = as_user(container["securityContext"]["runAsUser"])
            return start(*user, sys.executable, "-B", *command, env=variables)

        os.chmod(root, 0o755)
        running = launch(sidecar, "-m", "tpuobs", *sidecar["args"])
        launch(
            trainer,
            "-c",
            "import time, tpuobs; tpuobs.run('pod').log({'loss': 4}); time.sleep(600)",
        )
        url = f"http://127.0.0.1:{sidecar['ports'][0]['containerPort']}/metrics"
        assert eventually(lambda: Page(fetch(url)).value("run_loss")) == 4
        folder = f"{root}/var/lib/tpuobs"
        eventually(lambda: tpuobs.load("pod", folder).series("host/memory_used_bytes"))
        assert tpuobs.load("pod", folder).status == "running"
        running.terminate()
        finish(running)


def test_in_a_pod_sigterm_waits_for_the_scrape_that_shows_how_the_run_ended():
    sidecar = SidecarProcess(env={"KUBERNETES_SERVICE_HOST": "127.0.0.1"})
    trainer = start_script("run = tpuobs.run(); sys.stdin.read()", stdin=subprocess.PIPE)
    sidecar.page_where(lambda page: page.matching("run_status", status="running"))
    finish(trainer)
    sidecar.process.terminate()
    assert next(line for line in sidecar.process.stderr if "last scrape" in line)
    assert sidecar.page().matching("run_status", status="finished")
    finish(sidecar.process)


def test_the_systemd_unit_verifies_and_the_start_up_script_parses():
    analyze = program("systemd-analyze", "apt-get install systemd")
    verified = finish(start(analyze, "verify", EXPORTERS / "systemd/tpuobs-sidecar.service"))
    assert "tpuobs" not in verified.stderr
    finish(start("bash", "-n", EXPORTERS / "systemd/startup.sh"))


def test_compose_mounts_files_that_exist_where_they_are_looked_for():
    services = yaml.safe_load((EXPORTERS / "compose.yaml").read_text())["services"]
    mounts = [volume.split(":") for service in services.values() for volume in service["volumes"]]
    local = {
        inside: EXPORTERS / outside for outside, inside, *_ in mounts if outside.startswith(".")
    }
    assert all(path.is_dir() for path in local.values())
    provider = yaml.safe_load((ROOT / "grafana/provisioning/dashboards/tpuobs.yaml").read_text())
    assert (local[provider["providers"][0]["options"]["path"]] / "fleet.json").exists()
