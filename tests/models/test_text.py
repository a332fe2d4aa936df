import numpy as np
import pytest

from keepgate_models import InputError, ModelError
from support.onnx_models import answer, load, node, save_model, tensor, word_model


@pytest.fixture
def build(tmp_path):
    def build(length="t", **text):
        return load(
            word_model(tmp_path, length), text={"tokenizer": tmp_path / "tokenizer.json", **text}
        )

    return build


def tokens(model, example):
    return {name: value[0].tolist() for name, value in model.prepare(example).items()}


def test_texts_of_any_length_are_answered_in_order(build):
    texts = ["good", "bad bad film", np.array([b"good good"], object), "", "bad"]
    output = answer(build(), *texts)
    assert (output.logits + 2).tolist() == [[0, 1], [2, 0], [0, 2], [0, 0], [1, 0]]
    assert output.features is None


def test_a_pair_gets_its_token_types_and_ready_tokens_pass_through(build):
    model = build()
    pair = tokens(model, ["good", "bad"])
    assert pair == {"input_ids": [2, 4, 3], "attention_mask": [1] * 3, "token_type_ids": [0, 0, 1]}
    assert tokens(model, pair) == pair


def test_long_text_is_cut(build):
    assert tokens(build(max_length=3), "good " * 9)["input_ids"] == [2, 4, 4]
    assert len(tokens(build(), "good " * 1_000_000)["input_ids"]) == 512


def test_a_fixed_length_is_padded_and_masked(build):
    padded = tokens(build(length=4), "good")
    assert (padded["input_ids"], padded["attention_mask"]) == ([2, 4, 1, 1], [1, 1, 0, 0])
    with pytest.raises(ModelError, match="takes 4 tokens"):
        build(length=4, max_length=8)


@pytest.mark.parametrize("example", [3, None, [], ["a", 3], ["a", "b", "c"], "\ud800", {"a": 1}])
def test_anything_else_is_refused(build, example):
    with pytest.raises(InputError, match="input"):
        build().prepare(example)


def test_the_tokenizer_is_hashed_and_watched(build, tmp_path):
    model, tokenizer = build(), tmp_path / "tokenizer.json"
    assert tokenizer in model.files
    assert build(max_length=8).fingerprint != model.fingerprint
    tokenizer.write_text(tokenizer.read_text().replace("good", "fine"))
    assert load(model.files[0], text={"tokenizer": tokenizer}).fingerprint != model.fingerprint
    tokenizer.write_text("{}")
    with pytest.raises(ModelError, match=r"not a tokenizer\.json"):
        load(model.files[0], text={"tokenizer": tokenizer})


def test_an_input_that_no_tokenizer_makes_is_named(tmp_path):
    path = word_model(tmp_path)
    inputs = [tensor("input_ids", ("n", 2)), tensor("boxes", ("n", 2))]
    save_model(path, [node("Add", "input_ids boxes", "y")], inputs, [tensor("y", ("n", 2))])
    with pytest.raises(ModelError, match="cannot fill the input 'boxes'"):
        load(path, text={"tokenizer": tmp_path / "tokenizer.json"})
