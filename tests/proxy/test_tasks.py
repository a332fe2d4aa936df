"""Which calls a running proxy answers itself, and which it never does. Tickets are synthetic."""

import asyncio
import itertools
import json
import random
import signal
import sqlite3
from contextlib import closing

import openai
import pytest
from aiohttp import web

from keepgate.core.errors import KeepgateError
from support.gateway import eventually, samples
from support.provider import KEY, Provider, team_of
from support.proxy import MAX_TOKENS, SCHEMA, Proxy, chat, new_prompt, outcome, tickets

TEMPLATE = "Which team should take this ticket?\n\n{}\n\nAnswer with one word."
EXPLAINED = SCHEMA | {"properties": SCHEMA["properties"] | {"why": {"type": "string"}}}
EXPLAINED["required"] = list(EXPLAINED["properties"])


def content(reply):
    return reply.json()["choices"][0]["message"]["content"]


def some(count, seed=1):
    return itertools.islice(tickets(seed), count)


@pytest.fixture(scope="module")
def learned(proxy):
    proxy.learn(prompt := new_prompt())
    return prompt


def never_kept(proxy, make, **options):
    return "kept" not in {outcome(proxy.post(make(text), **options)) for text in some(15)}


def test_a_local_answer_costs_no_call_and_is_counted_at_the_list_price(proxy, provider, learned):
    before, calls = proxy.task(learned), len(provider.seen)
    outcomes = [outcome(proxy.post(chat(learned, text))) for text in some(60)]
    task, kept = proxy.task(learned), outcomes.count("kept")
    assert len(provider.seen) - calls == 60 - kept < 60
    assert (task["requests"], task["kept"]) == (before["requests"] + 60, before["kept"] + kept)
    assert (task["state"], task["reason"]) == ("serving", None)
    assert 0 < task["differing_bound"] <= task["budget"] == 0.3
    # gpt-4o-mini: $0.15 and $0.60 for a million tokens in and out.
    assert task["money_saved"] == pytest.approx(task["kept"] * (1000 * 0.15 + 10 * 0.6) / 1e6)


@pytest.mark.parametrize(
    "change",
    [
        {"model": "gpt-4o"},
        {"temperature": 1.5},
        {"schema": SCHEMA | {"description": "Be strict."}},
        {"a_field_of_next_year": True},
        {"n": 2},
        {"logprobs": True},
        {"store": True},
        {"moderation": {"mode": "block"}},
    ],
)
def test_a_changed_call_goes_to_the_provider_from_the_first(proxy, learned, change):
    fields = dict(change)
    schema = fields.pop("schema", SCHEMA)
    reply = proxy.post(chat(learned, "refund my a the", schema, **fields))
    assert (reply.status_code, outcome(reply)) == (200, "relayed")
    assert "x-keepgate-task" not in reply.headers


def test_so_does_a_changed_prompt_and_not_a_changed_user_id(proxy, learned):
    assert outcome(proxy.post(chat(learned.replace("Sort", "sort"), "refund"))) == "relayed"
    assert outcome(proxy.post(chat(learned, "refund\nAnswer in French."))) == "relayed"
    users = itertools.count()
    proxy.until_kept(lambda text: proxy.post(chat(learned, text, user=str(next(users)))), most=200)


def test_what_the_encoder_cannot_read_whole_is_never_answered(proxy, learned):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    body = chat(learned, [{"type": "text", "text": "refund"}, image])
    assert outcome(proxy.post(body)) == "relayed"
    assert never_kept(proxy, lambda text: chat(learned, text + " a" * MAX_TOKENS))
    assert never_kept(proxy, lambda text: chat(learned, text + " " * 7000 + "urgent"))
    assert proxy.task(learned)["unread"] == 30


def test_keys(proxy, provider):
    other, prompt = "sk-other-0123456789abcdefghij", new_prompt()
    proxy.learn(prompt)
    assert {proxy.post(chat(prompt, text), key=other).status_code for text in some(30)} == {401}
    provider.keys.add(other)
    assert never_kept(proxy, lambda text: chat(prompt, text), key=other)

    provider.keys.remove(KEY)
    try:
        next(text for text in some(3000) if proxy.post(chat(prompt, text)).status_code == 401)
        assert {proxy.post(chat(prompt, text)).status_code for text in some(50)} == {401}
    finally:
        provider.keys.add(KEY)
    proxy.until_kept(lambda text: proxy.post(chat(prompt, text)))
    for path in [proxy.log_path, *filter(lambda each: each.is_file(), proxy.data.rglob("*"))]:
        assert not any(key.encode() in path.read_bytes() for key in (KEY, other))
    assert b"Sort ticket" not in proxy.log_path.read_bytes()
    assert not proxy.data.stat().st_mode & 0o077


def test_a_refusal_on_any_route_ends_local_answers_until_the_key_is_accepted(
    proxy, provider, learned
):
    provider.keys.remove(KEY)
    try:
        assert proxy.http.get("/v1/models").status_code == 401
        assert {proxy.post(chat(learned, text)).status_code for text in some(20)} == {401}
    finally:
        provider.keys.add(KEY)
    assert proxy.post(chat(learned, "refund")).is_success


def test_while_the_provider_fails_its_errors_reach_the_caller(proxy, provider):
    async def overloaded(request):
        return web.Response(status=429, text="slow down", headers={"retry-after": "20"})

    proxy.learn(prompt := new_prompt())
    provider.special["/v1/chat/completions"] = overloaded
    try:
        next(text for text in some(3000) if proxy.post(chat(prompt, text)).status_code == 429)
        replies = [proxy.post(chat(prompt, text)) for text in some(20)]
    finally:
        provider.special.clear()
    assert {(r.status_code, r.text, r.headers["retry-after"]) for r in replies} == {
        (429, "slow down", "20")
    }
    assert proxy.post(chat(prompt, "refund")).is_success
    stats = proxy.http.get("/keepgate/v1/stats", params={"model": proxy.task(prompt)["id"]}).json()
    assert (stats["autopilot"]["fallbacks"], stats["autopilot"]["abstained"]) == (0, 21)


@pytest.mark.slow
def test_a_stream_is_learned_from_though_its_client_hangs_up_at_the_last_event(proxy, provider):
    async def slow_to_close(request):
        stream = web.StreamResponse(headers={"content-type": "text/event-stream"})
        events = provider._completions(await request.json())[1]
        await stream.prepare(request)
        await stream.write("".join(events).encode())
        await asyncio.sleep(0.02)
        return stream

    def ask(text):
        body = chat(prompt, text, stream=True)
        with proxy.http.stream("POST", "/slow/chat/completions", json=body) as reply:
            next(line for line in reply.iter_lines() if "[DONE]" in line)
        return reply

    prompt = new_prompt()
    provider.special["/slow/chat/completions"] = slow_to_close
    try:
        proxy.until_kept(ask, most=1000)
    finally:
        provider.special.clear()


def test_calls_with_a_prefilled_answer_are_listed_together_with_their_reason(proxy):
    def prefilled(text):
        body = chat(prompt, text)
        return body | {"messages": [*body["messages"], {"role": "assistant", "content": "{"}]}

    prompt = new_prompt()
    assert never_kept(proxy, prefilled)
    assert proxy.task(prompt)["requests"] == 15
    assert "not a user's" in proxy.task(prompt)["reason"]


@pytest.mark.slow
def test_a_mixed_stream_with_a_noisy_teacher(tmp_path):
    draw, prompts = random.Random(0), {name: new_prompt() for name in ("schema", "explained")}
    kinds = {
        "schema": lambda text: chat(prompts["schema"], text),
        "explained": lambda text: chat(prompts["explained"], text, EXPLAINED),
        "template": lambda text: chat("", TEMPLATE.format(text), None),
        "chat": lambda text: chat("", f"{draw.random()} a question", None),
        "embeddings": lambda text: {"model": "m", "input": text},
    }
    kept, differing, requests = (dict.fromkeys(kinds, 0) for _ in range(3))
    with Provider() as provider, Proxy(tmp_path, provider.url, budget=0.12) as proxy:
        for text in some(2500):
            kind = draw.choice([*kinds, "schema", "template"])
            team = "outage" if draw.random() < 0.05 else team_of(text)
            provider.teacher = lambda a, t=team: a | {"team": t} if isinstance(a, dict) else a and t
            path = "/v1/embeddings" if kind == "embeddings" else "/v1/chat/completions"
            reply = proxy.post(kinds[kind](text), path).raise_for_status()
            requests[kind] += 1
            if outcome(reply) == "kept":
                kept[kind] += 1
                said = content(reply) if kind == "template" else json.loads(content(reply))
                differing[kind] += said not in (team, {"team": team, "urgent": "urgent" in text})
        listed = proxy.summary()["tasks"]
    assert {kind for kind in kinds if kept[kind]} == {"schema", "template"}
    # The promise holds with 95% confidence, and this teacher's noise alone stays under it.
    assert all(differing[kind] <= 0.12 * requests[kind] for kind in kinds)
    assert sorted(task["kept"] for task in listed) == [0, 0, *sorted(filter(None, kept.values()))]
    reasons = sorted(task["reason"] for task in listed if task["state"] == "relayed")
    assert "`why` is free text" in reasons[0] and "replies are free text" in reasons[1]


def test_a_task_is_a_cascade_with_figures_labels_a_review_queue_and_metrics(proxy, learned):
    text, reply = proxy.until_kept(lambda text: proxy.post(chat(learned, text)))
    id, task = reply.headers["x-keepgate-id"], {"model": reply.headers["x-keepgate-task"]}
    label = {"id": id, "label": f"{team_of(text)} | {json.dumps('urgent' in text)}"}
    assert proxy.http.post("/keepgate/v1/feedback", json=label).json() == {"accepted": 1}
    assert proxy.http.get(f"/keepgate/v1/decisions/{id}").json()["label"] == label["label"]
    stats = proxy.http.get("/keepgate/v1/stats", params=task).json()
    assert stats["sources"]["truth"]["labels"] == 1
    assert stats["savings"]["price_per_call"] == pytest.approx(0.000156)
    queue = proxy.http.post("/keepgate/dashboard/review", params=task, json={"reviewer": "r"})
    assert len(queue.json()["item"]["classes"]) == 6 and queue.json()["item"]["input"]
    assert proxy.http.get("/keepgate/dashboard/overview", params=task).json()["stats"]
    scraped = proxy.http.get("/keepgate/metrics").text
    assert f'keepgate_autopilot_budget_ratio{{cascade="{task["model"]}"}} 0.3' in scraped
    assert (
        samples(scraped)["keepgate_proxy_calls_total", frozenset({("outcome", "kept")})]
        >= stats["savings"]["kept"]
    )
    assert "/v1/tasks" in proxy.http.get("/keepgate/openapi.json").json()["paths"]
    assert proxy.http.get("/keepgate/v1/stats", params={"model": "none"}).status_code == 404


@pytest.mark.slow
def test_the_config_applies_while_it_runs(provider, tmp_path):
    def edit(text):
        applied = proxy.log_path.read_text().count("config is in force")
        proxy.config.write_text(text)
        eventually(lambda: proxy.log_path.read_text().count("config is in force") > applied)

    def explained(text):
        return chat(prompt, text, EXPLAINED)

    prompt = new_prompt()
    with Proxy(tmp_path, provider.url) as proxy:
        assert never_kept(proxy, explained)
        listed = proxy.task(prompt)
        assert "may_be_empty: [why]" in listed["reason"]
        edit(f"tasks: {{{listed['id']}: {{may_be_empty: [why]}}, typo: {{enabled: false}}}}")
        _, reply = proxy.until_kept(lambda text: proxy.post(explained(text)))
        assert list(json.loads(content(reply)).items())[2] == ("why", "")
        assert "typo" in proxy.summary()["warnings"][0]

        id = proxy.task(prompt)["id"]
        edit(f"may_be_empty: [why]\ntasks: {{{id}: {{enabled: false}}}}")
        assert never_kept(proxy, explained)
        assert "switched off" in proxy.task(prompt)["reason"]

        edit(f"may_be_empty: [why]\ntasks: {{{id}: {{budget: 0.001}}}}")
        assert never_kept(proxy, explained)
        assert (proxy.task(prompt)["budget"], proxy.task(prompt)["unread"]) == (0.001, 0)

        proxy.config.write_text("tasks: {x: {enable: false}}")
        eventually(lambda: "did you mean enabled" in "".join(proxy.summary()["warnings"]))
        assert proxy.task(prompt)["budget"] == 0.001


@pytest.mark.slow
def test_keys_that_belong_together_share_a_task_and_each_is_shown_to_the_provider(
    provider, tmp_path
):
    prompt, second = new_prompt(), "sk-second-0123456789abcdefghij"
    with Proxy(tmp_path, provider.url, "share_between_keys: true") as proxy:
        proxy.learn(prompt)
        assert {proxy.post(chat(prompt, t), key=second).status_code for t in some(20)} == {401}
        provider.keys.add(second)
        assert outcome(proxy.post(chat(prompt, "refund"), key=second)) == "relayed"
        proxy.until_kept(lambda text: proxy.post(chat(prompt, text), key=second))
        assert proxy.task(prompt)["state"] == "serving"


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_restart_keeps_the_task_and_asks_the_provider_about_the_key(provider, tmp_path, how):
    prompt = new_prompt()
    with Proxy(tmp_path, provider.url) as proxy:
        proxy.learn(prompt)
        before = proxy.task(prompt)
        with closing(sqlite3.connect(proxy.data / "keepgate.db")) as ledger:
            query = "SELECT 1 FROM keepgate_tasks WHERE record ->> 'kept' = ?"
            eventually(lambda: ledger.execute(query, [before["kept"]]).fetchall())
        if how == signal.SIGTERM:
            with pytest.raises(KeepgateError, match="another proxy uses"):
                Proxy(tmp_path, provider.url).start()
        proxy.stop(how)
        after = proxy.start().task(prompt)
        assert [after[key] for key in ("id", "requests", "kept", "money_saved")] == [
            before[key] for key in ("id", "requests", "kept", "money_saved")
        ]
        assert outcome(proxy.post(chat(prompt, "refund"))) == "relayed"
        proxy.until_kept(lambda text: proxy.post(chat(prompt, text)))


@pytest.mark.slow
def test_calls_are_relayed_while_the_ledger_is_locked(provider, tmp_path):
    prompt = new_prompt()
    with Proxy(tmp_path, provider.url, "ledger: {timeout: 200ms}") as proxy:
        proxy.learn(prompt)
        with closing(sqlite3.connect(proxy.data / "keepgate.db", timeout=30)) as ledger:
            ledger.execute("BEGIN EXCLUSIVE")
            replies = [proxy.post(chat(prompt, text)).raise_for_status() for text in some(20)]
            assert {outcome(reply) for reply in replies[1:]} == {"relayed"}
            assert "ledger" in proxy.task(prompt)["reason"]
        eventually(lambda: outcome(proxy.post(chat(prompt, "refund my a the"))) == "kept")


@pytest.mark.slow
def test_a_local_response_id_works_in_later_calls_and_after_a_restart(provider, tmp_path):
    ask = {"model": "gpt-4o-mini", "instructions": new_prompt()}
    with Proxy(tmp_path, provider.url) as proxy:
        text, reply = proxy.until_kept(lambda t: proxy.post(ask | {"input": t}, "/v1/responses"))
        proxy.stop()
        proxy.start()
        http = openai.DefaultHttpxClient(trust_env=False)
        options = {"base_url": f"{proxy.url}/v1", "max_retries": 0, "http_client": http}
        responses, id = openai.OpenAI(api_key=KEY, **options).responses, reply.json()["id"]
        stored, later = responses.retrieve(id), [{"role": "user", "content": "And why?"}]
        assert stored.output_text == team_of(text)
        assert list(responses.retrieve(id, stream=True))[-1].response == stored
        assert [item.content[0].text for item in responses.input_items.list(id)] == [text]

        turn = [{"role": "user", "content": text}]
        turn += [{"type": "message", "role": "assistant", "content": team_of(text)}]
        reference = {"type": "item_reference", "id": stored.output[0].id}
        for fields in (
            {"previous_response_id": id, "input": "And why?"},
            {"input": [turn[0], *stored.output, *later]},
            {"input": [turn[0], reference, *later]},
        ):
            assert responses.create(model="m", **fields).output_text
            assert json.loads(provider.seen[-1].body) == {"model": "m", "input": turn + later}

        # A key may lack the right to one route, and be good for all others.
        provider.special["/v1/files"] = lambda _: asyncio.sleep(0, web.Response(status=403))
        assert proxy.http.get("/v1/files").status_code == 403
        provider.special.clear()
        assert responses.create(model="m", previous_response_id=id, input="And why?").output_text
        assert responses.retrieve(id) == stored

        provider.keys.add(stranger := "sk-stranger-0123456789abcdefghij")
        with pytest.raises(openai.NotFoundError):
            openai.OpenAI(api_key=stranger, **options).responses.retrieve(id)
        responses.delete(id)
        with pytest.raises(openai.NotFoundError):
            responses.retrieve(id)


def test_its_status_gives_the_recent_share_and_invites_labels(proxy, learned):
    proxy.until_kept(lambda text: proxy.post(chat(learned, text)))
    [status] = proxy.http.get("/keepgate/v1/status").json()["cascades"]
    assert "Label about 100 answers, in the task's review queue" in status["next_step"]["headline"]
    assert "were answered locally" in status["local"]["notes"][1]


def test_a_tasks_page_and_stats_advise_nothing_that_only_a_gateway_has(proxy, provider):
    proxy.learn(prompt := new_prompt())
    task = {"model": proxy.task(prompt)["id"]}
    stats = proxy.http.get("/keepgate/v1/stats", params=task).json()
    assert "`POST /keepgate/v1/feedback`" in stats["verdict"]["next_step"]

    provider.special["/v1/chat/completions"] = lambda _: asyncio.sleep(0, web.Response(status=500))
    try:
        replies = (proxy.post(chat(prompt, text)) for text in some(3000))
        assert len(list(itertools.islice(filter(lambda r: r.is_error, replies), 5))) == 5
    finally:
        provider.special.clear()
    status = proxy.http.get("/keepgate/dashboard/overview", params=task).json()["status"]
    [problem] = status["problems"]
    assert problem["detail"] == "Callers get its errors as they are."
    assert problem["next_step"].startswith("Check the provider's status page")
