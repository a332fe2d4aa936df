"""The text of a first config. It runs on autopilot, or keeps no answer until it is tuned."""

import io
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap

from keepgate.offline.init.discover import DiscoveredModel
from keepgate_models.onnx_model import OnnxModel

TITLE = "# keepgate config. Paths are relative to this file.\n"

_OWN_ENGINE = """\
edge:
  # Each request brings its own answer: {"edge": {"prediction": "cat", "confidence": 0.93}}
  version: "1"  # change it whenever the engine changes; calibrators and figures are tied to it
  # task: tools  # if the answers are tool calls
"""

IMAGE_HINT = """\
  # To send photos, give the preprocessing that the model was trained with:
  # image: {resize: 256, size: 224, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225], \
reduced_decode: true}
"""

_SCALING = "  # image: {max_side: 1024}  # scale photos down before they are sent\n"

UNTUNED = """
# `keepgate tune --write` sets these. While they are `never`, no edge answer is served.
policy:
  low: never  # at or above this, the edge answer stands in when the cloud cannot answer
  high: never  # at or above this, the edge answer is kept

# Who answers the rest. With no cloud, those requests get no answer.
{cloud}
# The share of kept answers that are also sent to the cloud, as a check.
# audit: {rate: 0.02}
"""

_EXAMPLE_CLOUD = """\
# cloud:
#   kind: json  # or oip, or openai
#   url: http://127.0.0.1:8001/v1/predict
#   deadline: 2s
"""

_AUTOPILOT = """
# Who answers what is not kept, and whom the kept answers must agree with.
{cloud}
# With 95% confidence, at most this share of all answers so far differ from the cloud's.
# Agreement with the cloud is not truth; `keepgate tune` certifies true error.
autopilot: {{budget: {budget}}}
"""


@dataclass(frozen=True, slots=True)
class Draft:
    """A config's text, still without its cloud."""

    edge: str
    untuned: str = UNTUNED
    """The other sections of a config with no autopilot. `{cloud}` marks the cloud's place."""
    example_cloud: str = _EXAMPLE_CLOUD
    cloud_hint: str = ""
    """A comment at the end of the `cloud` section."""

    def text(self, cloud: dict[str, Any] | None = None, budget: float | None = None) -> str:
        section = _yaml({"cloud": _block(cloud)}) if cloud else self.example_cloud
        section += self.cloud_hint
        if budget is None:
            return TITLE + self.edge + self.untuned.replace("{cloud}", section)
        return TITLE + self.edge + _AUTOPILOT.format(cloud=section, budget=flow_yaml(budget))


def draft(found: DiscoveredModel | None, folder: Path) -> Draft:
    """A config to be saved in `folder`. With no model, it is for callers with their own engine."""
    edge = "".join(_edge_lines(found, folder)) if found else _OWN_ENGINE
    return Draft(edge, cloud_hint=_SCALING * (found is not None and "image" in found.edge))


def _edge_lines(found: DiscoveredModel, folder: Path) -> Iterator[str]:
    yield edge_yaml({key: value for key, value in found.edge.items() if value is not None}, folder)
    if not isinstance(model := found.model, OnnxModel):
        return
    labels = list(model.labels or ())
    if labels == list(range(len(labels))) and "labels" not in found.edge:
        yield f"  # labels: [cat, dog]  # name the {len(labels)} classes, in output order\n"
    if len(model.inputs) == 1 and not found.edge.keys() & {"features", "text", "image"}:
        shape = model.inputs[0].shape
        if len(shape) == 4:
            yield IMAGE_HINT
        elif len(shape) == 2 and 1 < shape[1] <= 100:
            yield f"  # features: [age, income]  # name the {shape[1]} columns to send objects\n"


def edge_yaml(edge: dict[str, Any], folder: Path) -> str:
    plain = msgspec.to_builtins(edge, enc_hook=lambda path: _relative(path, folder))
    return _yaml({"edge": _block(plain)})


def _block(values: dict[str, Any]) -> CommentedMap:
    """A section with each key on a line of its own, and likewise in `json` and its `labels`."""
    section = CommentedMap(values)
    for key in ("json", "labels"):
        if isinstance(section.get(key), dict):
            section[key] = _block(section[key])
    section.fa.set_block_style()
    return section


def _yaml(values: Any, flow: bool | None = None, width: int = 100) -> str:
    yaml, text = YAML(), io.StringIO()
    yaml.default_flow_style, yaml.width = flow, width
    yaml.dump(values, text)
    return text.getvalue()


def flow_yaml(value: Any) -> str:
    """On one line."""
    return _yaml([value], flow=True, width=10**6).strip()[1:-1]


def _relative(path: Path, folder: Path) -> str:
    # The file itself may be a link that the user swaps, so only its folder is resolved.
    path = path.expanduser().parent.resolve() / path.name
    folder = folder.resolve()
    nearby = path.is_relative_to(folder.parent) and folder.parent != Path(folder.anchor)
    return Path(
        os.path.relpath(path, folder) if nearby or folder in path.parents else path
    ).as_posix()
