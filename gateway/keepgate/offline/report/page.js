// Draws the report's plots. Text from the records reaches the page only as option labels.
// biome-ignore lint/suspicious/noRedundantUseStrict: this is inlined as a plain script, not a module
"use strict";
const { report, words } = JSON.parse(document.getElementById("data").textContent);
const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
const faint = (name) => `${colour(name)}38`;
const percent = (value) => `${+(value * 100).toFixed(2)}%`;

Object.assign(Chart.defaults, {
  animation: false,
  maintainAspectRatio: false,
  color: colour("muted"),
  borderColor: colour("line"),
});

const axis = (text, more) => ({ type: "linear", title: { display: true, text }, ...more });
const share = (text, more) => axis(text, { ticks: { callback: percent }, ...more });
const unit = (text) => axis(text, { min: 0, max: 1, offset: false, grid: { offset: false } });
const right = { position: "right", grid: { display: false } };

function line(label, name, data, more) {
  const ink = colour(name);
  return { type: "line", label, data, borderColor: ink, backgroundColor: ink, borderWidth: 2, clip: 6, ...more };
}

const guide = (label, data) =>
  line(label, "muted", data, { borderDash: [5, 5], borderWidth: 1, pointRadius: 0, backgroundColor: "transparent" });

function interval(points, x, low, high) {
  const edge = { pointRadius: 0, pointHitRadius: 0, borderWidth: 0, backgroundColor: faint("main") };
  return [
    line("", "main", points.map((p) => ({ x: p[x], y: p[low] })), edge),
    line("95% interval", "main", points.map((p) => ({ x: p[x], y: p[high] })), { ...edge, fill: "-1" }),
  ];
}

function bars(label, bins, height, more) {
  const data = bins.map((bin) => ({
    x: (bin.start + bin.end) / 2,
    y: height(bin),
    tip: `${bin.rows.toLocaleString()} rows from ${+bin.start.toFixed(3)} to ${+bin.end.toFixed(3)}`,
  }));
  return { type: "bar", label, data, barPercentage: 0.94, categoryPercentage: 1, order: 9, ...more };
}

const plots = {
  reliability(figures) {
    const used = figures.reliability.filter((bin) => bin.rows);
    const curve = used.map((bin) => ({
      x: bin.confidence,
      y: bin.accuracy,
      tip: `claims ${percent(bin.confidence)}, ${words.accuracy} ${percent(bin.accuracy)}, ${bin.rows.toLocaleString()} rows`,
    }));
    return {
      datasets: [
        line(words.accuracy, "main", curve),
        ...interval(used, "confidence", "accuracy_low", "accuracy_high"),
        guide("honest", [{ x: 0, y: 0 }, { x: 1, y: 1 }]),
        bars("rows", figures.reliability, (bin) => bin.rows, { yAxisID: "rows", backgroundColor: faint("muted") }),
      ],
      scales: {
        x: unit("confidence"),
        y: share(words.accuracy, { min: 0, max: 1 }),
        rows: axis("rows", { ...right, suggestedMax: 2 * Math.max(...used.map((bin) => bin.rows)) }),
      },
    };
  },
  scan(figures) {
    const points = (key, label) =>
      figures.scan.map((p) => ({ x: p.threshold, y: p[key], tip: `at ${p.threshold}: ${percent(p[key])} ${label}` }));
    const error = `kept ${words.error}`;
    const highest = Math.max(report.target, ...figures.scan.map((p) => p.kept_error ?? 0));
    const step = highest > 0.25 ? 0.1 : highest > 0.05 ? 0.05 : 0.01;
    return {
      datasets: [
        line(error, "main", points("kept_error", error)),
        ...interval(figures.scan, "threshold", "kept_error_low", "kept_error_high"),
        guide("target", [{ x: 0, y: report.target }, { x: 1, y: report.target }]),
        line("escalated", "second", points("escalated", "escalated"), { yAxisID: "escalated", pointStyle: "rect" }),
      ],
      scales: {
        x: unit("threshold"),
        y: share(error, { min: 0, max: Math.min(1, Math.ceil(highest * 1.2 / step) * step) }),
        escalated: share("escalated", { ...right, min: 0, max: 1 }),
      },
    };
  },
  cloud(figures) {
    const curve = figures.scan
      .filter((p) => p.overall_accuracy !== null)
      .map((p) => ({
        x: p.escalated,
        y: p.overall_accuracy,
        tip: `at ${p.threshold}: ${percent(p.escalated)} escalated, ${percent(p.overall_accuracy)} right`,
      }));
    return {
      datasets: [line("edge and cloud together", "main", curve)],
      scales: { x: share("escalated", { min: 0, max: 1 }), y: share("overall accuracy") },
    };
  },
  histogram(figures) {
    const part = (label, name, fraction) =>
      bars(label, figures.histogram, (bin) => bin.share * fraction(bin.accuracy ?? 0), { backgroundColor: colour(name) });
    return {
      datasets: [part(words.right, "main", (a) => a), part(words.wrong, "second", (a) => 1 - a)],
      scales: { x: { ...unit("confidence"), stacked: true }, y: share("share of answers", { stacked: true }) },
    };
  },
};

function draw(figures) {
  for (const canvas of document.querySelectorAll("canvas")) {
    const { datasets, scales } = plots[canvas.id](figures);
    const plugins = {
      legend: { labels: { boxWidth: 14, filter: (item) => item.text } },
      tooltip: { filter: (item) => item.raw.tip, callbacks: { title: () => "", label: (item) => item.raw.tip } },
    };
    Chart.getChart(canvas)?.destroy();
    new Chart(canvas, { data: { datasets }, options: { scales, plugins } });
  }
}

// As in the tables: a long name loses its middle, and a control character is spelled out.
function shown(name) {
  const letters = [...name];
  const clipped = letters.length > 60 ? [...letters.slice(0, 30), "…", ...letters.slice(-29)].join("") : name;
  return clipped.replace(/\p{C}/gu, (c) => `\\u${c.codePointAt(0).toString(16).padStart(4, "0")}`);
}

const named = (groups, name) => Object.entries(groups ?? {}).map(([key, figures]) => [name(key), figures]);
const groups = [
  ["all rows", report],
  ...named(report.levels, (key) => (key === "call" ? "full call" : "tool level")),
  ...named(report.answers, (key) => `answers: ${key.replace("_", " ")}`),
  ...named(report.slices, (key) => `slice: ${shown(key)}`),
];
const select = document.querySelector("select");
select.append(...groups.map(([name]) => new Option(name)));
select.onchange = () => draw(groups[select.selectedIndex][1]);
document.getElementById("choice").hidden = groups.length < 2;
draw(report);
