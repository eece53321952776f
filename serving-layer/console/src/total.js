// Watches one total through batch landings: what the batch view holds, what the delta adds, and their sum.

/** @import { Data } from "plotly.js" */
/** @import { Figure } from "./plot.js" */
/** @import { Run, ViewStatus } from "./types.js" */
import { hasStatus, query } from "./api.js";
import { card, el, fill, setText } from "./dom.js";
import { isMeasure } from "./fit.js";
import { Freshness } from "./freshness.js";
import { axis, literal, Plot } from "./plot.js";
import { poll } from "./poll.js";
import { columnsOf } from "./schema.js";
import { colour } from "./theme.js";
import { clock, localZone } from "./times.js";
import { counted, grouped, quoted, subtract, textOf } from "./values.js";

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
  /** The view's query and columns, as the totals on offer assume them. */
  #shape = "";
  #watching = new AbortController();

  /** @param {AbortSignal} signal */
  constructor(signal) {
    this.signal = signal;
    this.plot = new Plot(signal);
    /** @type {(name: "batch" | "delta" | "total", label: string) => HTMLElement} */
    const term = (name, label) => el("div", name, el("span", `key ${name}`, label), this.#figures[name]);
    const sum = [term("batch", "Batch view"), el("b", {}, "+"), term("delta", "Delta"), el("b", {}, "=")];
    const figures = el(
      "div",
      {},
      el("div", "equation", ...sum, term("total", "Queries see")),
      this.plot.element,
    );
    this.freshness = new Freshness(figures, this.#landing);
    this.element = card(
      "One total, through both layers",
      el("div", "actions", this.#measures, el("span", "muted", "in"), this.#views),
      this.freshness.element,
      figures,
      this.#landing,
    );
    this.element.hidden = true;
  }

  /**
   * @param {ViewStatus[]} views
   * @param {Run | null} lastRun
   */
  update(views, lastRun) {
    const chosen = this.#views.value;
    // A view that is being replaced answers meanwhile, so it stays the chosen one.
    const names = views
      .filter(({ name, state }) => state === "live" || (state === "backfilling" && name === chosen))
      .filter(({ mode }) => mode !== "batch")
      .map(({ name }) => name);
    this.element.hidden = names.length === 0;
    this.#lastRun = lastRun;
    if (JSON.stringify(names) !== JSON.stringify([...this.#views.options].map(({ value }) => value))) {
      fill(this.#views, ...names.map((value) => el("option", { value, selected: value === chosen }, value)));
      if (this.#views.value !== chosen) this.#chooseView();
    }
    this.#describeLanding();
  }

  #clear() {
    this.#samples = [];
    for (const figure of Object.values(this.#figures)) figure.textContent = "–";
    this.plot.element.style.visibility = "hidden";
  }

  #chooseView() {
    this.#shape = "";
    fill(this.#measures);
    this.#describeLanding();
    this.#watch();
  }

  /**
   * Offers the totals that the view has now. If it has been replaced, the samples start again.
   * @param {string} view
   * @param {AbortSignal} signal
   * @returns {Promise<boolean>} Whether it has changed.
   */
  async #adapt(view, signal) {
    const [columns, all] = await Promise.all([columnsOf(quoted(view), signal), query("SHOW VIEWS", signal)]);
    signal.throwIfAborted();
    const shape = JSON.stringify([columns, all.rows.find(([name]) => name === view)]);
    if (shape === this.#shape) return false;
    this.#shape = shape;
    const chosen = this.#measures.value;
    const sums = columns
      .filter(isMeasure)
      .map(({ name }) => [`coalesce(sum(${quoted(name)}), 0)`, `Sum of ${name}`]);
    const totals = [...sums, ["count(*)", "Rows"]];
    fill(
      this.#measures,
      ...totals.map(([value, label]) => el("option", { value, selected: value === chosen }, label)),
    );
    this.#clear();
    return true;
  }

  #watch() {
    this.#watching.abort();
    this.#watching = new AbortController();
    this.#clear();
    const view = this.#views.value;
    if (!view) return;
    /**
     * The position of the batch view. A landing moves it, and so does a replacement.
     * @type {string | null}
     */
    let cut = null;
    /** @type {(signal: AbortSignal, layer: "merged" | "batch") => ReturnType<typeof query>} */
    const read = (signal, layer) =>
      query(`SELECT ${this.#measures.value} FROM ${quoted(view)}`, signal, layer);
    /** @param {AbortSignal} signal */
    const sample = async (signal) => {
      try {
        if (!this.#shape) await this.#adapt(view, signal);
        if (cut === null) {
          const { position } = await read(signal, "batch");
          if (await this.#adapt(view, signal)) return;
          cut = position;
        }
        // A total belongs with a batch view only if that stood at the same cut before and after it was read.
        const merged = await read(signal, "merged");
        const batch = await read(signal, "batch");
        if (batch.position !== cut) cut = null;
        else
          this.#add({ time: Date.now(), batch: textOf(batch.rows[0][0]), total: textOf(merged.rows[0][0]) });
      } catch (error) {
        // The column may have gone with a replacement.
        if (!hasStatus(error, 400) || !(await this.#adapt(view, signal))) throw error;
      }
    };
    const signal = AbortSignal.any([this.signal, this.#watching.signal]);
    poll(sample, { every: 700, signal, report: this.freshness.report });
  }

  /** @param {Sample} sample */
  #add(sample) {
    const samples = [...this.#samples.filter(({ time }) => time > sample.time - SHOWN_MILLISECONDS), sample];
    this.#samples = samples;
    this.freshness.renew();
    this.plot.element.style.visibility = "";
    setText(this.#figures.batch, grouped(sample.batch));
    setText(this.#figures.delta, grouped(subtract(sample.total, sample.batch)));
    setText(this.#figures.total, grouped(sample.total));
    this.plot.show("The batch view and the delta over the last two minutes", (width) =>
      figure(samples, width),
    );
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
    } else if (landed && report?.recomputed === false && !report.error) {
      text = `A batch landed at ${clock(landed)}. It only extended this view, so there is no drift figure.`;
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
 * @param {number} width In pixels.
 * @returns {Figure}
 */
function figure(samples, width) {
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
        title: { text: `Time (${literal(localZone())})`, standoff: 6, font: { size: 12 } },
        tickformat: "%H:%M:%S",
        nticks: Math.max(2, Math.floor(width / 120)),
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
