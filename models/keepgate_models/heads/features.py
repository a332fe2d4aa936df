"""The values of a model that a head can read."""

from keepgate_models.protocol import ModelOutput
from keepgate_models.tensors import Array

EMBEDDING, INPUT, SCORES, INNER = "embedding", "input", "scores", "inner"
"""An embedding model's output; or a classifier's numeric input, its logits, or what enters its
last layer."""

MOST_FEATURES = 4096
INNER_OUTPUT = "keepgate:inner"
"""The output under which a model shows its inner values."""
_LOWEST_LOGIT = 30.0
"""A class this far under the top one is simply ruled out."""


def read_features(output: ModelOutput, name: str) -> Array | None:
    """(n, d), or None if the model has none of that name."""
    if name == SCORES:
        if (logits := output.logits) is None:
            return None
        return (logits - logits.max(axis=1, keepdims=True)).clip(-_LOWEST_LOGIT)  # type: ignore[no-any-return]
    values = output.outputs.get(INNER_OUTPUT) if name == INNER else output.features
    if values is None or values.dtype.kind not in "biuf":
        return None
    return values.reshape(len(values), -1)
