"""Errors in OpenAI's shape."""

from typing import Any

import msgspec

from keepgate.core.decision import Decision
from keepgate.core.errors import UnknownModel
from keepgate.core.parsing import to_json
from keepgate.http.wire.calls import JSON_HEADERS, Answer, error_answer
from keepgate.http.wire.exchange import Headers

# The same request would meet these again, and a client's retries would only add decisions.
_LASTING = frozenset(
    {
        "local_only",
        "cloud_not_configured",
        "cloud_rejected",
        "cloud_unauthorized",
        "cloud_wrong_url",
        "cloud_quota_exhausted",
        "cloud_over_spend",
        "cloud_loop",
    }
)


def error_object(status: int, message: str, code: str | None = None) -> dict[str, Any]:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def chat_error(error: Exception) -> Answer:
    plain = error_answer(error)
    code = "invalid_api_key" if plain.status == 401 else None
    code = "model_not_found" if isinstance(error, UnknownModel) else code
    message = msgspec.json.decode(plain.body)["error"]
    return Answer(plain.status, to_json(error_object(plain.status, message, code)), plain.headers)


def abstention(
    decision: Decision, edge_warning: str | None, cloud: str, headers: Headers
) -> Answer:
    """`cloud` is the link's account of its failure."""
    failure = decision.cloud_failure
    edge = f"{decision.reason}: {edge_warning}" if edge_warning else decision.reason
    # Only the caller can mend a request that the cloud rejects. Its other words are for the log.
    message = (
        f"keepgate has no answer: the edge's was not kept ({edge}), and the cloud gave none "
        f"({cloud if failure == 'cloud_rejected' else failure})"
    )
    retry = (b"x-should-retry", b"false") if failure in _LASTING else (b"retry-after", b"1")
    body = to_json(error_object(503, message.encode(errors="replace").decode(), failure))
    return Answer(503, body, [*JSON_HEADERS, *headers, retry])
