// Step metrics as a band across ranks, and the heatmap of who is waited for.
"use strict";

{
  const CONFIG = { responsive: true, displayModeBar: false, showSendToCloud: false };
  const MARK_COLOURS = { phase: "--muted", restart: "--accent", incident: "--critical" };
  const MAX_LABELS = 6;
  const plots = new Map();
  const drawn = new WeakMap();
  let latest = null;
  let plotly = null;

  // Plotly is most of the page's weight, so it loads after the verdict is on the screen.
  const loadPlotly = () =>
    (plotly ??= new Promise((resolve, reject) => {
      const src = `${document.body.dataset.root}static/vendor/plotly-4.1.1/plotly-cartesian.min.js`;
      const onerror = () => ((plotly = null), reject(new Error("Plotly did not load")));
      document.head.append(Object.assign(document.createElement("script"), { src, onload: resolve, onerror }));
    }));

  // Plotly reads labels as markup.
  const asText = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

  const plotFor = (name) => {
    if (!plots.has(name)) {
      const [card, caption, plot] = ["figure", "figcaption", "div"].map((tag) => document.createElement(tag));
      card.className = "card";
      caption.textContent = name === "step_time" ? "step_time (s)" : name;
      card.append(caption, plot);
      document.getElementById("charts").append(card);
      plots.set(name, plot);
    }
    return plots.get(name);
  };

  const react = (plot, traces, { xaxis, yaxis, ...more }) => {
    const axis = { gridcolor: themeValue("--line"), zeroline: false };
    const layout = {
      margin: { l: 48, r: 12, t: 16, b: 26 },
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      font: { color: themeValue("--muted"), size: 11, family: themeValue("--sans") },
      showlegend: false,
      uirevision: "kept",
      xaxis: { ...axis, ...xaxis },
      yaxis: { ...axis, ...yaxis },
      ...more,
    };
    const picture = JSON.stringify([traces, layout]);
    if (drawn.get(plot) !== picture) Plotly.react(plot, traces, layout, CONFIG);
    drawn.set(plot, picture);
  };

  const notFinite = (series, counts, label) => {
    const x = series.step.filter((_, index) => counts[index] > 0);
    const marker = { color: themeValue("--critical"), symbol: "x", size: 8 };
    return { x, y: x.map(() => 0.94), yaxis: "y2", mode: "markers", marker, hovertemplate: `${label}<extra></extra>` };
  };

  const drawSeries = (series, marks) => {
    const line = { color: themeValue("--band-edge"), width: 0.7 };
    const edge = { x: series.step, mode: "lines", line, hoverinfo: "skip" };
    const traces = [
      { ...edge, y: series.low },
      { ...edge, y: series.high, fill: "tonexty", fillcolor: themeValue("--band") },
      {
        x: series.step,
        y: series.mean,
        mode: series.step.length < 3 ? "lines+markers" : "lines",
        line: { color: themeValue("--accent"), width: 1.8 },
        hovertemplate: "step %{x}: %{y:.4~g}<extra></extra>",
      },
      {
        x: series.outliers.map((each) => each.step),
        y: series.outliers.map((each) => each.value),
        customdata: series.outliers.map((each) => each.rank),
        mode: "markers",
        marker: { color: themeValue("--waiting"), size: 6 },
        hovertemplate: "rank %{customdata}, step %{x}: %{y:.4~g}<extra></extra>",
      },
      notFinite(series, series.nan, "NaN at step %{x}"),
      notFinite(series, series.infinite, "infinite at step %{x}"),
    ];
    const colour = (mark) => themeValue(MARK_COLOURS[mark.kind]);
    // One label for each name, and a line for each occurrence.
    const labelled = [...new Map(marks.map((mark) => [mark.label, mark])).values()].slice(-MAX_LABELS);
    const middle = (series.step[0] + series.step.at(-1)) / 2;
    react(plotFor(series.name), traces, {
      height: 200,
      hovermode: "closest",
      yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
      shapes: marks.map((mark) => {
        const line = { color: colour(mark), width: 1, dash: mark.kind === "phase" ? "dot" : "dash" };
        return { type: "line", x0: mark.step, x1: mark.step, yref: "paper", y0: 0, y1: 1, line };
      }),
      annotations: labelled.map((mark, index) => ({
        text: asText(mark.label),
        x: mark.step,
        xanchor: mark.step > middle ? "right" : "left",
        yref: "paper",
        y: 1.08 - 0.09 * index,
        font: { color: colour(mark), size: 10 },
        showarrow: false,
      })),
    });
  };

  const drawHeat = ({ ranks_per_row: perRow, times, columns }) => {
    const section = document.getElementById("heat-section");
    if (section) section.hidden = !times.length;
    if (!section || !times.length) return;
    const rows = columns[0].map((_, row) => row);
    const trace = {
      type: "heatmap",
      x: times.map((time) => new Date(time * 1000).toLocaleString("sv")),
      y: rows.map((row) => row * perRow + (perRow - 1) / 2),
      z: rows.map((row) => columns.map((column) => column[row])),
      text: rows.map((row) => times.map(() => (perRow > 1 ? `ranks ${row * perRow}-${(row + 1) * perRow - 1}` : `rank ${row}`))),
      zmin: 0,
      zmax: 100,
      colorscale: [[0, themeValue("--sunken")], [0.3, themeValue("--waiting")], [1, themeValue("--critical")]],
      colorbar: { thickness: 8, ticksuffix: "%", outlinewidth: 0 },
      hovertemplate: "%{text}: %{z}%<extra></extra>",
    };
    const yaxis = { autorange: "reversed", showgrid: false, tickprefix: "rank ", automargin: true, dtick: rows.length <= 8 ? 1 : undefined };
    const height = Math.min(300, 90 + 14 * rows.length);
    react(document.getElementById("heat"), [trace], { height, xaxis: { showgrid: false, tickformat: "%H:%M:%S" }, yaxis });
  };

  const draw = () => {
    if (!latest) return;
    const shown = new Set(latest.items.map((series) => series.name));
    document.getElementById("charts-loading").hidden = true;
    document.getElementById("no-metrics").hidden = shown.size > 0;
    for (const [name, plot] of plots) plot.parentElement.hidden = !shown.has(name);
    for (const series of latest.items) drawSeries(series, latest.marks);
    drawHeat(latest.heat);
  };

  const refresh = async () => {
    const address = document.querySelector("[data-metrics]").dataset.metrics;
    const [reply] = await Promise.all([fetch(address, { signal: AbortSignal.timeout(15000) }), loadPlotly()]);
    if (!reply.ok) throw new Error(reply.statusText);
    latest = await reply.json();
    draw();
  };

  const keepRefreshing = async () => {
    const began = performance.now();
    if (!(document.hidden && latest)) {
      await refresh().catch(() => {
        const textContent = `The charts ${latest ? "are out of date" : "did not load"}. Trying again…`;
        Object.assign(document.getElementById("charts-loading"), { textContent, hidden: false });
      });
    }
    // A long job's charts cost more, so they refresh less often.
    setTimeout(keepRefreshing, Math.min(20000, Math.max(2000, 6 * (performance.now() - began))));
  };

  document.addEventListener("theme", draw);
  keepRefreshing();
}
