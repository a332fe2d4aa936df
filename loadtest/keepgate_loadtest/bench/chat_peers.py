"""The servers of the chat benchmark, other than keepgate."""

import json
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from keepgate_loadtest.bench.peers import Peer, free_ports, running

LITELLM_ROUTES = ("openai", "hosted_vllm")
"""Its two ways to call such a server. Each is a model's name at the proxy."""

# By default it fetches each of these from the internet.
_KEPT_LOCAL = (
    "MODEL_COST_MAP",
    "ANTHROPIC_BETA_HEADERS",
    "AUTOROUTER_PRESETS",
    "BLOG_POSTS",
    "POLICY_TEMPLATES",
)


def mock(folder: Path) -> AbstractContextManager[Peer]:
    (port,) = free_ports(1)
    command = [sys.executable, "-m", "uvicorn", f"{__package__}.chat_mock:application"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--no-access-log", "--lifespan", "off"]
    return running([*command, "--timeout-keep-alive", "600"], port, "/", folder)


def litellm(
    environment: Path, upstream: str, key: str, folder: Path, launcher: Sequence[str] = ()
) -> AbstractContextManager[Peer]:
    """LiteLLM's proxy in production mode, with no database, logs or callbacks."""
    (port,) = free_ports(1)
    target = {"api_base": upstream, "api_key": "unused"}
    config = {
        "model_list": [
            {"model_name": route, "litellm_params": {"model": f"{route}/mock", **target}}
            for route in LITELLM_ROUTES
        ],
        "litellm_settings": {"telemetry": False, "disable_hf_tokenizer_download": True},
        "router_settings": {"num_retries": 0, "disable_cooldowns": True},
        "general_settings": {"master_key": key, "disable_spend_logs": True},
    }
    (folder / "litellm.json").write_text(json.dumps(config))
    # An empty environment, so that it finds no other key and no address of anyone's.
    command = [*launcher, "env", "-i", f"HOME={folder}", "LITELLM_MODE=PRODUCTION"]
    command += ["LITELLM_LOG=ERROR", "HF_HUB_OFFLINE=1", "AIOHTTP_CONNECTOR_LIMIT_PER_HOST=0"]
    command += [f"LITELLM_LOCAL_{name}=True" for name in _KEPT_LOCAL]
    command += [str(environment.absolute() / "bin" / "litellm"), "--config", "litellm.json"]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    return running([*command, "--keepalive_timeout", "600"], port, "/health/liveliness", folder)
