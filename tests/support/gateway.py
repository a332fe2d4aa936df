"""A real gateway process for tests."""

import json
import time
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from keepgate_loadtest.child import ChildGateway


def eventually(condition, seconds=30):
    """Poll until the condition is true, and return its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return value


def write_config(path, config):
    """Write a mapping (JSON is YAML) or text as a config."""
    text = config if isinstance(config, str) else json.dumps(config, default=str, indent=1)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)
    return Path(path)


def own(prediction, confidence, **fields):
    """A request that carries its own edge answer."""
    return {"input": "x", "edge": {"prediction": prediction, "confidence": confidence}, **fields}


def samples(exposition):
    return {
        (sample.name, frozenset(sample.labels.items())): sample.value
        for family in text_string_to_metric_families(exposition)
        for sample in family.samples
    }


class Gateway(ChildGateway):
    """`with Gateway(folder, config) as gateway`. Without a config, the folder's own is served."""

    def __init__(self, folder, config=None, **options):
        super().__init__(Path(folder) / "keepgate.yaml", **options)
        if config is not None:
            write_config(self.config, config)

    def start(self):
        super().start()
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False)
        return self

    def stop(self, *how):
        if self.process is not None and hasattr(self, "http"):
            self.http.close()
        return super().stop(*how)

    @property
    def log(self):
        return self.log_path.read_text()

    def _ok(self, response):
        assert response.status_code == 200, response.text
        return response.json()

    def predict(self, request):
        return self._ok(self.http.post("/v1/predict", json=request))

    def batch(self, requests):
        return self._ok(self.http.post("/v1/predict/batch", json={"items": requests}))["items"]

    def feedback(self, labels):
        return self._ok(self.http.post("/v1/feedback", json=labels))

    def decision(self, decision_id):
        return self._ok(self.http.get(f"/v1/decisions/{decision_id}"))

    def stats(self):
        return self._ok(self.http.get("/v1/stats"))

    def metric(self, name, **labels):
        return samples(self.http.get("/metrics").text)[name, frozenset(labels.items())]

    def reconfigure(self, config):
        """Write a config and wait until it is in force."""
        before = self.stats()["config_version"]
        write_config(self.config, config)
        eventually(lambda: self.stats()["config_version"] != before)
