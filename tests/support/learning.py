"""Synthetic traffic with a known truth, and small models to learn it with."""

import numpy as np

from keepgate_models.heads.file import HeadFile
from keepgate_models.heads.fit import draft_head
from support.gateway import write_config
from support.onnx_models import echo_model

NAMES = ["billing", "login", "shipping", "refund"]
CENTRES = np.float32([[3, 0], [0, 3], [-3, 0], [0, -3]])


def blobs(count, seed=0, spread=0.9, classes=3):
    """Points around one centre for each class, and each one's class."""
    random = np.random.default_rng(seed)
    which = random.integers(classes, size=count)
    points = CENTRES[which] + spread * random.standard_normal((count, 2))
    return points.round(4).tolist(), [NAMES[index] for index in which]


def embedding_config(folder, **sections):
    """A config whose "embedding model" hands its two numbers on."""
    echo_model(folder / "encoder.onnx")
    config = {
        "edge": {"model": "encoder.onnx", "embedding": {"normalize": False}},
        "policy": {"high": "never"},
        "ledger": {"store_inputs": True},
        **sections,
    }
    write_config(folder / "keepgate.yaml", config)
    return folder / "keepgate.yaml"


def head_for(model, features, values, labels):
    """A head that is fitted, and not certified."""
    classes, target = np.unique(labels, return_inverse=True)
    rows = np.arange(len(target))
    draft = draft_head(np.float32(values), target, len(classes), np.ones(len(rows)), rows)
    return HeadFile.of(
        draft.finish(),
        classes.tolist(),
        model_hash=model.fingerprint,
        features=features,
        source="truth",
    )
