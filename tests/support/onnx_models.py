"""Small ONNX models, built by hand so that their right answers are known."""

import json

import numpy as np
import onnx
from onnx import helper, numpy_helper

from keepgate_models import ModelSettings, load_model


def node(op, inputs, output, **attributes):
    return helper.make_node(op, inputs.split(), output.split(), **attributes)


def tensor(name, shape, dtype="float32"):
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape
    )


def save_model(path, nodes, inputs, outputs, weights=None, metadata=None, opset=17, **options):
    constants = [numpy_helper.from_array(np.asarray(v), k) for k, v in (weights or {}).items()]
    graph = helper.make_graph(nodes, "test", inputs, outputs, constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)
    helper.set_model_props(model, metadata or {})
    onnx.save(model, path, **options)
    return path


def echo_model(path, shape=("n", 2), dtype="float32", op="Identity", **options):
    """Its scores are its input (after `op`), so a test can choose them freely."""
    inputs, outputs = [tensor("x", shape, dtype)], [tensor("y", shape, dtype)]
    return save_model(path, [node(op, "x", "y")], inputs, outputs, **options)


def linear_model(path, weights, batch="n", **options):
    weights = np.asarray(weights, np.float32)
    inputs = [tensor("x", (batch, weights.shape[0]))]
    outputs = [tensor("y", (batch, weights.shape[1]))]
    return save_model(
        path, [node("MatMul", "x w", "y")], inputs, outputs, {"w": weights}, **options
    )


def flatten_model(path, shape, dtype="float32"):
    """Its logits are its whole input, which shows what preprocessing made of an example."""
    nodes = [node("Cast", "x", "f", to=onnx.TensorProto.FLOAT), node("Flatten", "f", "y")]
    return save_model(path, nodes, [tensor("x", shape, dtype)], [tensor("y", ("n", "k"))])


def load(path, **keys):
    return load_model(ModelSettings(model=path, **keys))


def answer(model, *examples):
    return model.run([model.prepare(example) for example in examples])


def word_model(folder, length="t"):
    """A text model that counts "bad" and "good", with a `tokenizer.json` beside it."""
    words = {"[UNK]": 0, "[PAD]": 1, "[CLS]": 2, "bad": 3, "good": 4}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    start = [{"SpecialToken": {"id": "[CLS]", "type_id": 0}}]
    first, second = ({"Sequence": {"id": part, "type_id": i}} for i, part in enumerate("AB"))
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": 1, "content": "[PAD]", "special": True, **flags}],
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [*start, first],
            "pair": [*start, first, second],
            "special_tokens": {"[CLS]": {"id": "[CLS]", "ids": [2], "tokens": ["[CLS]"]}},
        },
        "model": {"type": "WordLevel", "vocab": words, "unk_token": "[UNK]"},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    nodes = [node("Gather", "w input_ids", "v"), node("ReduceSum", "v axis", "logits", keepdims=0)]
    names = ("input_ids", "attention_mask", "token_type_ids")
    inputs = [tensor(name, ("n", length), "int64") for name in names]
    weights = {"w": np.float32([[0, 0], [0, 0], [-2, -2], [1, 0], [0, 1]]), "axis": [1]}
    return save_model(folder / "model.onnx", nodes, inputs, [tensor("logits", ("n", 2))], weights)
