"""How large a config may be, as written and with its aliases written out."""

from pathlib import Path

from ruamel.yaml import YAML
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from keepgate.core.errors import ConfigError

MAX_CONFIG_BYTES = 2**20
MAX_EXPANDED_BYTES = 4 * 2**20
_BYTES_FOR_A_NODE = 4


def check_size(text: str, path: Path) -> None:
    """A few lines of aliases, each naming the last ten times, can stand for gigabytes."""
    if "*" in text and "&" in text:
        root = YAML(typ="safe", pure=True).compose(text)
        if root is not None and _expanded(root, {}) > MAX_EXPANDED_BYTES:
            raise ConfigError(
                f"{path} stands for over {MAX_EXPANDED_BYTES >> 20} MiB once its aliases (*name) "
                "are written out; use fewer, and none inside what it names"
            )


def _expanded(node: Node, known: dict[int, float]) -> float:
    if isinstance(node, ScalarNode):
        return _BYTES_FOR_A_NODE + len(node.value)
    if id(node) not in known:
        # Met again before it is finished, it holds itself.
        known[id(node)] = float("inf")
        pairs = isinstance(node, MappingNode)
        children = [part for pair in node.value for part in pair] if pairs else node.value
        known[id(node)] = _BYTES_FOR_A_NODE + sum(_expanded(child, known) for child in children)
    return known[id(node)]
