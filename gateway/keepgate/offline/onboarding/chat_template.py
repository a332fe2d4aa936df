"""The text of a first config for a chat server. It keeps no answer until it is tuned."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from keepgate.config.chat import ChatSettings


class ChatCloud(NamedTuple):
    url: str
    model: str
    key_env: str | None


_AN_EXAMPLE = ChatCloud("https://api.openai.com/v1", "gpt-4.1", "OPENAI_API_KEY")

_CONFIG = """\
# keepgate config. Paths are relative to this file.
edge:
  task: chat
  version: "1"  # change it whenever other weights get this model's name
  chat:
{server}\
    # options: {{temperature: 0}}  # sent with every request, in place of the caller's

# `keepgate tune --write` sets these. While they are `never`, no edge answer is served.
policy:
  low: never  # at or above this, the edge answer stands in when the cloud cannot answer
  high: never  # at or above this, the edge answer is kept

# Who answers the rest. With no cloud, those requests get no answer.
{cloud}
# The share of kept answers that are also sent to the cloud, as a check.
# audit: {{rate: 0.02}}
"""


def chat_config_text(settings: ChatSettings, cloud: ChatCloud | None) -> str:
    url, model, key_env = cloud or _AN_EXAMPLE
    section = {"kind": "openai", "url": url, "api_key_env": key_env, "openai": {"model": model}}
    comment = "" if cloud else "# "
    return _CONFIG.format(
        server=_lines(settings.model_dump(exclude_defaults=True), "    "),
        cloud=f"{comment}cloud:\n{_lines(section, f'{comment}  ')}",
    )


def _lines(values: Mapping[str, object], indent: str) -> str:
    """JSON is YAML, and its quotes keep a name such as `1.5` or `no` a name."""
    given = {key: value for key, value in values.items() if value is not None}
    return "".join(
        f"{indent}{key}: {json.dumps(value, ensure_ascii=False)}\n" for key, value in given.items()
    )
