"""OpenAI's Decisions API. Its questions are read as a schema with one enum for each.

Two answers agree if a predicate is on the same side of one half, a choice is the same, and a score
rounds to the same level.
"""

import json
from typing import Any

from keepgate.dialects.base import Call, Dialect, Json, LocalAnswer, content_of, split_call
from keepgate.dialects.responses import NO_TOKENS


class Decisions(Dialect):
    name, path = "decisions", "/decisions"

    def read_call(self, fields: Json) -> Call:
        questions = fields["questions"]
        call = split_call(fields, "input", content_of(questions[0]["instructions"]))
        properties = {f"{at:03}": {"enum": _values(each)} for at, each in enumerate(questions)}
        call.schema = {"type": "object", "properties": properties, "required": list(properties)}
        call.relay_if_set("stream", "moderation")
        return call

    def read_answer(self, call: Call, reply: Json) -> str | None:
        pairs = list(zip(call.fields["questions"], reply["answers"], strict=True))
        if any(question["type"] != answer["type"] for question, answer in pairs):
            return None
        return json.dumps({f"{at:03}": _value(answer) for at, (_, answer) in enumerate(pairs)})

    def write_reply(self, call: Call, answer: LocalAnswer) -> Json:
        values = json.loads(answer.text).values()
        pairs = zip(call.fields["questions"], values, strict=True)
        # Over one half, so that the probabilities never contradict the answer.
        confidence = max(answer.confidence, 0.501)
        answers = [_answer(question, value, confidence) for question, value in pairs]
        return {"answers": answers, "model": answer.model, "usage": NO_TOKENS}


def _values(question: Json) -> list[Any]:
    if question["type"] == "predicate":
        return [False, True]
    if question["type"] == "choice":
        return [choice["value"] for choice in question["choices"]]
    return list(range(len(question["levels"])))


def _value(answer: Json) -> Any:
    if answer["type"] == "predicate":
        return answer["probability"] >= 0.5
    if answer["type"] == "choice":
        return answer["choice"]
    if min((each["value"] for each in answer.get("probabilities", ())), default=0) != 0:
        raise ValueError("a local answer would number the levels from 0, and this one does not")
    return int(answer["score"] + 0.5)


def _answer(question: Json, value: Any, confidence: float) -> Json:
    """`confidence` is the calibrated chance that the whole answer agrees with the provider's."""
    named = {"type": question["type"], "name": question.get("name")}
    if question["type"] == "predicate":
        return named | {"probability": confidence if value else 1 - confidence}
    values = _values(question)
    if question["type"] == "choice":
        other = (1 - confidence) / max(len(values) - 1, 1)
        shares = [{"value": v, "probability": confidence if v == value else other} for v in values]
        return named | {"choice": value, "confidence": confidence, "probabilities": shares}
    # The remaining probability goes to the adjacent levels, so the mean rounds to this one.
    near = [level for level in values if abs(level - value) == 1]
    by_level = dict.fromkeys(near, (1 - confidence) / max(len(near), 1)) | {value: confidence}
    shares = [
        {"label": level["label"], "value": at, "probability": by_level.get(at, 0.0)}
        for at, level in enumerate(question["levels"])
    ]
    score = sum(level * share for level, share in by_level.items())
    return named | {"score": score, "confidence": confidence, "probabilities": shares}
