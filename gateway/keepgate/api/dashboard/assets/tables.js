// The window's figures as tables: by source, by kind of tool-call result, by slice and by class.

import { byId, empty, fill, h, note, table } from "./dom.js";
import { OUTCOMES, WORDS, ago, count, ece, exactPercent, percent, rate, sum } from "./format.js";

const SOURCE_NAMES = { all: "All figures", truth: "True labels", cloud: "Cloud answers" };
const RESULTS = {
  right_call: "Right call",
  wrong_arguments: "Wrong arguments",
  wrong_tool: "Wrong tool or needless call",
  right_no_tool: "Right “no tool”",
  missed_call: "Missed call",
};

function responses(figures) {
  const drawn = OUTCOMES.filter((outcome) => figures.outcomes[outcome].drawn);
  const parts = drawn.map((outcome) => `${outcome} ${percent(figures.outcomes[outcome].response_rate)}`);
  return parts.join(", ") || "none picked";
}

function showSources({ autopilot, sources, label_age, guard, warnings, feedback_apart }) {
  const { truth, cloud, estimate } = sources;
  const none = () => h("span.muted", "–");
  const named = (name, meaning) => [name, h("small", meaning)];
  const rates = (name, limit) =>
    Object.keys(sources).map((source) => rate(sources[source], name, source === guard.source ? limit : null));
  const labels = (source) => [
    count(sources[source].labels),
    label_age[source] != null && [" ", h("small.nowrap", `newest ${ago(label_age[source])}`)],
  ];
  const { complaints, undrawn } = feedback_apart;
  const budget = autopilot ? "autopilot's budget is a share of all requests" : "the budget is about this";
  fill(
    "sources",
    table(
      ["", "By true labels", "Against the cloud (disagreement)", "What the model expects"],
      [
        [named("Kept error", `of answers kept on the device; ${budget}`), ...rates("kept_error", guard.limit)],
        [named("Kept-and-fallback error", "the same, with those served because the cloud gave none"), ...rates("served_error")],
        [named("Overall error", "of every answer that callers got, the cloud's too"), rate(truth, "overall_error"), none(), none()],
        [named("Edge error", "if the device had answered everything"), ...rates("edge_error")],
        [named("Cloud error", "of the cloud's own answers"), rate(truth, "cloud_error"), none(), none()],
        [named("Calibration error (ECE)", "how far confidence is from the share that is right"), ece(truth), ece(cloud), none()],
        ["Answers checked", labels("truth"), labels("cloud"), none()],
        ["Share checked, of those picked", responses(truth), responses(cloud), none()],
      ],
    ),
    note(
      "Ranges are 95% intervals. The cloud shares some of the edge model's mistakes and has its own. ",
      estimate.kept_error != null && "The last column is 1 minus the confidence. It needs no labels, and is wrong once calibration drifts. ",
      complaints + undrawn > 0 &&
        `${count(complaints)} complaints and ${count(undrawn)} labels on answers that were not picked at random are stored, but enter no figure.`,
    ),
  );
  const listed = warnings.filter(({ source, code }) => source !== "all" || code === "bursts");
  fill("warnings", listed.map(({ source, message }) => h("li", `${SOURCE_NAMES[source]}: ${message}`)));
}

function showTools({ sources, window }, source, form) {
  const { levels, results } = sources[source];
  const words = WORDS[source];
  byId("tools").hidden = !(form === "calls" || sources.truth.results || sources.cloud.results);
  if (!results) {
    fill("tool-levels", empty(`There are no ${words.labels} on calls yet. ${words.remedy}`));
    fill("tool-results");
    return;
  }
  const both = (show) => [show(levels.call), show(levels.tool)];
  const heading = (level, text) => (level === window.level ? `${text} (the budget)` : text);
  fill(
    "tool-levels",
    table(
      ["", heading("call", "Full call"), heading("tool", "Tool only")],
      [
        [words.kept, ...both((figures) => rate(figures, "kept_error"))],
        [words.served, ...both((figures) => rate(figures, "served_error"))],
        [words.edge, ...both((figures) => rate(figures, "edge_error"))],
        [words.ece, ...both(ece)],
      ],
    ),
    note("A full call is right only if its arguments are right too."),
  );
  fill(
    "tool-results",
    table(
      [source === "cloud" ? "Result, taking the cloud as right" : "Result", "All traffic", "Kept", `From ${words.labels}`],
      Object.entries(RESULTS).map(([key, name]) => {
        const { share, kept_share, labels } = results[key];
        return [name, percent(share), percent(kept_share), count(labels)];
      }),
    ),
  );
}

function showSlices({ slices, other_slices, guard }, source, unsliced) {
  const words = WORDS[source];
  const parts = Object.entries(slices);
  if (other_slices) parts.push([h("em", "the other slices, pooled"), other_slices]);
  if (unsliced) parts.push([h("em", "no slice"), unsliced]);
  if (!parts.length) {
    fill("slices", empty('Add "slice": "camera-3" to requests, and each device, site or customer gets its own figures here.'));
    return;
  }
  const rows = parts.map(([name, { decisions, sources }]) => {
    const [total, figures] = [sum(Object.values(decisions)), sources[source]];
    return [
      name,
      rate(figures, "kept_error", source === guard.source ? guard.limit : null),
      rate(figures, "served_error"),
      ece(figures),
      count(figures.labels),
      count(total),
      percent(total ? decisions.kept / total : null),
    ];
  });
  fill("slices", table(["Slice", words.kept, words.served, words.ece, `From ${words.labels}`, "Decisions", "Kept"], rows, "Figures by slice"));
}

function showMisses({ sources }, source) {
  const rows = Object.entries(sources[source].misses).map(([name, miss]) => [
    name,
    rate(miss, "rate", miss.goal),
    exactPercent(miss.goal),
    count(miss.labels),
  ]);
  byId("misses").hidden = !rows.length;
  const judged = source === "cloud" ? "Class, as the cloud names it" : "True class";
  fill("miss-rates", table([judged, "Kept as something else", "Goal", `From ${WORDS[source].labels}`], rows));
}

export function showTables({ stats, form, no_slice }, source) {
  showSources(stats);
  showTools(stats, source, form);
  showSlices(stats, source, no_slice);
  showMisses(stats, source);
}
