import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keepgate_models import InputError
from keepgate_models.tensors import TensorReader


def read(value, shape=(4,), dtype="float32"):
    return TensorReader("input", np.dtype(dtype), shape).read(value)


@pytest.mark.parametrize(
    "value",
    [[1, 2.0, 3, 4], [[1, 2], [3, 4]], [[1, 2, 3, 4]], (1, 2, 3, 4), np.arange(1, 5),
     list(np.float32([1, 2, 3, 4]))],
)  # fmt: skip
@pytest.mark.parametrize("shape", [(4,), (2, 2), (1, 2, 2)])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "uint8", "int64"])
def test_flat_and_nested_values_give_the_same_tensor(value, shape, dtype):
    tensor = read(value, shape, dtype)
    assert (tensor.shape, tensor.dtype) == ((1, *shape), dtype)
    assert tensor.ravel().tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ([1, 2, True, 4], "true at position 2"),
        ([1, "3", 3, 4], "'3' at position 1"),
        ([1, 2, 3, None], "null at position 3"),
        ([1, 2, 3, {}], "an object at position 3"),
        ([1, 2, 3, [4]], "a list at position 3"),
        ([[1, 2], [3, False]], "false at position 3"),
        (np.array([True] * 4), "true at position 0"),
        ([1, 2, 3, float("nan")], "NaN or infinity"),
        ([1, 2, float("-inf"), float("inf")], "NaN or infinity"),
        (np.full(4, np.nan, np.float32), "NaN or infinity"),
        ([1, 2, 3, 1e39], r"1e\+39, which does not fit the model's float32"),
        ([1, 2, 3, 10**400], "does not fit"),
        ([[1, 2], [3]], "ragged"),
        ([[1, 2], 3, 4], "ragged"),
        ([1, 2, 3], r"3 values in shape \[3\]; send one example: 4 values"),
        ([[1, 2, 3, 4]] * 2, "without the batch dimension"),
        ([], "0 values"),
        ("1234", "'1234', where a number belongs"),
        (None, "null"),
    ],
)
def test_bad_values_are_refused_by_cause(value, cause):
    with pytest.raises(InputError, match=cause):
        read(value)


@pytest.mark.parametrize(
    ("value", "dtype", "cause"),
    [
        (0.5, "int64", "fraction"),
        (256, "uint8", "from 0 to 255"),
        (-1, "uint8", "from 0 to 255"),
        (2**63, "int64", "does not fit"),
        (float(2**63), "int64", "does not fit"),
        (np.uint64(2**63), "int64", "does not fit"),
        (True, "int32", "whole number"),
        (2, "bool", "from 0 to 1"),
        (3, "object", "text"),
        ("\ud800", "object", "Unicode"),
        (b"\xff", "object", "Unicode"),
    ],
)
def test_a_value_must_fit_its_type(value, dtype, cause):
    with pytest.raises(InputError, match=cause):
        read(value, (1,), dtype)


def test_large_integers_booleans_and_text_arrive_exactly():
    assert read([2**63 - 1], (1,), "int64").item() == 2**63 - 1
    assert read([True, 0], (2,), "bool").tolist() == [[True, False]]
    assert read(np.array(["é".encode()], object), (1,), "object").tolist() == [["é"]]


def test_channels_last_is_not_scrambled_into_channels_first():
    with pytest.raises(InputError, match=r"shape \[4, 4, 3\].*shape \[3, 4, 4\]"):
        read(np.zeros((4, 4, 3)), (3, 4, 4))


def test_free_sizes_follow_the_example():
    assert read([1] * 6, (-1, 2)).shape == (1, 3, 2)
    assert read([[1] * 5] * 2, (1, -1, -1)).shape == (1, 1, 2, 5)
    assert read([[1, 2, 3]], (-1,)).shape == (1, 3)
    for value, shape in [([1] * 5, (-1, 2)), ([1] * 4, (-1, -1)), ([[1] * 3] * 2, (-1, 2))]:
        with pytest.raises(InputError, match="any"):
            read(value, shape)


def test_a_prepared_example_is_safe_from_its_callers_buffer():
    buffer = np.ones(4, np.float32)
    tensor = read(buffer)
    buffer[:] = 0
    assert tensor.sum() == 4


LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=2)


@settings(max_examples=300, deadline=None, database=None, derandomize=True)
@pytest.mark.filterwarnings("error")
@given(
    st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=2), max_leaves=4),
    st.sampled_from([(), (2,), (-1,), (2, -1)]),
    st.sampled_from(["float16", "float32", "int8", "uint64", "bool", "object"]),
)
def test_any_json_becomes_a_finite_tensor_or_an_input_error(value, shape, dtype):
    try:
        tensor = read(value, shape, dtype)
    except InputError:
        return
    assert (tensor.ndim, tensor.dtype) == (len(shape) + 1, dtype)
    assert dtype == "object" or np.isfinite(tensor).all()
