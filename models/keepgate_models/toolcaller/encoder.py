"""The pretrained sentence encoder under the demo's cloud model. The edge model never loads it."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from keepgate_models.graph import extra_output
from keepgate_models.protocol import ModelError
from keepgate_models.runtime import open_session
from keepgate_models.toolcaller.words import Vocabulary, Word

ENCODER = "Xenova/all-MiniLM-L6-v2"
# The bundled head was trained on exactly these weights.
_REVISION = "751bff37182d3f1213fa05d7196b954e230abad9"
_FILES = ("onnx/model_quantized.onnx", "tokenizer.json")
LAYERS = (
    "/embeddings/LayerNorm/Add_1_output_0",
    "/encoder/layer.1/output/LayerNorm/Add_1_output_0",
    "/encoder/layer.3/output/LayerNorm/Add_1_output_0",
    "last_hidden_state",
)
"""The last layer knows what a sentence is about; earlier ones know more of each word."""


def download_encoder() -> list[Path]:
    """Fetch the weights and vocabulary (24 MB) into the Hugging Face cache, or find them there."""
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise ModelError(
            f'the cloud model downloads {ENCODER}, which needs an extra: pip install ".[text]"'
        ) from None
    try:
        return [Path(hf_hub_download(ENCODER, name, revision=_REVISION)) for name in _FILES]
    except Exception as error:  # The client's errors have no common base.
        raise ModelError(
            f"cannot download {ENCODER} from the Hugging Face hub ({error}); check the network, "
            "or copy a cache that has it and set HF_HOME"
        ) from error


class WordEncoder:
    def __init__(self) -> None:
        weights, tokenizer = download_encoder()
        ids = json.loads(tokenizer.read_text("utf-8"))["model"]["vocab"]
        self.pieces: list[str] = sorted(ids, key=ids.get)
        self.vocabulary = Vocabulary(self.pieces)
        self._session = open_session(
            weights.read_bytes() + b"".join(map(extra_output, LAYERS[:-1])), name=ENCODER
        )

    def piece_vectors(self, pieces: Sequence[int]) -> NDArray[np.float32]:
        """(pieces + 2, layers, 384), with the [CLS] and [SEP] tokens.

        One sentence at a time: in a batch, quantisation would let rows change one another.
        """
        token_ids = self.vocabulary.ids
        ids = np.array([[token_ids["[CLS]"], *pieces, token_ids["[SEP]"]]], np.int64)
        inputs = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "token_type_ids": np.zeros_like(ids),
        }
        vectors: NDArray[np.float32] = np.stack(self._session.run(LAYERS, inputs), axis=2)[0]
        return vectors

    def word_vectors(self, words: Sequence[Word]) -> NDArray[np.float32]:
        """(words, layers, 384): the mean of each word's pieces, read in context."""
        word_pieces = [self.vocabulary.pieces(word) for word in words]
        vectors = self.piece_vectors([piece for pieces in word_pieces for piece in pieces])[1:-1]
        counts = np.array([len(pieces) for pieces in word_pieces])
        sums = np.add.reduceat(vectors, np.cumsum(counts) - counts)
        means: NDArray[np.float32] = (sums / counts[:, None, None]).astype(np.float32)
        return means
