"""What a chat request demands of its answer: `tools`, `tool_choice` and `response_format`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import msgspec

from keepgate.core.errors import RequestError
from keepgate.core.parsing import to_body
from keepgate.kinds.catalog import MAX_REQUEST_TOOLS_BYTES, Catalog

# A local server would ignore these without a word.
_BEYOND_THE_EDGE = ("audio", "web_search_options", "functions")
_PLAIN_CHOICES: list[Any] = [None, "auto", "required", "none"]


@dataclass(frozen=True, slots=True)
class Demands:
    """A demand that cannot be checked is not met. The cloud may still understand it."""

    tools: list[Any] | None = None
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def wants_json(self) -> bool:
        return bool(self._format.get("type", "text") != "text")

    @property
    def _format(self) -> Mapping[str, Any]:
        given = self.options.get("response_format") or {}
        return given if isinstance(given, dict) else {"type": given}

    def problem(self, answer: Any) -> str | None:
        if self.options.get("n") not in (None, 1):
            return "the request wants several answers, and the budget is about one"
        if asked := [key for key in _BEYOND_THE_EDGE if self.options.get(key) is not None]:
            return f"the request uses {asked[0]}"
        try:
            return self._in_text(answer) if isinstance(answer, str) else self._in_calls(answer)
        except RequestError as error:
            return f"it cannot be checked: {error}"

    def _choice(self) -> tuple[bool, list[Any] | None]:
        """Whether a call is required, and the names allowed, if only some are."""
        choice: Any = self.options.get("tool_choice")
        if choice in _PLAIN_CHOICES:
            return choice == "required", [] if choice == "none" else None
        try:
            if choice["type"] == "allowed_tools":
                allowed = choice["allowed_tools"]
                names = [tool["function"]["name"] for tool in allowed["tools"]]
                return allowed["mode"] == "required", names
            return True, [choice["function"]["name"]]
        except (KeyError, TypeError):
            raise RequestError("tool_choice has an unknown form") from None

    def _in_calls(self, calls: list[Any]) -> str | None:
        if not calls:
            return "it has neither text nor a call"
        allowed = self._choice()[1]
        if allowed is not None and any(call["name"] not in allowed for call in calls):
            return "tool_choice does not allow this call"
        if len(calls) > 1 and self.options.get("parallel_tool_calls") is False:
            return "parallel_tool_calls allows only one call"
        return Catalog.from_tools(self.tools or []).problem(calls)

    def _in_text(self, text: str) -> str | None:
        if self._choice()[0]:
            return "tool_choice requires a call"
        if not self.wants_json:
            return None
        try:
            value = msgspec.json.decode(text)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            return "response_format requires JSON"
        schema = to_body(self._schema())
        if len(schema) > MAX_REQUEST_TOOLS_BYTES:
            raise RequestError("the schema of response_format is too large")
        return _as_tool(schema).problem([{"name": "response_format", "arguments": value}])

    def _schema(self) -> Any:
        given = self._format
        if given["type"] == "json_object":
            # llama.cpp takes a schema here too.
            return given.get("schema") or {"type": "object"}
        if given["type"] == "json_schema" and isinstance(given.get("json_schema"), dict):
            return given["json_schema"].get("schema") or {}
        raise RequestError("response_format has an unknown form")


@lru_cache(maxsize=32)
def _as_tool(schema: bytes) -> Catalog:
    """A tool's schema is checked within limits of time, and without leaving the process."""
    return Catalog([{"name": "response_format", "parameters": msgspec.json.decode(schema)}])
