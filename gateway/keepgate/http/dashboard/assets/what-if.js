// Replays the window under other thresholds. A slider's last position is "never".

import { call, cause, model } from "./api.js";
import { byId, empty, fill, table } from "./dom.js";
import { WORDS, count, percent, rate, threshold } from "./format.js";

const sliders = { low: byId("low"), high: byId("high") };
let shown = null;
let moved = false;
let asking = false;

const chosen = (name) => shown.steps[sliders[name].value] ?? null;
const query = () =>
  String(new URLSearchParams(["low", "high"].map((name) => [name, chosen(name)]).filter(([, value]) => value !== null)));

function describe(result) {
  if (!result.decisions) return empty("There are no decisions to replay yet.");
  const { source, guard } = shown;
  const [figures, words] = [result.sources[source], WORDS[source]];
  const limit = source === guard.source ? guard.limit : null;
  const why = result.kept_share ? `unknown: too few of these answers have ${words.labels}` : "nothing would be kept";
  return table(null, [
    ["Kept on the device", `${percent(result.kept_share)} of ${count(result.decisions)} decisions`],
    [words.kept, figures.kept_error == null ? why : rate(figures, "kept_error", limit)],
    [`From ${words.labels}`, count(figures.labels)],
    ["Served in an outage", percent(result.outage_served_share)],
    [words.outage, rate(figures, "outage_error")],
    ["Vetoed either way", percent(result.vetoed_share)],
  ]);
}

async function update() {
  const [low, high] = ["low", "high"].map((name) => {
    const text = threshold(chosen(name));
    fill(`${name}-value`, text);
    sliders[name].ariaValueText = text;
    return text;
  });
  const lines = `policy:\n  low: ${low}\n  high: ${high}`;
  fill("config-lines", model === null ? lines : `cascades:\n  ${model}:\n${lines.replace(/^/gm, "    ")}`);
  // One call at a time; an answer for a position that the slider has left is not shown.
  if (asking) return;
  asking = true;
  let asked, view;
  do {
    asked = query();
    view = await call(`dashboard/what-if?${asked}`).then(describe, (error) => empty(`No replay: ${cause(error)}.`));
  } while (asked !== query());
  asking = false;
  fill("what-if-result", view);
}

function followPolicy() {
  for (const [name, slider] of Object.entries(sliders)) {
    const value = shown.policy[name];
    slider.value = value == null ? shown.steps.length : shown.steps.findIndex((step) => step >= value);
  }
}

export function showWhatIf({ stats: { policy, guard }, threshold_steps, thresholds_by_class }, source) {
  byId("by-class").hidden = !thresholds_by_class;
  shown = { policy, guard, source, steps: threshold_steps };
  for (const slider of Object.values(sliders)) slider.max = threshold_steps.length;
  if (!moved) followPolicy();
  update();
}

for (const [name, slider] of Object.entries(sliders)) {
  slider.oninput = () => {
    if (!shown) return;
    moved = true;
    // Low may not pass high, so the slider being moved pushes the other.
    if (sliders.low.valueAsNumber > sliders.high.valueAsNumber) {
      sliders[name === "low" ? "high" : "low"].value = slider.value;
    }
    fill("copy-config", "Copy");
    update();
  };
}

byId("reset-what-if").onclick = () => {
  if (!shown) return;
  moved = false;
  followPolicy();
  update();
};

byId("copy-config").onclick = async () => {
  try {
    await navigator.clipboard.writeText(`${byId("config-lines").textContent}\n`);
    fill("copy-config", "Copied");
  } catch {
    // Browsers offer the clipboard only on HTTPS and localhost.
    getSelection().selectAllChildren(byId("config-lines"));
    fill("copy-config", "Selected: press Ctrl+C");
  }
};
