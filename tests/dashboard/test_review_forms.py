"""Each review form in a real browser, on synthetic decisions: what is shown is what is stored."""

import json
import random
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from support.browser import DESKTOP, PHONE, visit
from support.detectors import box, photo
from support.gateway import Gateway, eventually, own
from support.photos import as_text, ramps, saved
from support.reviewing import drawn_boxes, go_back, press, ready, said, shown_id
from support.toolcalls import START, TOOLS, call

pytestmark = pytest.mark.slow

KIND = """
from keepgate import AnswerKind

class Anything(AnswerKind):
    def __init__(self, settings):
        pass

    def read(self, value):
        return value
"""
TWO = ["person", "<b>dog"]
FOUND = {"input": photo(), "edge": {"prediction": [box(0.9), box(0.1)]}}
ASKED = {"input": None, "messages": [{"role": "user", "content": "Capital of Australia?"}]}
# For each form: the edge's config, and a request.
FORMS = {
    "class": ({"labels": ["person", "pet"]}, own("pet", 0.9)),
    "any-class": ({}, own("pet", 0.9)),
    "labels": ({"task": "labels", "labels": ["indoor", "<b>person", "pet"]}, own(["pet"], 0.9)),
    "any-labels": ({"task": "labels"}, own(["pet"], 0.9)),
    "text": ({"task": "text"}, own("<b>Sydney</b>", 0.9)),
    "chat": ({"task": "chat"}, own("Sydney", 0.9, **ASKED, tools=TOOLS)),
    "chat-call": ({"task": "chat"}, own([START], 0.9, **ASKED, tools=TOOLS)),
    "calls": ({"task": "tools"}, own([START], 0.9, tools=TOOLS)),
    "json": ({"task": "kind.py:Anything"}, own({"a": 1}, 0.9)),
    "present": ({"task": "boxes", "boxes": {"classes": ["person"]}}, FOUND),
    "which": ({"task": "boxes", "boxes": {"classes": TWO}}, FOUND),
    "count": ({"task": "boxes", "boxes": {"question": "count", "classes": ["person"]}}, FOUND),
    "counts": ({"task": "boxes", "boxes": {"question": "count", "classes": TWO}}, FOUND),
    "frame": ({"task": "boxes", "boxes": {"question": "frame"}}, FOUND),
}
CONFIG = {
    "cascades": {
        name: {"edge": edge, "policy": {"high": 0.8}} for name, (edge, _) in FORMS.items()
    },
    "ledger": {"store_inputs": True},
}


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    folder = tmp_path_factory.mktemp("review")
    (folder / "kind.py").write_text(KIND)
    with Gateway(folder, CONFIG) as running:
        yield running


@pytest.fixture
def review(browser, gateway):
    """Opens the queue on new decisions. Each of `changes` alters the form's usual request."""

    @contextmanager
    def opened(form, *changes, viewport=DESKTOP):
        requests = [FORMS[form][1] | {"model": form} | each for each in changes or [{}]]
        ids = [gateway.predict(request)["id"] for request in requests]
        try:
            with visit(browser, gateway.url, viewport, path=f"/review?model={form}") as page:
                page.click("#review-start")
                ready(page)
                yield page, lambda id=ids[0]: gateway.decision(id)
        finally:
            # So that the next test finds an empty queue.
            gateway.feedback([{"id": each, "correct": True} for each in ids])

    return opened


def test_a_typo_that_is_corrected_after_its_warning_is_not_stored(review):
    with review("class") as (page, stored):
        page.keyboard.type("tpersn")
        press(page, "Enter", "The model has no class 'persn'. Did you mean 'person'?")
        page.keyboard.type("x")
        said(page, "Changed, and not saved yet.")
        page.get_by_role("button", name="Save mine anyway").click()
        said(page, "The model has no class 'persnx'.")
        page.get_by_label("The true class").fill("person")
        page.get_by_role("button", name="Save mine anyway").click()
        said(page, "Saved: person")
        assert stored()["label"] == "person"


def test_back_restores_the_ticks(review):
    with review("labels") as (page, stored):
        expect(page.get_by_role("checkbox", checked=True)).to_have_count(0)
        page.keyboard.type("31")
        press(page, "Enter", "Saved: indoor, pet")
        go_back(page)
        page.get_by_role("checkbox", name="<b>person").click()
        press(page, "Enter", "to indoor, <b>person, pet")
        assert stored()["label"] == ["indoor", "<b>person", "pet"]


def test_without_listed_classes_the_models_start_out_ticked(review):
    with review("any-labels") as (page, stored):
        expect(page.get_by_role("checkbox", name="pet")).to_be_checked()
        page.keyboard.press("1")
        press(page, "Enter", "Saved: none")
        assert (stored()["label"], stored()["correct"]) == ([], False)


def test_typing_replaces_the_answer_and_a_verdict_replaces_the_typing(review):
    with review("chat") as (page, stored):
        expect(page.locator("#review pre")).to_have_text(["Capital of Australia?", "Sydney"])
        page.keyboard.type("tCanberra")
        press(page, "Enter", "Saved: Canberra")
        assert (stored()["label"], stored()["correct"]) == ("Canberra", False)
        go_back(page)
        page.keyboard.type("tsydney")
        press(page, "Enter", "to sydney")
        go_back(page)
        press(page, "y", "Changed from sydney to right")
        assert (stored()["label"], stored()["correct"]) == (None, True)


def test_a_count_has_all_its_digits_even_just_after_a_label(review):
    with review("count", {}, {}) as (page, stored):
        first = shown_id(page)
        page.clock.install(time=0)
        page.clock.pause_at(3600)
        page.keyboard.type("24")
        press(page, "Enter", "Saved: person: 24")
        expect(page.locator("#review-input")).not_to_contain_text(first)
        second = shown_id(page)
        page.keyboard.type("1")
        page.clock.resume()
        ready(page)
        page.keyboard.type("3")
        press(page, "Enter", "Saved: person: 13")
        assert [len(stored(each)["label"]) for each in (first, second)] == [24, 13]


def test_a_chats_right_call_is_picked_from_the_requests_tools(review):
    with review("chat") as (page, stored):
        page.keyboard.type("t" + json.dumps(START))
        press(page, "Enter", "This looks like a tool call")
        page.keyboard.press("Escape")
        page.keyboard.press("c")
        tool = page.get_by_label("The right tool")
        names = ["Choose a tool", "control_vacuum", "unlock_door"]
        expect(tool.locator("option")).to_have_text(names)
        tool.select_option("control_vacuum")
        page.get_by_role("combobox", name="action").fill("strat")
        press(page, "Enter", "'strat' is not one of ['start', 'stop']")
        page.get_by_role("combobox", name="action").fill("start")
        page.get_by_role("button", name="Add another call").click()
        tool.last.select_option("unlock_door")
        page.get_by_role("button", name="Save", exact=True).click()
        said(page, "Saved")
        assert stored()["label"] == [START, call("unlock_door")]


def test_a_chats_call_that_is_given_again_counts_as_right(review):
    answer = [
        call("control_vacuum", action="start", room="a\n b "),
        call("control_vacuum", room=""),
    ]
    with review("chat-call", own(answer, 0.9, **ASKED)) as (page, stored):
        page.keyboard.press("c")
        page.get_by_role("button", name="Save", exact=True).click()
        said(page, "Saved")
        assert (stored()["label"], stored()["correct"]) == (answer, True)


# Whether the element's first and last characters can be seen, and how far right each is.
ENDS = """element => [0, -1].map(at => {
    const [range, text] = [new Range(), element.firstChild];
    range.setStart(text, at ? text.length - 1 : 0);
    range.setEnd(text, at ? text.length : 1);
    const { x, y, width, height } = range.getBoundingClientRect();
    return { x, seen: document.elementFromPoint(x + width / 2, y + height / 2) === element };
})"""


@pytest.mark.parametrize("viewport", [DESKTOP, PHONE])
def test_a_long_prompts_question_is_in_view_and_arabic_runs_from_the_right(review, viewport):
    prompt = "Some context. " * 1800 + "What is the capital of Egypt?"
    asked = own("القاهرة Cairo هي العاصمة!", 0.9, messages=[{"role": "user", "content": prompt}])
    with review("chat", asked | {"input": None}, viewport=viewport) as (page, _):
        question, answer = page.locator("#review pre").all()
        expect(page.get_by_text("Scroll up for the rest")).to_be_visible()
        assert question.inner_text() == prompt
        assert [end["seen"] for end in question.evaluate(ENDS)] == [False, True]
        first, last = answer.evaluate(ENDS)
        assert first["x"] > last["x"] > answer.bounding_box()["x"] + 50


@pytest.mark.parametrize("kind", ["JPEG", "WEBP", "PNG"])
def test_boxes_fit_a_photo_that_is_stored_on_its_side(review, kind):
    found = {"prediction": [box(0.9, corners=(100, 50, 200, 200)), box(0.1)]}
    request = {"input": as_text(saved(ramps(400, 200), kind, 6)), "edge": found}
    with review("frame", request) as (page, _):
        [(name, corners)] = drawn_boxes(page)
        assert (name, corners) == ("person", pytest.approx([0.25, 0.25, 0.5, 1], abs=0.01))
        page.keyboard.press("h")
        expect(page.locator("#review .found")).to_be_hidden()


def test_a_wide_photo_zooms_to_where_it_is_clicked_with_its_boxes(review):
    found = {"prediction": [box(0.9, corners=(3600, 100, 3640, 200))]}
    with review("present", {"input": photo(4000, 400), "edge": found}) as (page, _):
        drawn, picture = page.locator("#review .found"), page.locator("#review img")
        before, at = drawn_boxes(page), drawn.bounding_box()
        page.mouse.click(at["x"], at["y"])
        assert picture.bounding_box()["width"] == 4000
        expect(drawn).to_be_in_viewport()
        assert drawn_boxes(page)[0][1] == pytest.approx(before[0][1], abs=0.01)
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        page.keyboard.press("z")
        assert picture.bounding_box()["width"] < DESKTOP["width"]


def test_each_class_is_named_on_its_own_checkbox(review):
    with review("which") as (page, stored):
        boxes = page.get_by_role("checkbox")
        expect(boxes.locator("bdi")).to_have_text(TWO)
        assert all(each.bounding_box()["width"] < 150 for each in boxes.all())
        page.get_by_text("<b>dog").click()
        press(page, "Enter", "Saved: person: no, <b>dog: yes")
        assert stored()["correct"] is False


def test_buttons_stay_put_through_traffic_warnings_and_other_inputs(review, gateway):
    # The photo comes first, and is tall enough to scroll the page.
    with review("class", {"input": photo(90, 900)}) as (page, _):
        others = [
            FORMS["class"][1] | {"model": "class"} | more
            for more in ({}, {"input": "long " * 3000})
        ]
        others = [gateway.predict(each)["id"] for each in others]

        def places():
            ready(page)
            buttons = page.locator("#review-form button, #review-moves button").all()
            return [each.bounding_box() for each in buttons]

        before = places()
        for _ in range(2):
            shown = shown_id(page)
            made = gateway.batch([own("pet", 0.9, model="any-class")] * 20)
            gateway.feedback([{"id": each["id"], "label": "pet"} for each in made])
            page.keyboard.type("tpersn")
            press(page, "Enter", "Not saved yet")
            assert places() == before
            page.get_by_role("button", name="pet").click()
            expect(page.locator("#review-input")).not_to_contain_text(shown)
            assert places() == before
        gateway.feedback([{"id": each, "correct": True} for each in others])


@pytest.mark.parametrize(
    ("form", "key", "code", "status"),
    [
        ("present", "н", "KeyY", "person: yes"),
        # French has its digits under Shift, and German has Y and Z the other way round.
        ("class", "é", "Digit2", "pet"),
        ("present", "y", "KeyZ", "person: yes"),
    ],
)
def test_keys_work_on_other_keyboard_layouts(review, form, key, code, status):
    with review(form) as (page, _):
        event = {"type": "keyDown", "key": key, "code": code, "text": key}
        page.context.new_cdp_session(page).send("Input.dispatchKeyEvent", event)
        said(page, f"Saved: {status}")


# Counts the calls whose replies the page has not yet acted on.
COUNT_CALLS = """() => {
    const real = window.fetch;
    window.calls = 0;
    window.fetch = async (...given) => {
        window.calls++;
        const reply = await real(...given);
        const body = await reply.json();
        setTimeout(() => window.calls--);
        return { ok: reply.ok, status: reply.status, json: async () => body };
    };
}"""
# Only what a person sees: nothing here knows of the page's draft.
SCREEN = """() => {
    const all = (selector, within = document.getElementById("review-form")) =>
        [...within.querySelectorAll(selector)];
    const name = button => button.querySelector("bdi").textContent;
    const named = label => [label.firstChild.textContent, label.control.value];
    return {
        id: [...document.querySelectorAll(".facts bdi")].at(-1)?.textContent,
        choices: all("[aria-pressed]").map(name),
        chosen: all("[aria-pressed=true]").map(name),
        ticked: all("[aria-checked=true]").map(name),
        fields: all("label:not(.call *)").map(named),
        calls: all(".call").map(call => all("label", call).map(named)),
        labelled: all(".saved").length > 0,
        status: document.getElementById("review-status").textContent,
    };
}"""
WORDS = ["person", "pet", "persn", " pet ", "start", "stop", "7", "24", "0", '{"b": 2}', "ثمانية"]


def meaning(form, screen):
    """The label that the screen shows, or True or False where it only judges the answer."""
    texts = [text.strip() for _, text in screen["fields"]]
    if screen["chosen"]:
        assert not (any(texts) or screen["calls"]), "two answers are on the screen"
        [chosen], answer = screen["chosen"], FORMS[form][1]["edge"]["prediction"]
        right = answer if form in ("any-class", "calls", "chat-call") else True
        names = {"Right": right, "No tool applies": [], "Yes": ["person"], "No": []}
        return False if chosen.startswith("Wrong") else names.get(chosen, chosen)
    if screen["calls"]:
        assert not any(texts), "two answers are on the screen"
        return [
            call(tool, **{name: text.strip() for name, text in arguments if text.strip()})
            for (_, tool), *arguments in screen["calls"]
        ]
    if "labels" in form or form == "which":
        return sorted({*screen["ticked"], *filter(None, texts)})
    if "count" in form:
        return sorted(name for name, text in screen["fields"] for _ in range(int(text)))
    return json.loads(texts[0]) if form == "json" else texts[0]


def in_ledger(form, decision):
    if (label := decision["label"]) is None:
        return decision.get("correct")
    if FORMS[form][1] is FOUND:
        return sorted(each["label"] for each in label)
    return sorted(label) if "labels" in form else label


class Reviewer:
    """Works the page at random, and checks the ledger against the screen after each step."""

    def __init__(self, page, form, stored):
        self.page, self.form, self.stored = page, form, stored
        self.random = random.Random(form)
        self.labels, self.saves, self.returns = {}, 0, 0
        page.clock.install()
        page.evaluate(COUNT_CALLS)

    def screen(self):
        eventually(lambda: self.page.evaluate("window.calls === 0"))
        return self.page.evaluate(SCREEN)

    def click(self, selector):
        """In the page, since a real click waits for two frames."""
        at = self.random.random()
        script = "(all, at) => all[Math.floor(at * all.length)]?.click()"
        self.page.locator(selector).evaluate_all(script, at)

    def edit(self):
        fields = self.page.locator("#review-form :is(input, textarea, select)").all()
        if not fields or self.random.random() < 0.35:
            return self.click("#review-form button:not(.saves)")
        field = self.random.choice(fields)
        if field.evaluate("e => e.matches('select')"):
            return field.select_option(index=self.random.randint(1, 2))
        words = {"count": WORDS[5:9], "json": WORDS[5:10]}.get(self.form.rstrip("s"), WORDS)
        if self.random.random() < 0.7:
            return field.fill(self.random.choice(words))
        field.focus()
        return self.page.keyboard.type(self.random.choice(words))

    def save(self):
        before = self.screen()
        if self.page.locator("#review-doubts button").count() and self.random.random() < 0.7:
            self.click("#review-doubts button")
        elif before["choices"] and (self.random.random() < 0.25 or self.form in ONE_KEY):
            chosen = self.random.choice(before["choices"])
            before |= {"chosen": [chosen], "fields": [], "calls": []}
            self.page.get_by_role("button", name=chosen, exact=True).dispatch_event("click")
        else:
            self.click("#review-form .primary")
        if not self.screen()["status"].startswith("Not saved"):
            self.labels[before["id"]] = meaning(self.form, before)
            self.saves += 1
            self.page.clock.fast_forward(500)
        decision = self.stored(before["id"])
        assert in_ledger(self.form, decision) == self.labels.get(before["id"]), before

    def move(self, key):
        before = self.screen()
        self.page.locator("#review").focus()
        self.page.keyboard.press(key)
        after = self.screen()
        if after["labelled"] and after["id"] != before["id"]:
            self.returns += 1
            assert meaning(self.form, after) == self.labels[after["id"]], after

    def step(self):
        if not self.screen()["id"]:
            return self.move("b")
        moves = [self.edit, self.save, lambda: self.move("b"), lambda: self.move("s")]
        return self.random.choices(moves, [9, 6, 2, 1])[0]()


ONE_KEY = ("present", "frame")


@pytest.mark.parametrize("form", FORMS)
def test_after_any_edits_warnings_and_steps_back_the_label_shown_is_stored(review, form):
    with review(form, {}, {}) as (page, stored):
        reviewer = Reviewer(page, form, stored)
        for step in range(400):
            reviewer.step()
            if step >= 30 and min(reviewer.saves, reviewer.returns) >= 4:
                break
        assert min(reviewer.saves, reviewer.returns) >= 4
        assert {id: in_ledger(form, stored(id)) for id in reviewer.labels} == reviewer.labels
