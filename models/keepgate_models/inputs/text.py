"""Text, through a Hugging Face `tokenizer.json`."""

from collections.abc import Mapping
from typing import Any

from tokenizers import Tokenizer

from keepgate_models.inputs.numeric import Feed, NumericInput, unwrap
from keepgate_models.protocol import InputError, ModelError
from keepgate_models.settings import TextSettings
from keepgate_models.tensors import FREE, TensorReader, as_text

DEFAULT_MAX_LENGTH = 512
ENCODING_FIELDS = {
    "input_ids": "ids",
    "attention_mask": "attention_mask",
    "token_type_ids": "type_ids",
}
# Tokenizers work through the whole text before they cut it, at about a second for each megabyte.
_CHARACTERS_PER_TOKEN = 200
_PAD_TOKENS = ("[PAD]", "<pad>")


class TextInput(NumericInput):
    """Takes a text or a list of two. An object of token tensors still passes as it is."""

    def __init__(
        self, tensors: Mapping[str, TensorReader], settings: TextSettings, tokenizer: bytes
    ) -> None:
        super().__init__(tensors)
        self._fields = {
            name: "ids" if len(tensors) == 1 else ENCODING_FIELDS.get(name, "") for name in tensors
        }
        for name, reader in tensors.items():
            if not self._fields[name] or len(reader.shape) != 1 or reader.kind == "O":
                raise ModelError(
                    f"a tokenizer cannot fill the input {name!r}; export the model with "
                    f"(batch, tokens) inputs named from {list(ENCODING_FIELDS)}"
                )
        try:
            self._tokenizer = Tokenizer.from_str(tokenizer.decode("utf-8-sig"))
        except Exception as error:  # The library raises plain Exception.
            raise ModelError(
                f"{settings.tokenizer} is not a tokenizer.json ({error}); "
                "write one with tokenizer.save_pretrained()"
            ) from error
        self._max_length = self._set_length(settings, next(iter(tensors.values())).shape[0])

    def _set_length(self, settings: TextSettings, fixed: int) -> int:
        length = settings.max_length or (DEFAULT_MAX_LENGTH if fixed == FREE else fixed)
        if fixed != FREE and length > fixed:
            raise ModelError(f"the model takes {fixed} tokens; lower edge.text.max_length to that")
        padding = self._tokenizer.padding
        self._tokenizer.enable_truncation(length)
        self._tokenizer.no_padding()
        if fixed != FREE:
            known = (self._tokenizer.token_to_id(token) for token in _PAD_TOKENS)
            pad_id = padding["pad_id"] if padding else next((i for i in known if i is not None), 0)
            side = padding["direction"] if padding else "right"
            self._tokenizer.enable_padding(length=fixed, pad_id=pad_id, direction=side)
        return length

    def read(self, example: Any) -> Feed:
        value = unwrap(example)
        texts = value if isinstance(value, list) else [value]
        if not texts or not isinstance(texts[0], str | bytes):
            if isinstance(example, dict) or len(self.tensors) == 1:
                return super().read(example)
            raise InputError("input must be text, or a list of two texts")
        if len(texts) > 2 or not isinstance(texts[-1], str | bytes):
            raise InputError("input must be one text or a pair; send many as a batch")
        limit = self._max_length * _CHARACTERS_PER_TOKEN
        encoding = self._tokenizer.encode(*(as_text(text, "input")[:limit] for text in texts))
        if not encoding.ids:
            raise InputError("input has no tokens; send some text")
        return super().read({name: getattr(encoding, f) for name, f in self._fields.items()})

    def samples(self) -> list[Feed]:
        return [self.read(text) for text in ("it is good", "it is bad", "it is here")]
