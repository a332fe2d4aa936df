"""The completion that a decision stands for, whole or as chunks."""

from typing import Any

from keepgate.cascade.chat_request import ChatRequest
from keepgate.core.decision import Decision
from keepgate.core.parsing import to_json
from keepgate.http.chat.request import Wishes

Json = dict[str, Any]


def completion(decision: Decision, request: ChatRequest, wishes: Wishes) -> Json:
    """It is the answering server's own, under the decision's id."""
    if decision.outcome != "escalated":
        assert request.edge_reply is not None
        reply = request.edge_reply
        reply = reply | {"choices": [_edge_choice(decision, reply["choices"][0], wishes)]}
    else:
        reply = request.relay.reply or _of_answer(decision)
    usual = {"created": int(decision.time), "model": wishes.model or "keepgate"}
    return usual | reply | {"id": decision.id, "object": "chat.completion"}


def _of_answer(decision: Decision) -> Json:
    """For a cloud that does not speak chat completions."""
    message = _message(decision.id, decision.cloud_prediction, {})
    return {"choices": [_choice(message, None)]}


def _edge_choice(decision: Decision, choice: Json, wishes: Wishes) -> Json:
    logprobs = choice.get("logprobs") if wishes.logprobs else None
    if isinstance(logprobs, dict) and not wishes.top_logprobs:
        entries = logprobs.get("content") or []
        logprobs = logprobs | {"content": [entry | {"top_logprobs": []} for entry in entries]}
    message = _message(decision.id, decision.edge_prediction, choice["message"])
    return choice | _choice(message, logprobs)


def _choice(message: Json, logprobs: Any) -> Json:
    ending = "tool_calls" if message.get("tool_calls") else "stop"
    return {"index": 0, "message": message, "logprobs": logprobs, "finish_reason": ending}


def _message(decision_id: str, answer: Any, written: Json) -> Json:
    """It holds the very answer that was checked and recorded."""
    message = {key: value for key, value in written.items() if "_call" not in key}
    if isinstance(answer, str):
        same = isinstance(text := written.get("content"), str) and text.strip() == answer
        return message | {"role": "assistant", "content": text if same else answer}
    given = written.get("tool_calls")
    ids = [call.get("id") for call in given] if isinstance(given, list) else [None] * len(answer)
    calls = [
        {
            "id": own_id or f"call_{decision_id}_{index}",
            "type": "function",
            "function": {"name": call["name"], "arguments": to_json(call["arguments"]).decode()},
        }
        for index, (call, own_id) in enumerate(zip(answer, ids, strict=True))
    ]
    content = written.get("content") or None
    return message | {"role": "assistant", "content": content, "tool_calls": calls or None}


def as_chunks(whole: Json) -> list[Json]:
    head = {key: value for key, value in whole.items() if key not in ("choices", "usage")}
    head["object"] = "chat.completion.chunk"
    said, endings = [], []
    for index, choice in enumerate(whole["choices"]):
        delta = dict(choice["message"])
        if calls := delta.get("tool_calls"):
            delta["tool_calls"] = [call | {"index": at} for at, call in enumerate(calls)]
        logprobs, ending = choice.get("logprobs"), choice.get("finish_reason")
        said.append({"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": None})
        endings.append({"index": index, "delta": {}, "finish_reason": ending})
    chunks = [head | {"choices": said}, head | {"choices": endings}]
    if "usage" in whole:
        chunks.append(head | {"choices": [], "usage": whole["usage"]})
    return chunks
