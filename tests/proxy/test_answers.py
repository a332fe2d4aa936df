"""Which schemas are learned, and that a class stands for exactly one answer."""

import enum
import json
from typing import Literal

import jsonschema
import pydantic
import pytest

from keepgate.dialects.base import LocalAnswer
from keepgate.dialects.chat import ChatCompletions
from keepgate.dialects.decisions import Decisions
from keepgate.dialects.messages import Messages
from keepgate.dialects.responses import Responses
from keepgate.proxy.answer_form import AnswerForm, Unlearnable
from keepgate.proxy.prices import price_per_call, usage_of
from support.proxy import SCHEMA, chat


class Mood(enum.Enum):
    GOOD = "good"
    BAD = "bad"


class Inner(pydantic.BaseModel):
    mood: Mood | None
    stars: Literal[1, 2]


class Outer(pydantic.BaseModel):
    why: str
    inner: Inner
    spam: bool = False


def one_field(schema):
    return {"type": "object", "properties": {"a": schema}, "required": ["a"]}


@pytest.mark.parametrize(
    ("schema", "count"),
    [
        (SCHEMA, 6),
        (Outer.model_json_schema(), 3 * 2 * 3),
        (one_field({"enum": ["true", True, 1, "1", "", "a | b", "a", " a", None, "(absent)"]}), 10),
        ({"enum": ["x", "y"]}, 2),
    ],
)
def test_each_class_is_one_valid_answer(schema, count):
    form = AnswerForm(schema, ["why"])
    texts = [form.text_of(name) for name in form.classes]
    assert len(set(form.classes)) == len(set(texts)) == count
    assert [form.class_of(text) for text in texts] == form.classes
    for text in texts:
        jsonschema.validate(json.loads(text), schema)


def test_the_whole_answer_must_agree_but_for_its_order_and_what_may_be_empty():
    form = AnswerForm(Outer.model_json_schema(), ["why"])
    said = {"spam": True, "inner": {"stars": 2.0, "mood": "bad"}, "why": "Because."}
    assert form.class_of(json.dumps(said, indent=2)) == "bad | 2 | true"
    assert (
        form.text_of("bad | 2 | true") == '{"why":"","inner":{"mood":"bad","stars":2},"spam":true}'
    )
    for other in said | {"more": 1}, said | {"spam": "yes"}, said | {"inner": None}, [said], "{":
        assert form.class_of(other if other == "{" else json.dumps(other)) is None


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        (Outer.model_json_schema(), r"may_be_empty: \[why\]"),
        (one_field({"type": "number"}), "`a` is neither"),
        (one_field({"type": "string", "minLength": 1}), "`a` is neither"),
        (one_field({"$ref": "#"}), "nests too deeply"),
        (one_field({"$ref": "other.json"}), "cannot be read"),
        ({"anyOf": [{"$ref": "#"}] * 2}, "cannot be read|too large"),
        ({"type": "object"}, "neither"),
        (True, "cannot be read"),
    ],
)
def test_any_other_schema_says_why(schema, words):
    with pytest.raises(Unlearnable, match=words):
        AnswerForm(schema)


def completion(ending="stop", **message):
    return {"choices": [{"message": {"content": "a", **message}, "finish_reason": ending}]}


def response(status="completed", kind="output_text"):
    return {
        "status": status,
        "output": [{"type": "message", "content": [{"type": kind, "text": "a"}]}],
    }


def message(ending):
    return {"stop_reason": ending, "content": [{"type": "thinking"}, {"type": "text", "text": "a"}]}


@pytest.mark.parametrize(
    ("dialect", "reply", "answer"),
    [
        (ChatCompletions(), completion(), "a"),
        (ChatCompletions(), completion("length"), None),
        (ChatCompletions(), completion("content_filter"), None),
        (ChatCompletions(), completion(refusal="No."), None),
        (ChatCompletions(), completion(tool_calls=[{}]), None),
        (Responses(), response(), "a"),
        (Responses(), response("incomplete"), None),
        (Responses(), response(kind="refusal"), None),
        (Messages(), message("end_turn"), "a"),
        *((Messages(), message(each), None) for each in ("max_tokens", "refusal", "pause_turn")),
        (Decisions(), {"answers": [{"type": "predicate", "probability": 0.5}]}, '{"000": true}'),
        (Decisions(), {"answers": [{"type": "refusal"}]}, None),
    ],
)
def test_nothing_is_learned_from_a_reply_that_is_cut_off_or_refused(dialect, reply, answer):
    questions = [{"type": "predicate", "instructions": "So?"}]
    call = dialect.read_call(chat("", "x", None, input="x", questions=questions))
    assert dialect.read_answer(call, reply) == answer


TOOL = {"type": "function", "name": "f", "parameters": SCHEMA, "input_schema": SCHEMA}


@pytest.mark.parametrize(
    ("dialect", "fields"),
    [
        (ChatCompletions(), {"tools": [{"type": "function", "function": TOOL}]}),
        (ChatCompletions(), {"tools": [{"type": "custom"}], "tool_choice": "required"}),
        (ChatCompletions(), {"web_search_options": {}}),
        (Responses(), {"previous_response_id": "resp_1"}),
        (Responses(), {"conversation": "conv_1"}),
        (Responses(), {"prompt": {"id": "pmpt_1"}}),
        (Responses(), {"background": True}),
        (Responses(), {"tools": [{"type": "web_search"}], "tool_choice": "required"}),
        (Responses(), {"tools": [TOOL, TOOL], "tool_choice": "required"}),
        (Responses(), {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}),
        (Messages(), {"tools": [TOOL], "tool_choice": {"type": "auto"}}),
        (Messages(), {"messages": [{"role": "user", "content": "x"}, {"role": "assistant"}]}),
    ],
)
def test_calls_that_only_the_provider_can_answer(dialect, fields):
    plain = chat("", "x", None, input="x")
    assert dialect.read_call(plain).obstacle is None
    assert dialect.read_call(plain | fields).obstacle


def test_a_cache_mark_does_not_make_another_task():
    marked = [{"type": "text", "text": "Sort.", "cache_control": {"type": "ephemeral"}}]
    calls = [
        chat("", "x", None, system=each) for each in (marked, [{"type": "text", "text": "Sort."}])
    ]
    assert Messages().read_call(calls[0]).fixed == Messages().read_call(calls[1]).fixed


@pytest.mark.parametrize(
    "usage",
    [
        {
            "prompt_tokens": 1000,
            "completion_tokens": 10,
            "prompt_tokens_details": {"cached_tokens": 900},
        },
        {"input_tokens": 1000, "output_tokens": 10, "input_tokens_details": {"cached_tokens": 900}},
        {"input_tokens": 100, "output_tokens": 10, "cache_read_input_tokens": 900},
    ],
)
def test_cached_tokens_are_priced_as_the_provider_prices_them(usage):
    counted = usage_of({"usage": usage})
    price = price_per_call(counted, 1, "gpt-4o-mini", "https://api.openai.com")
    assert price == (pytest.approx((100 * 0.15 + 900 * 0.075 + 10 * 0.6) / 1e6), "OpenAI")
    assert price_per_call(counted, 1, "a-model-of-our-own", "http://127.0.0.1") is None
    assert price_per_call(usage_of({}), 0, "gpt-4o-mini", "https://api.openai.com") is None


def test_a_local_call_can_go_back_to_gemini_in_a_later_turn():
    forced = {"tools": [{"type": "function", "function": TOOL}], "tool_choice": "required"}
    for model, signed in ("gemini-3-flash", True), ("gpt-4o-mini", False):
        call = ChatCompletions().read_call(chat("", "x", None, model=model, **forced))
        reply = ChatCompletions().write_reply(call, LocalAnswer("id", 0, model, "{}", 0.9))
        assert ("thought_signature" in json.dumps(reply)) == signed


def test_a_mean_call_s_part_of_a_token_is_priced():
    counted = usage_of({"usage": {"prompt_tokens": 205, "completion_tokens": 14}})
    price = price_per_call(counted, 10, "gpt-4o-mini", "https://api.openai.com")
    assert 10 * price.dollars == pytest.approx((205 * 0.15 + 14 * 0.6) / 1e6)


def test_a_large_enum_that_many_fields_refer_to_is_not_spelt_out_for_each():
    fields = {f"f{n}": {"$ref": "#/$defs/e"} for n in range(300)}
    schema = {"properties": fields, "$defs": {"e": {"enum": list(range(5000))}}}
    with pytest.raises(Unlearnable, match="too large"):
        AnswerForm(schema)
