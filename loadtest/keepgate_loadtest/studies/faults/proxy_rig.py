"""`keepgate proxy` with one task, under the same faults."""

import itertools
import json
import random
from asyncio import StreamWriter
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keepgate_loadtest.child import ChildGateway
from keepgate_loadtest.stand_in_provider import chat_request, content_of
from keepgate_loadtest.studies.faults.rig import BUDGET, Answer, AutopilotRig
from keepgate_loadtest.studies.faulty_cloud import FAULTS, Received, reply

_CLASSES = ("cat", "dog")
_NOISE = 0.03
_NEVER_ENDING = ("slow", "trickling")
"""A proxy waits as long as its caller does, and these callers have no timeout."""


class ProxyRig(AutopilotRig):
    """A call's `user` holds its number and the provider's answer. No task depends on it."""

    route, prefix = "/v1/chat/completions", "/keepgate"
    cloud_section, sections = "", f"budget: {BUDGET}\n"
    cloud_faults = tuple(name for name in FAULTS if name not in _NEVER_ENDING)
    passed_on = (429, 500, 502)
    task = ""

    def child(self, config: Path, launcher: Sequence[str]) -> ChildGateway:
        self._numbers = itertools.count()
        self._answered: set[str] = set()
        self._outcomes: dict[str, str] = {}
        folder = config.parent
        arguments = [self._cloud.url, "--data", str(folder / "proxy")]
        arguments += ["--encoder", str(_write_encoder(folder / "encoder"))]
        return ChildGateway(config, arguments=arguments, launcher=launcher, command="proxy")

    @property
    def stats_route(self) -> str | None:
        return f"{super().stats_route}?model={self.task}" if self.task else None

    def question(self, rng: random.Random) -> dict[str, Any]:
        number, word = next(self._numbers), rng.choice(_CLASSES)
        truth = rng.choice(_CLASSES) if rng.random() < 2 * _NOISE else word
        return chat_request("Name the animal.", f"{word} {number}") | {"user": f"{number} {truth}"}

    async def healthy_cloud(self, call: Received, writer: StreamWriter) -> None:
        user = json.loads(call.body)["user"]
        choice = {"message": {"content": user.split()[1]}, "finish_reason": "stop"}
        await reply({"choices": [choice]})(call, writer)
        self._answered.add(user)

    def answer(self, question: dict[str, Any], body: Any, headers: Mapping[str, str]) -> Answer:
        user, id = question["user"], headers.get("x-keepgate-id", "")
        self.task = self.task or headers.get("x-keepgate-task", "")
        self._outcomes[user] = headers["x-keepgate-outcome"] if "choices" in body else "failed"
        differs = "choices" in body and content_of(body) != user.split()[1]
        return Answer(id, self._outcomes[user], differs)

    def broken_promises(self, answers: Sequence[Answer], stats: Any) -> dict[str, int]:
        sent = Counter(json.loads(call.body)["user"] for call in self._cloud.calls)
        outcomes = self._outcomes.items()
        return super().broken_promises(answers, stats) | {
            "relayed answers that are not the provider's": sum(
                each.differs for each in answers if each.outcome == "relayed"
            ),
            "calls sent twice, or sent and also answered locally": sum(
                count > 1 or self._outcomes.get(user) == "kept" for user, count in sent.items()
            ),
            "calls that failed though the provider answered": sum(
                outcome == "failed" and user in self._answered for user, outcome in outcomes
            ),
        }


def _write_encoder(folder: Path) -> Path:
    """One feature for each class's word, and one for any other."""
    from onnx import TensorProto, helper, numpy_helper

    words = {word: index for index, word in enumerate(["[UNK]", *_CLASSES])}
    graph = helper.make_graph(
        [helper.make_node("Gather", ["table", "input_ids"], ["last_hidden_state"])],
        "words",
        [helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["n", "t"])],
        [helper.make_tensor_value_info("last_hidden_state", TensorProto.FLOAT, ["n", "t", 3])],
        [numpy_helper.from_array(np.eye(len(words), dtype=np.float32), "table")],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": words, "unk_token": "[UNK]"},
    }
    folder.mkdir()
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder
