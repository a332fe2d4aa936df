// Polls the gateway, and hands each reply to the parts of the page.

import { call, cause, keepTo, model } from "./api.js";
import { showCalibration } from "./calibration.js";
import { showCascades } from "./cascades.js";
import { showDemo } from "./demo.js";
import { byId, fill, h } from "./dom.js";
import { clock, count, duration } from "./format.js";
import { showGuard } from "./guard.js";
import { showHistory } from "./history.js";
import { showOperations } from "./operations.js";
import { showPace } from "./pace.js";
import { offerReview } from "./review.js";
import { showTables } from "./tables.js";
import { showAnswer, showVerdict } from "./verdict.js";
import { showWhatIf } from "./what-if.js";

const POLL_MS = 2000;
const HIDDEN_POLL_MS = 30_000;
const PARTS = [
  showFrame, showVerdict, showHistory, showCalibration, showTables,
  showOperations, showGuard, showWhatIf, showPace, showDemo,
];

let latest = null;
let chosenSource = null;
let timer = null;

function showFrame({ stats, ledger, cloud }, source) {
  const { window, config_version, config_error } = stats;
  fill("scope", `Last ${duration(window.seconds)} · model ${window.edge_version.slice(0, 8)} · config ${config_version.slice(0, 8)}`);
  const problems = [
    cloud.configured && cloud.breaker !== "closed" &&
      "The cloud is not answering, so answers that are not kept fall back or abstain. The budget covers only kept answers: watch served error too.",
    config_error && `The config on disk was refused, and the last good one is in force: ${config_error}`,
    ledger.problem &&
      `Decisions are answered but not recorded (${count(ledger.unrecorded)} so far), so the figures leave them out: ${ledger.problem}`,
  ];
  fill("banners", problems.filter(Boolean).map((text) => h("p.banner", text)));
  for (const button of byId("source-choices").children) {
    button.ariaPressed = String(button.dataset.source === source);
  }
}

function draw() {
  if (!latest) return;
  byId("figures").hidden = !latest.stats;
  if (!latest.stats) {
    for (const id of ["scope", "banners", "gauge", "tiles"]) fill(id);
    showAnswer(latest.verdict);
    return;
  }
  for (const show of PARTS) show(latest, chosenSource ?? latest.stats.guard.source);
}

function showOffline(error) {
  const since = latest?.stats ? ` The figures below are from ${clock(latest.time)}.` : "";
  const detail = `The last update failed: ${cause(error)}.${since} This page keeps trying.`;
  showAnswer({ state: "unknown", headline: "Unknown: no word from the gateway", detail, doubts: [] });
}

async function poll() {
  timer = null;
  let failure = null;
  try {
    latest = await call("dashboard/overview");
    keepTo(latest.model);
  } catch (error) {
    failure = error;
  }
  timer = setTimeout(poll, document.hidden ? HIDDEN_POLL_MS : POLL_MS);
  document.body.classList.toggle("offline", failure !== null);
  showCascades(latest?.picker, model);
  if (failure) showOffline(failure);
  else draw();
}

function redraw() {
  if (!document.body.classList.contains("offline")) draw();
}

for (const button of byId("source-choices").children) {
  button.onclick = () => {
    chosenSource = button.dataset.source;
    redraw();
  };
}
document.addEventListener("visibilitychange", () => {
  if (document.hidden || timer === null) return;
  clearTimeout(timer);
  poll();
});
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
offerReview();
poll();
