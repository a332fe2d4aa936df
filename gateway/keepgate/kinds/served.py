"""What to record of a cloud's completion that a chat caller gets as it is."""

from typing import Any

from keepgate.core.parsing import to_json
from keepgate.kinds.base import AnswerKind
from keepgate.kinds.completion import UnusableAnswer, read_completion

# The caller can act on these, so they are passed on as a direct call would pass them.
_STOPPED = ("length", "content_filter")


def served_answer(body: Any, kind: AnswerKind) -> Any:
    """A refusal, a reply that was cut short and a broken call all count as what was answered.

    Raises NotACompletion, or UnusableAnswer if there is nothing to pass on.
    """
    try:
        completion = read_completion(body)
    except UnusableAnswer:
        choice = body["choices"][0]
        message, ending = choice["message"], choice.get("finish_reason")
        if body.get("error") or choice.get("error") or ending == "error":
            raise
        calls = message.get("tool_calls") or message.get("function_call")
        said = (message.get("content"), message.get("refusal"))
        text = next((each for each in said if isinstance(each, str) and each.strip()), "")
        if not (calls or text or ending in _STOPPED or message.get("audio")):
            raise
    else:
        calls, text = completion.calls, completion.text
    try:
        return kind.read_from_model(calls or text or [])
    except UnusableAnswer:
        return to_json(calls).decode()
