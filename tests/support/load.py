"""Callers that keep predicting and labelling through faults, and note what was acknowledged."""

import random
import threading
import time
from collections import Counter

import httpx

from support.gateway import eventually, own


class Callers:
    def __init__(self, url, count=6):
        self.answered, self.labelled = {}, {}
        self.statuses = Counter()
        self._url, self._stopping = url, threading.Event()
        self._threads = [threading.Thread(target=self._call, args=[n]) for n in range(count)]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        for thread in self._threads:
            thread.join()

    def wait_for_more_labels(self, count):
        enough = len(self.labelled) + count
        eventually(lambda: len(self.labelled) >= enough, seconds=120)

    def _call(self, seed):
        rng = random.Random(seed)
        with httpx.Client(base_url=self._url, timeout=60, trust_env=False, verify=False) as http:
            while not self._stopping.is_set():
                confidence = rng.random() ** 0.25
                request = own("cat", confidence, slice=rng.choice("abc"))
                reply = self._post(http, "/v1/predict", request)
                if reply is None:
                    continue
                self.answered[reply["id"]] = reply["outcome"]
                if rng.random() < 0.5:
                    label = "cat" if rng.random() < confidence else "dog"
                    if self._post(http, "/v1/feedback", {"id": reply["id"], "label": label}):
                        self.labelled[reply["id"]] = label

    def _post(self, http, path, body):
        try:
            response = http.post(path, json=body)
        except httpx.TransportError:
            time.sleep(0.05)
            return None
        self.statuses[path, response.status_code] += 1
        return response.json() if response.status_code == 200 else None
