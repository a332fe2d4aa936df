"""Servers that fail, callers who leave, and the budgets, on the chat endpoint."""

import json
import socket
import threading

import openai
import pytest

from support.chat import (
    ENDING,
    HELLO,
    OPENING,
    USAGE,
    chat_config,
    chunk,
    says,
    streams,
    until_closed,
    waits_for,
)
from support.clouds import hang, reply, reset
from support.gateway import eventually

PRICES = {"limit": 1e6, "head_start": 1, "per_million_output_tokens": 1e6}
SECTIONS = {"cloud": {"retries": 1, "retry_budget": 1, "breaker_failures": 100, "spend": PRICES}}
FIRST, SECOND = chunk(content="first "), chunk(content="second")
ERROR = {"error": {"message": "overloaded"}}


@pytest.fixture
def unsure(rig):
    rig.edge.behave(says("edge guess", 0.5))
    return rig


def text_of(chunks):
    return "".join(each.choices[0].delta.content or "" for each in chunks)


def spent(rig):
    """In output tokens, once the ledger has been told."""
    return round(rig.gateway.http.get("/dashboard/overview").json()["cloud"]["spend"]["spent"] or 0)


def recorded(rig, decision_id):
    eventually(lambda: rig.gateway.http.get(f"/v1/decisions/{decision_id}").is_success)
    decision = rig.gateway.decision(decision_id)
    return decision["outcome"], decision["reason"]


def test_a_token_arrives_before_the_cloud_writes_the_next(unsure):
    go_on, before = threading.Event(), spent(unsure)
    unsure.cloud.behave(streams(OPENING, FIRST, waits_for(go_on), SECOND, *ENDING))
    stream = unsure.ask(stream=True)
    assert text_of([next(stream), next(stream)]) == "first "
    go_on.set()
    assert text_of(stream) == "second"
    assert unsure.cloud.bodies[0]["stream_options"] == {"include_usage": True}
    assert spent(unsure) - before == USAGE["completion_tokens"]


def test_events_may_be_split_anywhere(unsure):
    events = [OPENING, chunk(content="né "), chunk(content="\u2028ü"), ENDING[0]]
    lines = (f": ping\r\n\r\ndata:{json.dumps(e, ensure_ascii=False)}\r\n\r\n" for e in events)
    data = "".join(lines).encode()
    pieces = [step for at in range(0, len(data), 23) for step in (data[at : at + 23], 0.001)]
    unsure.cloud.behave(streams(*pieces))
    assert text_of(unsure.ask(stream=True)) == "né \u2028ü"


@pytest.mark.parametrize(
    "fault",
    [
        None,
        reply(ERROR, 500),
        reply(b"<html>"),
        streams(OPENING, ERROR),
        streams(OPENING, 0.01, reset),
        streams(OPENING),
        streams(OPENING, *ENDING),
    ],
)
def test_a_cloud_that_fails_before_its_first_token_falls_back(unsure, fault):
    unsure.cloud.behave(fault)
    stream = unsure.ask(stream=True)
    assert text_of(stream) == "edge guess"
    assert stream.response.headers["x-keepgate-outcome"] == "fallback"


@pytest.mark.parametrize("fault", [[ERROR], [0.2, reset], [], [b"data: {broken\n\n"]])
def test_a_cloud_that_fails_later_ends_the_stream_with_an_error(unsure, fault):
    before, seen = spent(unsure), []
    unsure.cloud.behave(streams(OPENING, FIRST, FIRST, FIRST, *fault))
    with pytest.raises(openai.APIError, match="broke off"):
        seen.extend(unsure.ask(stream=True))
    assert text_of(seen) == "first " * 3
    assert recorded(unsure, seen[0].id) == ("abstained", "cloud_cut_off")
    assert len(unsure.cloud.calls) == 1
    # The provider may have written on, so the whole reservation stands.
    assert spent(unsure) - before == 4096


def test_hanging_up_on_a_stream_stops_the_cloud_and_is_paid_for(unsure):
    closed, before = threading.Event(), spent(unsure)
    unsure.cloud.behave(streams(OPENING, until_closed(closed, FIRST)))
    with unsure.ask(stream=True) as stream:
        seen = [next(stream) for _ in range(6)]
    assert closed.wait(30)
    assert recorded(unsure, seen[0].id) == ("abstained", "caller_left")
    assert spent(unsure) - before == 4096


@pytest.mark.parametrize("side", ["edge", "cloud"])
def test_hanging_up_on_a_whole_answer_stops_the_server_at_work(unsure, side):
    closed, server = threading.Event(), getattr(unsure, side)
    server.behave(streams(until_closed(closed)))
    body = json.dumps({"messages": HELLO})
    with socket.create_connection(("127.0.0.1", unsure.gateway.port)) as caller:
        head = f"POST /v1/chat/completions HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n"
        caller.sendall((head + body).encode())
        eventually(lambda: server.calls)
    assert closed.wait(20)
    eventually(lambda: unsure.gateway.metric("keepgate_pending_examples") == 0)
    assert len(unsure.cloud.calls) == (side == "cloud")


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (None, "edge_failed"),
        (reply(ERROR, 500), "edge_failed"),
        (reply({"hello": 1}), "edge_failed"),
        (says("cut sh", 0.99, ending="length"), "edge_failed"),
        (says("no scores"), "no_confidence"),
    ],
)
def test_an_edge_that_fails_escalates(rig, fault, reason):
    rig.edge.behave(fault)
    assert recorded(rig, rig.ask().id) == ("escalated", reason)


@pytest.mark.slow
def test_a_hung_edge_escalates_and_is_then_left_alone(own_rig):
    rig = own_rig(chat={"deadline": "50ms"})
    rig.edge.behave(hang)
    for _ in range(8):
        assert rig.post().headers["x-keepgate-outcome"] == "escalated"
    assert len(rig.edge.calls) < 8


@pytest.mark.slow
def test_deadlines_are_to_the_first_token_and_between_tokens(own_rig):
    rig = own_rig(cloud={"deadline": "2s"})
    rig.edge.behave(says("edge guess", 0.5))
    rig.cloud.behave(streams(*[FIRST, 0.1] * 30, *ENDING))
    assert text_of(rig.ask(stream=True)) == "first " * 30
    rig.cloud.behave(streams(OPENING, until_closed(threading.Event())))
    assert text_of(rig.ask(stream=True)) == "edge guess"
    rig.cloud.behave(streams(FIRST, until_closed(threading.Event())))
    with pytest.raises(openai.APIError, match="cloud_timeout"):
        list(rig.ask(stream=True))


@pytest.mark.slow
def test_audits_the_breaker_and_a_reload(own_rig):
    cloud = {"breaker_failures": 2, "breaker_cooldown": "1h"}
    rig = own_rig(cloud=cloud, audit={"rate": 1})
    kept = next(rig.ask(stream=True, stream_options={"include_usage": True}, temperature=0.1))
    audited = eventually(lambda: rig.gateway.decision(kept.id)["cloud"])
    assert audited["prediction"] == "from the cloud"
    assert rig.cloud.bodies == [{"model": "large", "messages": HELLO, "temperature": 0.1}]

    go_on = threading.Event()
    rig.edge.behave(says("edge guess", 0.5))
    rig.cloud.behave(streams(FIRST, waits_for(go_on), SECOND, *ENDING))
    stream = rig.ask(stream=True)
    rig.gateway.reconfigure(chat_config(rig.edge, rig.cloud, cloud=cloud, chat={"model": "other"}))
    go_on.set()
    assert text_of(stream) == "first second"

    rig.cloud.behave(streams(FIRST))
    for _ in range(2):
        assert "cloud_cut_off" in rig.post(stream=True).text
    assert recorded(rig, rig.ask().id) == ("fallback", "cloud_breaker_open")
    assert rig.edge.bodies[-1]["model"] == "other"
    rig.gateway.stop()
    assert "Unclosed" not in rig.gateway.log
