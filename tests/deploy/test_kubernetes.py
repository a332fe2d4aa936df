import copy
from urllib.parse import urlsplit

import httpx
import pytest
from ruamel.yaml import YAML

from keepgate_loadtest.bench.peers import free_ports, running
from support.demo import KEEPGATE
from support.deploy import DEPLOY, output_of, relocated
from support.gateway import eventually, own
from support.postgres import Postgres

OBJECTS, HUB = (
    {each["kind"]: each for each in YAML(typ="safe").load_all(DEPLOY / "kubernetes" / name)}
    for name in ("keepgate.yaml", "hub.yaml")
)
POD = OBJECTS["Deployment"]["spec"]["template"]
[CONTAINER] = POD["spec"]["containers"]


def test_every_object_meets_its_schema_and_a_misspelt_field_would_not():
    schemas = pytest.importorskip("kubernetes_validate")
    for each in (*OBJECTS.values(), *HUB.values()):
        schemas.validate(each, "1.37", strict=True)
    misspelt = copy.deepcopy(OBJECTS["Deployment"])
    misspelt["spec"]["template"]["spec"]["containers"][0]["livenesProbe"] = {}
    with pytest.raises(schemas.ValidationError):
        schemas.validate(misspelt, "1.37", strict=True)


def project(folder, files):
    """Write a volume as the kubelet does: a new folder, then one symlink swapped."""
    version = folder / f"..{len(list(folder.glob('*')))}"
    version.mkdir(parents=True)
    for name, text in files.items():
        (version / name).write_text(text)
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(f"..data/{name}")
    (folder / "..next").symlink_to(version.name)
    (folder / "..next").replace(folder / "..data")


def give_database(folder, database, monkeypatch):
    parts = urlsplit(database)
    secret = {"PGHOST": parts.hostname, "PGPORT": str(parts.port), "PGUSER": parts.username}
    secret |= {"PGDATABASE": parts.path[1:], "PGPASSWORD": parts.password}
    for name, value in secret.items():
        monkeypatch.setenv(name, value)
    project(folder / "database", secret)


@pytest.mark.slow
def test_the_hub_s_command_serves_from_its_secrets(tmp_path, monkeypatch):
    [container], [port] = HUB["Deployment"]["spec"]["template"]["spec"]["containers"], free_ports(1)
    places = {mount["mountPath"]: tmp_path / mount["name"] for mount in container["volumeMounts"]}
    places |= {"0.0.0.0": "127.0.0.1", "8000": port}
    config = relocated(HUB["ConfigMap"]["data"]["hub.yaml"], places)
    project(tmp_path / "config", {"hub.yaml": config})
    project(tmp_path / "keys", {"feedback": "f" * 32, "admin": "a" * 32})
    command = [str(KEEPGATE), *(relocated(each, places) for each in container["args"])]
    with Postgres() as postgres:
        give_database(tmp_path, postgres.new_database(), monkeypatch)
        with (
            running(command, port, container["readinessProbe"]["httpGet"]["path"], tmp_path) as pod,
            httpx.Client(base_url=pod.url, timeout=60, trust_env=False) as http,
        ):
            output_of(KEEPGATE, "devices", "add", "door-1", "-c", tmp_path / "config/hub.yaml")
            assert http.get("/v1/fleet").status_code == 401
            [device] = http.get("/v1/fleet", auth=("", "a" * 32)).json()["devices"]
            assert device["device"] == "door-1"


@pytest.mark.slow
def test_the_pod_s_command_serves_from_its_secrets_and_reloads_its_config(tmp_path, monkeypatch):
    [port] = free_ports(1)
    places = {mount["mountPath"]: tmp_path / mount["name"] for mount in CONTAINER["volumeMounts"]}
    places |= {"0.0.0.0": "127.0.0.1", "8000": port}
    config = relocated(OBJECTS["ConfigMap"]["data"]["keepgate.yaml"], places)
    keys = {"predict": "p" * 32, "admin": "a" * 32}
    with Postgres() as postgres:
        database = postgres.new_database()
        give_database(tmp_path, database, monkeypatch)
        project(tmp_path / "config", {"keepgate.yaml": config})
        project(tmp_path / "keys", keys)

        command = [str(KEEPGATE), *(relocated(each, places) for each in CONTAINER["args"])]
        with (
            running(command, port, CONTAINER["startupProbe"]["httpGet"]["path"], tmp_path) as pod,
            httpx.Client(base_url=pod.url, timeout=60, trust_env=False) as http,
        ):

            def predict(key):
                return http.post("/v1/predict", json=own("cat", 0.9), auth=("", key))

            for probe in ("readinessProbe", "livenessProbe"):
                assert http.get(CONTAINER[probe]["httpGet"]["path"]).status_code == 200
            assert predict("wrong").status_code == 401
            assert predict(keys["predict"]).json()["outcome"] == "abstained"
            assert postgres.sql(database, "SELECT count(*) FROM keepgate_decisions") == [(1,)]

            project(tmp_path / "config", {"keepgate.yaml": config.replace("never", "0.8")})
            eventually(lambda: predict(keys["predict"]).json()["outcome"] == "kept")
            project(tmp_path / "keys", {**keys, "predict": "n" * 32})
            eventually(lambda: predict("n" * 32).status_code == 200)
