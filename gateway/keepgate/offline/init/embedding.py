"""`keepgate init` for a model that gives features: a config that learns from its cloud."""

import re
from pathlib import Path
from typing import Any

from keepgate.core.errors import ConfigError
from keepgate.offline.init.discover import Ask, DiscoveredModel, load_with_preprocessing
from keepgate.offline.init.huggingface import beside, read_json, text_keys
from keepgate.offline.init.template import IMAGE_HINT, Draft, edge_yaml
from keepgate_models import ModelError, ModelSettings
from keepgate_models.embedder import USUAL_OUTPUTS, Embedder
from keepgate_models.files import ModelFiles, open_onnx

_FEATURE_OUTPUT = "embed|feature"
_POOLINGS = {
    **{"cls": "cls", "mean": "mean", "max": "max", "lasttoken": "last"},
    **{"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"},
}

_REST = """
# `keepgate learn --write` sets these and `edge.head`. Until then, the cloud answers everything.
policy:
  low: never  # at or above this, the edge answer stands in when the cloud cannot answer
  high: never  # at or above this, the edge answer is kept

# The share of kept answers that are also sent to the cloud. Later heads are certified on these.
audit: {rate: 0.05}

# The teacher. With no cloud, requests get no answer until a head has learned from true labels.
{cloud}"""
_EXAMPLE_CLOUD = """\
# cloud:
#   kind: openai  # or json, or oip
#   url: http://127.0.0.1:11434/v1
#   deadline: 30s
#   openai:
#     model: your-model
#     labels: {billing: invoices and refunds, other: anything else}
"""
_LEDGER = """
# Learning needs the inputs, so the ledger stores them.
ledger: {store_inputs: true}
"""


def discover_embedding(
    path: Path, given: dict[str, Any], ask: Ask, forced: bool
) -> DiscoveredModel | None:
    """None for any other model. Unless `forced`, the outputs' names must suggest features."""
    try:
        session, _ = open_onnx(path, ModelSettings(), ModelFiles())
    except ModelError as error:
        raise ConfigError(str(error)) from error
    outputs = [given["output"]] if "output" in given else [o.name for o in session.get_outputs()]
    named = all(name in USUAL_OUTPUTS or re.search(_FEATURE_OUTPUT, name, re.I) for name in outputs)
    if not forced and (given.keys() & {"scores", "confidence_output", "task"} or not named):
        return None
    inputs = {each.name: each.shape for each in session.get_inputs()}
    edge: dict[str, Any] = {"model": path, **given}
    notes: list[str] = []
    if "input_ids" in inputs:
        edge["text"] = _text(path, free_length=not isinstance(inputs["input_ids"][-1], int))
    edge["embedding"] = {"pooling": "mean"}
    model = load_with_preprocessing(edge, ask, notes)
    assert isinstance(model, Embedder)
    if len(next(o.shape for o in session.get_outputs() if o.name == model.output)) > 2:
        edge["embedding"]["pooling"] = _pooling(path, notes)
    return DiscoveredModel(edge, model, notes)


def _pooling(model: Path, notes: list[str]) -> str:
    """Sentence Transformers saves one `pooling_mode`, or else a flag for each mode."""
    if (file := beside(model, "1_Pooling/config.json")) is None:
        notes.append(
            "No 1_Pooling/config.json says how to pool its features, so the head learns from "
            "their mean; if the model's card names another way, set edge.embedding.pooling."
        )
        return "mean"
    saved, flag = read_json(file), "pooling_mode_"
    modes = saved.get("pooling_mode") or [
        key.removeprefix(flag) for key, on in saved.items() if on and key.startswith(flag)
    ]
    mode = " and ".join(map(str, modes)) if isinstance(modes, list) else str(modes)
    if mode not in _POOLINGS:
        raise ConfigError(
            f"{file} has the pooling {mode or 'none'!r}, and keepgate has only mean, cls, last "
            "and max; export the model with its pooling, so that it outputs sentence_embedding"
        )
    notes.append(f"The pooling, {_POOLINGS[mode]}, comes from {file}.")
    return _POOLINGS[mode]


def _text(model: Path, free_length: bool) -> dict[str, Any]:
    if (tokenizer := beside(model, "tokenizer.json")) is None:
        raise ConfigError(f"{model} takes tokens; put its tokenizer.json beside it")
    limit = read_json(beside(model, "sentence_bert_config.json")).get("max_seq_length")
    limit = limit or read_json(beside(model, "tokenizer_config.json")).get("model_max_length")
    return text_keys(tokenizer, limit, free_length)


def draft(found: DiscoveredModel, folder: Path, shares_ledger: bool) -> Draft:
    """`shares_ledger` leaves out the `ledger` section, which a named cascade cannot have."""
    assert isinstance(found.model, Embedder)
    photos = "image" not in found.edge and len(found.model.inputs[0].shape) == 4
    edge = edge_yaml(found.edge, folder) + IMAGE_HINT * photos
    return Draft(edge, _LEDGER * (not shares_ledger) + _REST, _EXAMPLE_CLOUD)


def describe(found: DiscoveredModel) -> list[str]:
    model = found.model
    assert isinstance(model, Embedder)
    what = f"An embedding model: output {model.output!r} gives {model.width} features."
    return [what, *found.notes]


def next_steps(file: str, option: str, shares_ledger: bool, has_cloud: bool) -> list[str]:
    return [
        "It answers nothing until it has learned a head. Next:",
        *["  fill in the config's `cloud` section"] * (not has_cloud),
        *["  add `ledger: {store_inputs: true}` at the top of the config"] * shares_ledger,
        f"  keepgate serve {file}",
        "and after a thousand answers or more:",
        f"  keepgate learn {option} --target 0.05 --source cloud --write",
        "or at once, if you have labelled examples:",
        f"  keepgate learn {option} YOUR-LABELLED-EXAMPLES --target 0.05 --write",
    ]
