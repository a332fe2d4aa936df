"""One caller's input never changes another's answer, however the model was exported."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from support.onnx_models import answer, echo_model, linear_model, load, node, save_model, tensor

ROWS = [[3, 0], [0, 1], [2, 0], [0, 4], [5, 0]]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.mark.parametrize("shape", [(1, 2), (4, 2), (2, 2), ("n", 2), (None, 2), (2,)])
def test_five_rows_give_five_answers_in_order_whatever_the_batch_size(path, shape):
    output = answer(load(echo_model(path, shape), scores="logits"), *ROWS)
    assert output.predictions == [0, 1, 0, 1, 0]
    assert output.logits.tolist() == output.outputs["y"].tolist() == ROWS


def test_a_batch_of_one_traced_into_a_reshape_still_serves_many(path):
    nodes = [node("Reshape", "x s", "y")]
    save_model(path, nodes, [tensor("x", ("n", 2))], [tensor("y", ("m", "k"))], {"s": [1, -1]})
    assert answer(load(path, scores="logits"), *ROWS).logits.tolist() == ROWS


def test_a_squeezed_output_keeps_its_rows(path):
    save_model(path, [node("Squeeze", "x", "y")], [tensor("x", ("n", 2))], [tensor("y", None)])
    model = load(path, scores="logits")
    assert answer(model, *ROWS).logits.tolist() == ROWS
    assert answer(model, ROWS[0]).logits.tolist() == ROWS[:1]


@pytest.mark.parametrize("batch", ["n", 2])
def test_a_dynamically_quantised_row_is_the_same_beside_a_far_larger_one(path, batch):
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic

    source = linear_model(path.with_name("float.onnx"), [[1, -1], [-2, 2], [0.5, 0]], batch)
    quantize_dynamic(source, path)
    small, large = [0.9, 0.1, 0.4], [900, 100, 300]
    model = load(path)
    alone, beside = answer(model, small), answer(model, small, large)
    assert alone.confidence[0] == beside.confidence[0]
    assert alone.logits[0] == pytest.approx([0.9, -0.7], abs=0.02)
    shared = onnxruntime.InferenceSession(path).run(None, {"x": np.float32([small, large])})[0]
    assert shared[0] != pytest.approx([0.9, -0.7], abs=0.2)


def test_a_statically_quantised_graph_is_served(path):
    nodes = [
        node("QuantizeLinear", "x s z", "q"),
        node("DequantizeLinear", "q s z", "d"),
        node("MatMul", "d w", "y"),
    ]
    weights = {"s": np.float32(0.5), "z": np.int8(0), "w": np.eye(2, dtype=np.float32)}
    save_model(path, nodes, [tensor("x", ("n", 2))], [tensor("y", ("n", 2))], weights)
    assert answer(load(path), *ROWS).logits.tolist() == ROWS


def test_any_other_graph_that_mixes_rows_is_found_out_at_start(path):
    nodes = [node("ReduceMax", "x", "top"), node("Div", "x top", "y")]
    save_model(path, nodes, [tensor("x", ("n", 2))], [tensor("y", ("n", 2))])
    assert answer(load(path, scores="logits"), [2, 1], [100, 0]).logits[0].tolist() == [1, 0.5]


def embedding_model(path):
    nodes = [
        node("Gather", "table ids", "vectors"),
        node("Cast", "mask", "weight", to=onnx.TensorProto.FLOAT),
        node("Einsum", "vectors weight", "logits", equation="ntk,nt->nk"),
    ]
    inputs = [tensor("ids", ("n", "t"), "int64"), tensor("mask", ("n", "t"), "int32")]
    outputs = [tensor("vectors", ("n", "t", 2)), tensor("logits", ("n", 2))]
    return save_model(path, nodes, inputs, outputs, {"table": np.float32([[1, 0], [0, 1], [0, 5]])})


def test_rows_of_different_lengths_come_back_in_order(path):
    rows = [[0], [1, 1], [2], [0, 0, 0], [0, 2]]
    output = answer(load(embedding_model(path)), *({"ids": r, "mask": [1] * len(r)} for r in rows))
    assert output.logits.tolist() == [[1, 0], [0, 2], [0, 5], [3, 0], [1, 5]]
    assert output.features is None


def test_a_row_that_makes_the_runtime_raise_costs_no_other_its_answer(path, capfd):
    model = load(embedding_model(path))
    output = answer(model, *({"ids": [token], "mask": [1]} for token in (0, 99, 1)))
    assert output.predictions == [0, None, 1]
    assert np.isnan(output.confidence).tolist() == [False, True, False]
    assert "out of data bounds" in output.fault
    alone = answer(model, {"ids": [99], "mask": [1]})
    assert alone.predictions == [None]
    assert np.isnan(alone.logits).tolist() == np.isnan(alone.outputs["logits"]).tolist() == [[1, 1]]
    assert capfd.readouterr().err == ""


def test_threads_can_share_a_model(path):
    model = load(linear_model(path, np.eye(2)), threads=2)
    with ThreadPoolExecutor(4) as pool:
        logits = pool.map(lambda i: answer(model, [i, 0]).logits[0, 0], range(200))
    assert list(logits) == list(range(200))
