// The bridge to Plotly: loads it when first needed, and keeps a figure in step with its box and the theme.

/** @import { Data, Layout, LayoutAxis } from "plotly.js" */
import { el, messageOf } from "./dom.js";
import { colour, theme } from "./theme.js";

/** @typedef {{data: Data[], layout: Partial<Layout>}} Figure */

const FONT_PIXELS = 12;
const RETRY_MILLISECONDS = 2000;
const ruler = /** @type {CanvasRenderingContext2D} */ (el("canvas").getContext("2d"));

/** @type {Promise<unknown> | null} */
let loading = null;

function load() {
  loading ??= new Promise((onload, reject) => {
    const onerror = () => {
      loading = null;
      reject(new Error("The chart library could not be loaded."));
    };
    document.head.append(el("script", { src: "console/plotly.js", onload, onerror }));
  });
  return loading;
}

/**
 * Plotly reads tags and entities in every label, links included. All text from data must pass through here.
 * @param {string} text
 */
export function literal(text) {
  return text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

/**
 * In pixels, as a figure would draw it.
 * @param {string} text
 */
export function textWidth(text) {
  ruler.font = `${FONT_PIXELS}px ${getComputedStyle(document.body).fontFamily}`;
  return ruler.measureText(text).width;
}

/**
 * @param {Partial<LayoutAxis>} [settings]
 * @returns {Partial<LayoutAxis>}
 */
export function axis(settings) {
  const line = colour("line");
  return {
    gridcolor: line,
    zerolinecolor: line,
    automargin: true,
    fixedrange: true,
    ...settings,
  };
}

/**
 * An axis for these numbers. Past the prefixes that it knows, Plotly would raise an exponent by an inline
 * style, which the policy refuses.
 * @param {(number | null)[]} values
 * @param {Partial<LayoutAxis>} [settings]
 */
export function numberAxis(values, settings) {
  const largest = values.reduce(
    (/** @type {number} */ most, value) => Math.max(most, Math.abs(value ?? 0)),
    0,
  );
  const extreme = largest >= 1e14 || largest < 1e-12;
  return axis({ type: "linear", exponentformat: extreme ? "e" : "B", ...settings });
}

/** @returns {Partial<Layout>} */
function baseLayout() {
  const family = getComputedStyle(document.body).fontFamily;
  return {
    margin: { l: 8, r: 8, t: 8, b: 8, pad: 6 },
    paper_bgcolor: "rgba(0, 0, 0, 0)",
    plot_bgcolor: "rgba(0, 0, 0, 0)",
    font: { family, size: FONT_PIXELS, color: colour("muted") },
    legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom" },
    hoverlabel: {
      bgcolor: colour("surface"),
      bordercolor: colour("border"),
      font: { family, color: colour("text") },
    },
    // Keeps the series that the user has hidden through a refresh.
    uirevision: "kept",
  };
}

export class Plot {
  /** @type {((width: number) => Figure) | null} */
  #figure = null;
  #retry = 0;

  /** @param {AbortSignal} signal Frees the plot. */
  constructor(signal) {
    this.element = el("div", { className: "plot", role: "img" });
    this.signal = signal;
    const observer = new ResizeObserver(() => this.#draw());
    observer.observe(this.element);
    theme.addEventListener("change", () => this.#draw(), { signal });
    signal.addEventListener("abort", () => {
      observer.disconnect();
      window.Plotly?.purge(this.element);
    });
  }

  /**
   * @param {string} description For those who cannot see it.
   * @param {(width: number) => Figure} figure Called for each drawing, since it holds the theme's colours.
   */
  show(description, figure) {
    this.element.ariaLabel = description;
    this.#figure = figure;
    this.#draw();
  }

  async #draw() {
    if (!this.#figure || this.signal.aborted) return;
    try {
      await load();
    } catch (error) {
      this.element.dataset.problem = messageOf(error);
      clearTimeout(this.#retry);
      this.#retry = setTimeout(() => this.#draw(), RETRY_MILLISECONDS);
      return;
    }
    delete this.element.dataset.problem;
    const { clientWidth: width, clientHeight: height } = this.element;
    if (this.signal.aborted || width === 0) return;
    const { data, layout } = this.#figure(width);
    const config = { displayModeBar: false, showTips: false };
    await window.Plotly.react(this.element, data, { ...baseLayout(), ...layout, width, height }, config);
  }
}
