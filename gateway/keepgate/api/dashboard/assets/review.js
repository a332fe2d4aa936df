// The review page: takes one decision at a time from the queue, and sends its true label.

import { call, cause, keepTo, model } from "./api.js";
import { byId, empty, fill, h } from "./dom.js";
import { count } from "./format.js";
import { keyButton, select } from "./review-controls.js";
import { Draft, Incomplete } from "./review-draft.js";
import { reviewForm } from "./review-form.js";
import { reviewInput } from "./review-input.js";

const RETRY_MS = 3000;
/** Longer than the gap in a double click, and shorter than anyone needs to judge an input. */
const SETTLE_MS = 450;
const MOST_SKIPPED = 200;
const MOST_STEPS_BACK = 20;
const NOTHING = "Nothing is waiting for a true label, unless another reviewer has it open. New requests appear here by themselves as keepgate samples them. If none ever do, check that review.rate in the config is above 0.";

const section = byId("review");
const reviewer = crypto.getRandomValues(new Uint32Array(4)).join("-");
const labelled = new Set();
let skipped = [];
/** What this page has labelled, oldest first; and what going back has put off, next first. */
let behind = [];
const ahead = [];
/** The item on the screen. Once labelled, it has what the ledger `saved`, and the draft's `state` then. */
let current = null;
let draft = new Draft();
/** The draft's state that the last warning or refusal was about. */
let warned;
let retry = null;
let settled = 0;

function say(text, tone = "muted") {
  fill("review-status", h(`span.${tone}`, text));
}

function warn(text, tone) {
  say(text, tone);
  warned = draft.state;
  byId("review-status").scrollIntoView({ block: "nearest" });
}

function noteEdit() {
  if (warned === undefined || warned === draft.state) return;
  say("Changed, and not saved yet.");
  warned = undefined;
}

/** For a moment after a label, the next decision takes none. It may be edited, so no digit is lost. */
function settle(form) {
  const wait = settled - performance.now();
  const hold = (held) => {
    form.ariaBusy = String(held);
    for (const button of form.querySelectorAll(".saves")) button.disabled = held;
  };
  hold(wait > 0);
  if (wait > 0) setTimeout(hold, wait, false);
}

function show(item, otherwise) {
  [current, draft, warned] = [item, new Draft(item?.state), undefined];
  draft.watch(noteEdit);
  // A page that got shorter would scroll back, and move the buttons.
  document.documentElement.style.minHeight = `${scrollY + innerHeight}px`;
  byId("review-input").replaceChildren(item ? reviewInput(item) : empty(otherwise));
  byId("review-form").replaceChildren();
  byId("review-doubts").replaceChildren();
  if (item) {
    const saved = item.saved && h("p.saved", "Saved true label: ", h("strong", h("bdi", item.saved.text)));
    const form = h("fieldset", { ariaLabel: "The true label" }, reviewForm(item, { draft, save: () => save() }), saved);
    byId("review-form").append(form);
    settle(form);
  }
  const moves = [
    Object.assign(keyButton("b", "Back", back), { disabled: !behind.length }),
    Object.assign(keyButton("s", item?.saved ? "Next" : "Skip", skip), { disabled: !item }),
  ];
  byId("review-moves").replaceChildren(...moves);
  // A removed control drops the focus to the page, where the keys would stop working.
  if (document.activeElement === document.body) section.focus({ preventScroll: true });
  if (item && section.getBoundingClientRect().top < 0) section.scrollIntoView();
}

const ask = (turn, options) => call("dashboard/review", "POST", JSON.stringify({ reviewer, ...turn }), options);

function showCascades(names) {
  const link = (name) => h("a", { href: `?${new URLSearchParams({ model: name })}`, ariaCurrent: name === model ? "page" : null }, h("strong", name));
  byId("cascades").hidden = !names.length;
  fill("cascades", names.map(link));
}

async function advance() {
  clearTimeout(retry);
  const leaving = draft;
  leaving.locked = true;
  let item = ahead.shift() ?? null;
  let otherwise = NOTHING;
  try {
    if (!item) {
      const queue = await ask({ skipped });
      keepTo(queue.model);
      showCascades(queue.models);
      item = queue.item;
    }
  } catch (error) {
    otherwise = `The queue cannot be read: ${cause(error)}. Trying again.`;
  }
  // The reviewer went back during a poll.
  if (draft !== leaving) return;
  leaving.locked = false;
  // A poll that finds nothing new leaves the page, and the focus, alone.
  if (item || current || byId("review-input").textContent !== otherwise) show(item, otherwise);
  if (!item) retry = setTimeout(advance, RETRY_MS);
}

function refusal(error) {
  if (error.status === 403 && error.message.includes("feedback right")) {
    return "Not saved: your key may see the dashboard, but labelling needs the feedback right too. Add feedback to its rights in server.keys.";
  }
  return `Not saved: ${error instanceof Incomplete ? error.message : cause(error)}.`;
}

/** Sends the draft as it is now. `sure` passes over typos, and `replaces` names the label to replace. */
async function save({ sure = "", replaces = current.saved?.mark ?? "" } = {}) {
  if (draft.locked) return;
  draft.locked = true;
  let reply;
  try {
    const all = { id: JSON.stringify(current.id), model: JSON.stringify(model), ...draft.feedback() };
    const body = Object.entries(all).map(([field, json]) => `"${field}": ${json}`);
    reply = await call(`dashboard/label?${new URLSearchParams({ sure, replaces })}`, "POST", `{${body.join(", ")}}`);
  } catch (error) {
    warn(refusal(error), "bad");
    return;
  } finally {
    draft.locked = false;
  }
  const [{ doubts, was, warnings }, { state }] = [reply, draft];
  if (doubts.length) {
    // An edit after the warning is checked for typos afresh.
    const anyway = () => save({ sure: draft.state === state ? "1" : "", replaces: reply.saved?.mark ?? "" });
    byId("review-doubts").replaceChildren(keyButton("o", "Save mine anyway", anyway));
    warn(`Not saved yet. ${doubts.join(" ")}`, "warn");
    byId("review-doubts").scrollIntoView({ block: "nearest" });
    return;
  }
  // A hub passes on a label that only the device can judge, and has no copy yet.
  const saved = reply.saved ?? { text: "sent to the device", mark: "" };
  settled = performance.now() + SETTLE_MS;
  warned = undefined;
  labelled.add(current.id);
  const what = was === null ? ["Saved: ", h("bdi", saved.text)] : ["Changed from ", h("bdi", was), " to ", h("bdi", saved.text)];
  say([what, `. You have labelled ${count(labelled.size)}.`, warnings.map((text) => ` Note: ${text}.`)]);
  behind = [...behind, { ...current, saved, state }].slice(-MOST_STEPS_BACK);
  await advance();
}

function skip() {
  if (draft.locked) return;
  if (current.saved) behind.push(current);
  else skipped = [...skipped.filter((id) => id !== current.id), current.id].slice(-MOST_SKIPPED);
  say(current.saved ? "Left as it was." : "Skipped. It stays in the queue.");
  advance();
}

function back() {
  // A poll of the empty queue is no reason to ignore the key.
  if (draft.locked && current) return;
  clearTimeout(retry);
  if (current) ahead.unshift(current.saved ? current : { ...current, state: draft.state });
  say("You have labelled this one. A new true label replaces the saved one.");
  show(behind.pop());
}

/** On a layout with other letters, or with digits under Shift, a key goes by its place. */
function keyOf({ key = "", code = "", shiftKey }) {
  const [, letter, digit] = /^(?:Key(.)|Digit(.))$/.exec(code) ?? [];
  const byPlace = letter ? /[^ -~]/.test(key) && letter : !shiftKey && digit;
  return (byPlace || key).toLowerCase();
}

function pressKey(event) {
  const [key, { target }] = [keyOf(event), event];
  if (event.isComposing || event.ctrlKey || event.metaKey || event.altKey) return;
  if (key === "escape") section.focus({ preventScroll: true });
  const ownKey = key === "enter" ? event.shiftKey || target.matches("button:not([role]), select, summary") : target.matches("input, textarea, select");
  if (ownKey) return;
  const button = [...section.querySelectorAll("button")].find(({ value }) => value && value === key);
  if (button) event.preventDefault();
  // A held key must not label a run of decisions unseen.
  if (event.repeat) return;
  button?.click();
  // The digit then lands in the field.
  const number = /^\d$/.test(event.key) && section.querySelector("[inputmode=numeric]");
  if (number) select(number);
}

/** The second half of a double click would land on the next decision's buttons. */
function ignoreSecondClick(event) {
  if (event.detail > 1 && event.target.closest("button.saves, #review-moves, #review-doubts")) event.stopPropagation();
}

async function start() {
  section.focus({ preventScroll: true });
  byId("review-intro").hidden = true;
  byId("review-item").hidden = false;
  addEventListener("pagehide", () => ask({ leaving: true }, { keepalive: true }).catch(() => {}));
  await advance();
  section.scrollIntoView({ block: "nearest" });
}

// Only while the queue has the focus, so that a stray key elsewhere labels nothing.
section.addEventListener("keydown", pressKey);
section.addEventListener("click", ignoreSecondClick, { capture: true });
Object.assign(byId("review-start"), { onclick: start, disabled: false });
