// The bridge to Plotly: loads it when first needed, and keeps a figure in step with its box and the theme.

/** @import { Data, Layout, LayoutAxis } from "plotly.js" */
import { el, messageOf } from "./dom.js";
import { colour, theme } from "./theme.js";

/** @typedef {{data: Data[], layout: Partial<Layout>}} Figure */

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

/** @returns {Partial<Layout>} */
function baseLayout() {
  const family = getComputedStyle(document.body).fontFamily;
  return {
    margin: { l: 8, r: 8, t: 8, b: 8, pad: 6 },
    paper_bgcolor: "rgba(0, 0, 0, 0)",
    plot_bgcolor: "rgba(0, 0, 0, 0)",
    font: { family, size: 12, color: colour("muted") },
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
  /** @type {(() => Figure) | null} */
  #figure = null;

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
   * @param {() => Figure} figure Called for each drawing, since it holds the theme's colours.
   */
  show(description, figure) {
    this.element.ariaLabel = description;
    this.#figure = figure;
    this.#draw();
  }

  async #draw() {
    if (!this.#figure) return;
    try {
      await load();
    } catch (error) {
      this.element.dataset.problem = messageOf(error);
      return;
    }
    delete this.element.dataset.problem;
    const { clientWidth: width, clientHeight: height } = this.element;
    if (this.signal.aborted || width === 0) return;
    const { data, layout } = this.#figure();
    const config = { displayModeBar: false, showTips: false };
    await window.Plotly.react(this.element, data, { ...baseLayout(), ...layout, width, height }, config);
  }
}
