import pytest

from keepgate.core.errors import RequestError
from keepgate.kinds.compare import Result, compare
from keepgate.kinds.read import read_answer
from support.toolcalls import START, call

ALARM = call("set_alarm", time="7am", repeat=True)


@pytest.mark.parametrize(
    ("answer", "label", "result", "tool_level", "full_call"),
    [
        ([ALARM], [ALARM], Result.RIGHT, True, True),
        ([call("set_alarm", repeat=True, time="7am")], [ALARM], Result.RIGHT, True, True),
        (
            [call("set_alarm", time="8am", repeat=True)],
            [ALARM],
            Result.WRONG_ARGUMENTS,
            True,
            False,
        ),
        ([call("set_alarm", time="7am", repeat=1)], [ALARM], Result.WRONG_ARGUMENTS, True, False),
        ([call("set_alarm", time="7am")], [ALARM], Result.WRONG_ARGUMENTS, True, False),
        ([START], [ALARM], Result.WRONG, False, False),
        ([START], [], Result.WRONG, False, False),
        ([START, START], [START], Result.WRONG, False, False),
        ([START, ALARM], [ALARM, START], Result.RIGHT, True, True),
        ([], [], Result.RIGHT_NO_TOOL, True, True),
        ([], [ALARM], Result.MISSED_CALL, False, False),
        (None, [], Result.WRONG, False, False),
        (3, "3", Result.RIGHT, True, True),
        ("set_alarm", [ALARM], Result.WRONG, False, False),
    ],
)
def test_result_and_both_levels(answer, label, result, tool_level, full_call):
    found = compare(answer, label)
    assert (found, found.correct_tool, found.correct) == (result, tool_level, full_call)


def test_arguments_compare_as_parsed_values():
    text = '{ "level":30.0, "where": {"floor": 1, "room": "caf\\u00e9"} }'
    sent = [{"id": "call_9", "type": "function", "function": {"name": "dim", "arguments": text}}]
    label = [call("dim", where={"room": "café", "floor": 1}, level=30)]
    assert compare(read_answer(sent), label) is Result.RIGHT
    assert compare([call("dim", level="30")], [call("dim", level=30)]) is Result.WRONG_ARGUMENTS


@pytest.mark.parametrize(
    "value",
    [{"name": "stop"}, [{"name": "stop", "arguments": None}], [{"name": "stop", "arguments": ""}]],
)
def test_ways_to_write_a_call_without_arguments(value):
    assert read_answer(value) == [call("stop")]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (None, "null is not an answer"),
        (float("nan"), "not an answer"),
        (["set_alarm"], "not a tool call"),
        ([{"arguments": {}}], "not a tool call"),
        ([{"name": "a", "args": {"x": 1}}], "unknown key 'args'"),
        ([{"name": "a", "arguments": "{x: 1"}], "not JSON"),
        ([{"name": "a", "arguments": '{"x": NaN}'}], "not JSON"),
        ([{"name": "a", "arguments": "[" * 100_000}], "not JSON"),
        ([{"name": "a", "arguments": [1]}], "give an object"),
        ([call("a", x=float("inf"))], "not a JSON value"),
        ([{"name": "a", "arguments": '{"x":' + "[" * 50 + "]" * 50 + "}"}], "levels deep"),
    ],
)
def test_what_is_not_an_answer_is_refused(value, message):
    with pytest.raises(RequestError, match=message):
        read_answer(value)
