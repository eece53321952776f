// Watches one total through batch landings: what the batch view holds, what the delta adds, and their sum.

/** @import { Data } from "plotly.js" */
/** @import { Figure } from "./plot.js" */
/** @import { Run, ViewStatus } from "./types.js" */
import { query } from "./api.js";
import { card, el, fill, messageOf, problemBox, setText } from "./dom.js";
import { isMeasure } from "./fit.js";
import { axis, literal, Plot } from "./plot.js";
import { poll } from "./poll.js";
import { columnsOf } from "./schema.js";
import { colour } from "./theme.js";
import { clock, counted, grouped, quoted, subtract, textOf } from "./values.js";

/** @typedef {{time: number, batch: string, total: string}} Sample */

const SHOWN_MILLISECONDS = 120_000;

export class Total {
  /** @type {Sample[]} */
  #samples = [];
  /** @type {Run | null} */
  #lastRun = null;
  #views = el("select", { ariaLabel: "View", onchange: () => this.#chooseView() });
  #measures = el("select", { ariaLabel: "Total", onchange: () => this.#watch() });
  #figures = { batch: el("strong"), delta: el("strong"), total: el("strong") };
  #landing = el("p", { className: "landing", role: "status" });
  #problem = problemBox();
  #watching = new AbortController();

  /** @param {AbortSignal} signal */
  constructor(signal) {
    this.signal = signal;
    this.plot = new Plot(signal);
    /** @type {(name: "batch" | "delta" | "total", label: string) => HTMLElement} */
    const term = (name, label) => el("div", name, el("span", `key ${name}`, label), this.#figures[name]);
    const sum = [term("batch", "Batch view"), el("b", {}, "+"), term("delta", "Delta"), el("b", {}, "=")];
    this.element = card(
      "One total, through both layers",
      el("div", "actions", this.#measures, el("span", "muted", "in"), this.#views),
      this.#problem,
      el("div", "equation", ...sum, term("total", "Queries see")),
      this.plot.element,
      this.#landing,
    );
    this.element.hidden = true;
  }

  /**
   * @param {ViewStatus[]} views
   * @param {Run | null} lastRun
   */
  update(views, lastRun) {
    const names = views
      .filter(({ state, mode }) => state === "live" && mode !== "batch")
      .map(({ name }) => name);
    const chosen = this.#views.value;
    this.element.hidden = names.length === 0;
    this.#lastRun = lastRun;
    if (JSON.stringify(names) !== JSON.stringify([...this.#views.options].map(({ value }) => value))) {
      fill(this.#views, ...names.map((value) => el("option", { value, selected: value === chosen }, value)));
      if (this.#views.value !== chosen) this.#chooseView();
    }
    this.#describeLanding();
  }

  #restart() {
    this.#watching.abort();
    this.#watching = new AbortController();
    this.#samples = [];
    for (const figure of Object.values(this.#figures)) figure.textContent = "–";
    return AbortSignal.any([this.signal, this.#watching.signal]);
  }

  async #chooseView() {
    const signal = this.#restart();
    if (!this.#views.value) return;
    fill(this.#measures, el("option", { value: "count(*)" }, "Rows"));
    // If this fails, so does the watching, which says why.
    const columns = await columnsOf(quoted(this.#views.value), signal).catch(() => []);
    if (signal.aborted) return;
    const sums = columns
      .filter(isMeasure)
      .map(({ name }) => el("option", { value: `coalesce(sum(${quoted(name)}), 0)` }, `Sum of ${name}`));
    this.#measures.prepend(...sums);
    this.#measures.selectedIndex = 0;
    this.#watch();
  }

  #watch() {
    const signal = this.#restart();
    const sql = `SELECT ${this.#measures.value} FROM ${quoted(this.#views.value)}`;
    /** @param {unknown} error */
    const report = (error) => setText(this.#problem, error ? messageOf(error) : "");
    /** @type {string | null} */
    let cut = null;
    const sample = async () => {
      // A total belongs with a batch view only if that stood at the same cut before and after it was read.
      cut ??= (await query(sql, signal, "batch")).position;
      const merged = await query(sql, signal);
      const batch = await query(sql, signal, "batch");
      if (batch.position === cut) {
        this.#add({ time: Date.now(), batch: textOf(batch.rows[0][0]), total: textOf(merged.rows[0][0]) });
      }
      cut = batch.position;
    };
    poll(sample, { every: 700, signal, report });
  }

  /** @param {Sample} sample */
  #add(sample) {
    const samples = [...this.#samples.filter(({ time }) => time > sample.time - SHOWN_MILLISECONDS), sample];
    this.#samples = samples;
    setText(this.#figures.batch, grouped(sample.batch));
    setText(this.#figures.delta, grouped(subtract(sample.total, sample.batch)));
    setText(this.#figures.total, grouped(sample.total));
    this.plot.show("The batch view and the delta over the last two minutes", () => figure(samples));
  }

  /** Drift is the server's own comparison, at one position, of the rows before and after the landing. */
  #describeLanding() {
    const report = this.#lastRun?.views.find(({ name }) => name === this.#views.value);
    const [drift, landed] = [report?.drifted_rows ?? null, this.#lastRun?.finished_at];
    let text = "When a batch lands, it takes over what the delta held, and the total stays put.";
    if (landed && drift !== null) {
      const outcome =
        drift === 0
          ? "No row changed: the total stayed put."
          : `It corrected ${counted(drift, "drifted row")}.`;
      text = `A batch landed at ${clock(landed)} and took over from the delta. ${outcome}`;
    }
    this.#landing.className = `landing ${drift === null ? "" : drift === 0 ? "good" : "bad"}`;
    setText(this.#landing, text);
  }
}

/**
 * Plotly knows no zones, so it is given local time.
 * @param {number} time
 */
function local(time) {
  return new Date(time - new Date(time).getTimezoneOffset() * 60_000).toISOString().slice(0, -1);
}

/**
 * @param {Sample[]} samples
 * @returns {Figure}
 */
function figure(samples) {
  const x = samples.map(({ time }) => local(time));
  /** @type {(part: "batch" | "total", label: string, fill: string) => Data} */
  const area = (part, label, fill) => ({
    type: "scatter",
    mode: "lines",
    x,
    y: samples.map((sample) => Number(sample[part])),
    hovertext: samples.map((sample) => `${label}: ${literal(grouped(sample[part]))}`),
    hoverinfo: "text",
    line: {
      color: colour(part === "batch" ? "batch" : "text"),
      width: 2,
      shape: part === "batch" ? "hv" : "linear",
    },
    fill: part === "batch" ? "tozeroy" : "tonexty",
    fillcolor: colour(fill, part === "batch" ? 0.22 : 0.45),
  });
  // The delta is small beside all history, so the axis shows only the top.
  const values = samples.flatMap(({ batch, total }) => [Number(batch), Number(total)]);
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const room = Math.max(high - low, 4);
  const floor = low >= 0 ? Math.max(0, low - room * 0.35) : low - room * 0.35;
  const [first, last] = [samples[0].time, samples[samples.length - 1].time];
  const landings = samples.filter(({ batch }, at) => at > 0 && batch !== samples[at - 1].batch);
  return {
    data: [area("batch", "Batch view", "batch"), area("total", "Queries see", "delta")],
    layout: {
      showlegend: false,
      // Room for the last time label. Left to Plotly, the margin would change as the labels slide.
      margin: { l: 8, r: 32, t: 8, b: 28, pad: 6 },
      hovermode: "x",
      xaxis: axis({
        type: "date",
        range: [local(first), local(Math.max(last, first + 20_000))],
        tickformat: "%H:%M:%S",
        tickangle: 0,
        showgrid: false,
      }),
      yaxis: axis({ range: [floor, high + room * 0.3], tickformat: ",~f" }),
      annotations: landings.map(({ time, total }) => ({
        x: local(time),
        y: Number(total),
        text: "Batch landed",
        ax: 0,
        ay: -26,
        arrowhead: 0,
        arrowwidth: 1,
        arrowcolor: colour("muted"),
      })),
    },
  };
}
