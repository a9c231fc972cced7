// Draws each step metric as its mean across ranks, inside the band from lowest to highest.
"use strict";

const REFRESH_MS = 2000;
const CONFIG = { responsive: true, displayModeBar: false, showSendToCloud: false };
const plots = new Map();

function colour(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(name).trim();
}

function plotFor(name) {
  if (!plots.has(name)) {
    const card = document.createElement("figure");
    const caption = document.createElement("figcaption");
    const plot = document.createElement("div");
    card.className = "card";
    // Never a Plotly title, which would read a metric's name as markup.
    caption.textContent = name === "step_time" ? "step_time (s)" : name;
    card.append(caption, plot);
    document.getElementById("charts").append(card);
    plots.set(name, plot);
  }
  return plots.get(name);
}

function marks(series, counts, label) {
  const x = series.step.filter((_, index) => counts[index] > 0);
  return {
    x,
    y: x.map(() => 0.96),
    yaxis: "y2",
    mode: "markers",
    marker: { color: colour("--critical"), symbol: "x", size: 8 },
    hovertemplate: `${label}<extra></extra>`,
  };
}

function draw(series) {
  const edge = { x: series.step, mode: "lines", line: { width: 0 }, hoverinfo: "skip" };
  const traces = [
    { ...edge, y: series.low },
    { ...edge, y: series.high, fill: "tonexty", fillcolor: colour("--band") },
    {
      x: series.step,
      y: series.mean,
      mode: series.step.length < 3 ? "lines+markers" : "lines",
      line: { color: colour("--accent"), width: 1.8 },
      hovertemplate: "%{y:.4~g}<extra></extra>",
    },
    marks(series, series.nan, "NaN"),
    marks(series, series.infinite, "infinite"),
  ];
  const axis = { gridcolor: colour("--line"), zeroline: false, automargin: true };
  const layout = {
    height: 200,
    margin: { l: 8, r: 8, t: 6, b: 8 },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { color: colour("--muted"), size: 11, family: colour("--sans") },
    showlegend: false,
    hovermode: "x",
    uirevision: "kept",
    xaxis: { ...axis, title: { text: "step", standoff: 4 } },
    yaxis: axis,
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
  };
  Plotly.react(plotFor(series.name), traces, layout, CONFIG);
}

async function refresh() {
  const address = document.getElementById("job").dataset.metrics;
  const reply = await fetch(address, { signal: AbortSignal.timeout(8000) });
  const { items } = await reply.json();
  document.getElementById("no-metrics").hidden = items.length > 0;
  const shown = new Set(items.map((series) => series.name));
  for (const [name, plot] of plots) plot.parentElement.hidden = !shown.has(name);
  items.forEach(draw);
}

function keepRefreshing() {
  const drawn = document.hidden && plots.size ? Promise.resolve() : refresh();
  // live.js tells the reader when the server is away.
  drawn.catch(() => {}).finally(() => setTimeout(keepRefreshing, REFRESH_MS));
}

keepRefreshing();
