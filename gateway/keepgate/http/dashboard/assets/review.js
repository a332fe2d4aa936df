// The review queue: fetches drawn decisions, and sends each label as feedback.

import { call, cause, model } from "./api.js";
import { byId, empty, fill, h } from "./dom.js";
import { count } from "./format.js";
import { keyButton, reviewForm } from "./review-form.js";
import { reviewInput } from "./review-input.js";

const RETRY_MS = 3000;
const section = byId("review");
const skipped = new Set();
const labelled = new Set();
let queue = { items: [] };
let current = null;
let previous = null;
let busy = false;
let retry = null;

function say(text, tone = "muted") {
  fill("review-status", h(`span.${tone}`, text));
}

function show(item, otherwise) {
  // Removing the focused control would drop focus to the page, and the keys would stop working.
  const focused = section.contains(document.activeElement);
  current = item;
  byId("review-item").replaceChildren(
    item ? h("div.item", reviewInput(item, queue), reviewForm(item, submit)) : empty(otherwise),
  );
  byId("review-moves").replaceChildren(
    ...[item && keyButton("s", "Skip", skip), previous && keyButton("b", "Back, to correct the last label", back)].filter(Boolean),
  );
  if (focused) section.focus({ preventScroll: true });
}

async function advance() {
  clearTimeout(retry);
  busy = true;
  let otherwise = "Nothing is waiting. Decisions appear here as they are drawn.";
  try {
    if (!queue.items.length) queue = await call("dashboard/review");
    // A skipped decision comes back only when no other is offered.
    const unseen = queue.items.filter(({ id }) => !skipped.has(id));
    if (unseen.length) queue.items = unseen;
  } catch (error) {
    otherwise = `The queue cannot be read: ${cause(error)}. Trying again.`;
  }
  busy = false;
  show(queue.items.shift() ?? null, otherwise);
  if (!current) retry = setTimeout(advance, RETRY_MS);
}

function refusal(error) {
  if (error.status === 403 && error.message.includes("feedback right")) {
    return "Not saved: your key may see the dashboard, but labelling needs the feedback right too. Add feedback to its rights in server.keys.";
  }
  return `Not saved: ${cause(error)}.`;
}

/** The values of `fields` are JSON text, sent as written so that no number in them is rounded. */
async function submit(fields, name) {
  if (busy) return;
  busy = true;
  try {
    const all = { id: JSON.stringify(current.id), model: JSON.stringify(model), ...fields };
    const body = Object.entries(all).map(([field, json]) => `"${field}": ${json}`);
    const reply = await call("v1/feedback", "POST", `{${body.join(", ")}}`);
    labelled.add(current.id);
    const warnings = (reply.warnings ?? []).map((text) => ` Note: ${text}.`).join("");
    say(`Saved: ${name}. You have labelled ${count(labelled.size)}.${warnings}`);
  } catch (error) {
    say(refusal(error), "bad");
    busy = false;
    return;
  }
  previous = current;
  await advance();
}

function skip() {
  if (busy) return;
  skipped.add(current.id);
  say("Skipped. It stays in the queue.");
  advance();
}

function back() {
  if (busy) return;
  clearTimeout(retry);
  if (current) queue.items.unshift(current);
  const item = previous;
  previous = null;
  say("Label it again; the last label wins.");
  show(item);
}

function pressKey(event) {
  if (event.key === "Escape") section.focus({ preventScroll: true });
  // A held key must not label a run of decisions unseen.
  if (event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target.matches("input, textarea")) return;
  const button = [...section.querySelectorAll("button")].find(({ value }) => value && value === event.key.toLowerCase());
  if (!button) return;
  event.preventDefault();
  button.click();
}

export function offerReview() {
  // Only while the queue has the focus, so that a stray key elsewhere labels nothing.
  section.addEventListener("keydown", pressKey);
  byId("review-start").onclick = async () => {
    section.focus({ preventScroll: true });
    byId("review-start").hidden = true;
    await advance();
    section.scrollIntoView({ block: "nearest" });
  };
}
