"""Writes pods.json, which holds what JupyterHub's chart and KubeSpawner make of the recipe.

It needs helm, the unpacked chart, and the packages that the chart's hub image pins:

    helm pull jupyterhub --repo https://hub.jupyter.org/helm-chart/ --version 4.4.0 --untar --untardir /tmp/chart
    pip install jupyterhub==5.5.0 jupyterhub-kubespawner==7.0.0 kubernetes-asyncio==36.1.0 pycurl
    python tests/cluster/jupyterhub/make_pods.py /tmp/chart/jupyterhub deploy/examples/jupyterhub/values.yaml

The script itself needs no cluster and contacts no host.
"""

import argparse
import asyncio
import base64
import importlib
import json
import os
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest import mock

import yaml
from jupyterhub import orm
from jupyterhub.app import JupyterHub
from jupyterhub.objects import Server
from jupyterhub.user import User
from kubernetes_asyncio.client import ApiClient
from traitlets.config import Config, PyFileConfigLoader

Object = dict[str, Any]


def render(chart: Path, values: Path, folder: str) -> list[Object]:
    # With no other variables and an empty home, helm finds no kubeconfig and no plugins.
    env = {"PATH": os.environ["PATH"], "HOME": folder}
    command = ["helm", "template", "jupyterhub", str(chart), "--values", str(values)]
    text = subprocess.check_output([*command, "--kube-version", "1.34.0"], env=env)
    return [it for it in yaml.safe_load_all(text) if it]


def load_config(objects: list[Object], folder: str) -> Config:
    """Runs the chart's jupyterhub_config.py on what the hub's pod would have mounted."""
    hub = {it["kind"]: it for it in objects if it["metadata"]["name"] == "hub"}
    files = hub["ConfigMap"]["data"]
    secret = {k: base64.b64decode(v).decode() for k, v in hub["Secret"]["data"].items()}
    values = yaml.safe_load(secret["values.yaml"])
    for name in ["jupyterhub_config.py", "z2jh.py"]:
        Path(folder, name).write_text(files[name])
    sys.path.insert(0, folder)
    # Kubernetes sets these for the chart's Services.
    os.environ.update(HUB_SERVICE_PORT="8081", PROXY_API_SERVICE_PORT="8001")
    # The chart's own readers look under /usr/local/etc.
    with mock.patch.multiple(
        importlib.import_module("z2jh"),
        _load_config=lambda: values,
        _get_config_value=files.__getitem__,
        get_secret_value=secret.get,
    ):
        return PyFileConfigLoader("jupyterhub_config.py", folder).load_config()


async def manifests(config: Config, profile: str) -> tuple[Object, Object]:
    """Returns the pod and the claim that KubeSpawner would send for the user ada."""
    app = JupyterHub(config=config)
    app.init_hub()
    app.db = orm.new_session_factory("sqlite://")()
    ada = orm.User(name="ada")
    app.db.add(ada)
    app.db.commit()
    settings = {"config": config, "hub": app.hub, "spawner_class": app.spawner_class}
    user = User(ada, settings | {"authenticator": app.authenticator})
    # These two would read a kubeconfig and make a client for its API server.
    with mock.patch.multiple(
        "kubespawner.spawner", load_config=mock.DEFAULT, shared_client=mock.DEFAULT
    ):
        spawner = user.spawner
    # The hub sets these before it starts a server.
    server = orm.Server(
        proto="http", ip="", port=0, base_url=user.base_url, cookie_name=""
    )
    spawner.server = Server(orm_server=server)
    spawner.admin_access = app.admin_access
    spawner.api_token = "dummy-token"
    spawner.user_options = {"profile": profile}
    await spawner.load_user_options()
    pod, claim = await spawner.get_pod_manifest(), spawner.get_pvc_manifest()
    async with ApiClient() as client:
        serialize = client.sanitize_for_serialization
        return serialize(pod), serialize(claim)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("chart", type=Path)
    parser.add_argument("values", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        objects = render(args.chart, args.values, folder)
        config = load_config(objects, folder)
    gpu, claim = asyncio.run(manifests(config, "gpu"))
    no_gpu, _ = asyncio.run(manifests(config, "no-gpu"))
    result = {
        "chart": yaml.safe_load((args.chart / "Chart.yaml").read_text())["version"],
        "kubespawner": version("jupyterhub-kubespawner"),
        "gpu": gpu,
        "no-gpu": no_gpu,
        "claim": claim,
        "budgets": [it for it in objects if it["kind"] == "PodDisruptionBudget"],
    }
    text = json.dumps(result, indent=2, sort_keys=True)
    Path(__file__).with_name("pods.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
