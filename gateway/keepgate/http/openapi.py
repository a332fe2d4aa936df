"""The OpenAPI description of /v1, built from the same types that parse the requests."""

from typing import Any

import msgspec

from keepgate.core.messages import (
    BatchReply,
    BatchRequest,
    DecisionReply,
    ErrorReply,
    FeedbackReply,
    FeedbackRequest,
    PredictRequest,
    Reply,
)

_MESSAGES = (
    *(PredictRequest, BatchRequest, FeedbackRequest),
    *(Reply, BatchReply, DecisionReply, FeedbackReply, ErrorReply),
)
_REFERENCE = "#/components/schemas/{name}"
_ID = "19b5f0c2a417c1e09a3d52f8be64"
_REPLY = {
    "id": _ID,
    "prediction": "dog",
    "confidence": 0.97,
    "outcome": "kept",
    "reason": "confident",
    "edge": {"prediction": "dog", "raw_confidence": 0.99, "confidence": 0.97},
    "review": True,
    "config_version": "5d1f0a7c93be",
}


def _schema(message: type) -> dict[str, Any]:
    return {"$ref": _REFERENCE.format(name=message.__name__)}


def _content(schema: dict[str, Any], **examples: Any) -> dict[str, Any]:
    named = {name.replace("_", " "): {"value": value} for name, value in examples.items()}
    return {"application/json": {"schema": schema, **({"examples": named} if named else {})}}


def responses(reply: type, **examples: Any) -> dict[str | int, Any]:
    error = _content(_schema(ErrorReply), error={"error": "what is wrong, and what to do"})
    return {
        "200": {"description": "Done.", "content": _content(_schema(reply), **examples)},
        "4XX": {"description": "Refused; nothing was stored.", "content": error},
        "503": {"description": "Overloaded, or the ledger is down. Retry.", "content": error},
    }


def _post(summary: str, body: dict[str, Any], answers: dict[str | int, Any]) -> dict[str, Any]:
    request = {"required": True, "content": body}
    return {"post": {"summary": summary, "requestBody": request, "responses": answers}}


def _posts(example_input: Any, example_label: Any) -> dict[str, Any]:
    request: dict[str, Any] = {"input": example_input, "key": "ticket-4711", "slice": "camera-3"}
    own = {"input": "a photo", "edge": {"prediction": "dog", "confidence": 0.93}}
    label = _schema(FeedbackRequest)
    return {
        "/v1/predict": _post(
            "Answer one example",
            _content(_schema(PredictRequest), for_the_edge_model=request, with_your_own_engine=own),
            responses(Reply, kept=_REPLY),
        ),
        "/v1/predict/batch": _post(
            "Answer several examples, in order",
            _content(_schema(BatchRequest), one_item={"items": [request]}),
            responses(BatchReply, kept={"items": [_REPLY]}),
        ),
        "/v1/feedback": _post(
            "Send true labels; the last one wins",
            _content(
                {"oneOf": [label, {"type": "array", "items": label}]},
                by_key={"key": "ticket-4711", "label": example_label},
                several_by_id=[{"id": _ID, "label": example_label}],
            ),
            responses(FeedbackReply, stored={"accepted": 1}),
        ),
    }


def complete(document: dict[str, Any], example_input: Any, example_label: Any) -> dict[str, Any]:
    """Add to FastAPI's document the routes that the door answers, and the message schemas."""
    _, schemas = msgspec.json.schema_components(_MESSAGES, ref_template=_REFERENCE)
    components = document.setdefault("components", {})
    # FastAPI describes a 422 of its own for every path parameter; the gateway never sends one.
    for item in document["paths"].values():
        for operation in item.values():
            operation["responses"].pop("422", None)
    inherited = components.get("schemas", {}).items()
    components["schemas"] = {n: s for n, s in inherited if "ValidationError" not in n} | schemas
    components["securitySchemes"] = {"apiKey": {"type": "http", "scheme": "bearer"}}
    document["security"] = [{}, {"apiKey": []}]
    document["paths"] = _posts(example_input, example_label) | document["paths"]
    return document
