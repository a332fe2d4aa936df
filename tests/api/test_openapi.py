"""Real replies fit the response models that /openapi.json describes."""

import httpx
import jsonschema
import pytest

from keepgate import create_app
from keepgate.api.models import GatewayStats
from keepgate_models.bundled import model_path
from support.autopilot import autopiloted
from support.fleet import fleet
from support.gateway import write_config
from support.provider import Provider
from support.proxy import Proxy, new_prompt


async def check_replies(http, calls):
    """Every GET of the document, and the POSTs in `calls`. Returns the paths that were checked."""
    document, checked = (await http.get("/openapi.json")).json(), []
    for path, operations in document["paths"].items():
        ((method, operation),) = operations.items()
        described = operation["responses"]["200"]["content"].get("application/json")
        if described is None or (method == "post" and path not in calls):
            continue
        assert "$ref" in described["schema"], path
        asked = path.format(name="edge", id=calls["id"])
        response = await http.request(method, asked, json=calls.get(path))
        schema = operation["responses"]["200" if response.is_success else "4XX"]["content"]
        jsonschema.validate(response.json(), document | schema["application/json"]["schema"])
        checked += [path] * response.is_success
    return checked


async def test_a_gateway(tmp_path):
    edge = {"model": model_path("fashion-relu"), "scores": "logits"}
    app = create_app(write_config(tmp_path / "k.yaml", {"edge": edge, "policy": {"high": 0}}))
    example = {"input": [0.5] * 784}
    tensor = {"name": "pixels", "datatype": "FP32", "shape": [1, 784], "data": example["input"]}
    http = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test")
    async with app.router.lifespan_context(app), http:
        decision = (await http.post("/v1/predict", json=example)).json()["id"]
        calls = {
            "/v1/predict": example,
            "/v1/predict/batch": {"items": [example]},
            "/v1/feedback": {"id": decision, "label": 3},
            "/v2/models/edge/infer": {"inputs": [tensor]},
        }
        checked = await check_replies(http, calls | {"id": decision})
    assert {*calls, "/v1/stats", "/v1/status", "/v1/decisions/{id}"} <= set(checked)
    assert "/v2/models/{name}" in checked


async def test_a_hub_when_empty_and_with_a_device(tmp_path):
    async with fleet(tmp_path, {"guard": {"limit": 0.05}}) as rig:
        assert "/v1/fleet" in await check_replies(rig.http, {"id": "none"})
        device = await rig.device("door", {"site": "north"})
        decisions = await device.decide(5, slice="day")
        await device.label(decisions)
        await device.sync()
        label = {"id": decisions[0].id, "label": "dog"}
        checked = await check_replies(rig.http, {"/v1/feedback": label, "id": label["id"]})
        assert {"/v1/feedback", "/v1/stats", "/v1/status", "/v1/fleet"} <= set(checked)
        assert "/v1/decisions/{id}" in checked
        assert "swagger-ui" in (await rig.http.get("/docs")).text


async def test_a_device_under_autopilot_and_its_hub(tmp_path):
    async with fleet(tmp_path) as hub:
        async with autopiloted(tmp_path / "door", hub={"url": hub.url, "device": "door"}) as rig:
            await rig.send(50)
            stats = GatewayStats.model_validate(await rig.service.stats())
            assert stats.autopilot.requests == 50
            while await rig.service.hub_sync.report():
                pass
        assert (await hub.listed("door"))["autopilot"]["requests"] == 50
        checked = await check_replies(hub.http, {"id": "none"})
        assert {"/v1/stats", "/v1/status", "/v1/fleet"} <= set(checked)


@pytest.mark.slow
async def test_a_proxy_with_a_task(tmp_path):
    with Provider() as provider, Proxy(tmp_path, provider.url) as proxy:
        _, reply = proxy.learn(new_prompt())
        task = {"model": reply.headers["x-keepgate-task"]}
        url = f"{proxy.url}/keepgate"
        async with httpx.AsyncClient(base_url=url, params=task, trust_env=False) as http:
            checked = await check_replies(http, {"id": reply.headers["x-keepgate-id"]})
    assert {"/v1/tasks", "/v1/status", "/v1/stats", "/v1/decisions/{id}"} <= set(checked)
