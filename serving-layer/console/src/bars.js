// Bar charts. Plotly clips a label at the edge of the plot, and a clipped number reads as another number.
// So the room for all text is measured here, and a value that has no room is left to the axis and the hover.

/** @import { Annotations, Data, Layout } from "plotly.js" */
/** @import { Fit } from "./fit.js" */
/** @import { Figure } from "./plot.js" */
/** @import { Result } from "./types.js" */
import { hover, label, shortened } from "./labels.js";
import { axis, literal, numberAxis, textWidth } from "./plot.js";
import { colour } from "./theme.js";
import { grouped, numberOf } from "./values.js";

const MOST_LABELLED = 12;
/** The share of the width at which the rows' names are shortened: the lesser if that makes room for values. */
const NAMES_SHARE = { least: 0.25, most: 0.45 };
/** In pixels. */
const [GAP, LEAST_BAR, TICK_ROOM] = [14, 24, 70];

/**
 * Measures stand side by side, each on a scale of its own.
 * @param {Result} result
 * @param {Fit} found
 * @param {number} width In pixels.
 * @returns {Figure}
 */
export function bars(result, found, width) {
  const { columns, rows } = result;
  const widest = Math.max(...found.measures.flatMap((at) => rows.map((row) => textWidth(grouped(row[at])))));
  const spare = width - found.measures.length * (widest + LEAST_BAR + 2 * GAP) - GAP;
  const room = Math.min(width * NAMES_SHARE.most, Math.max(width * NAMES_SHARE.least, spare));
  /** @param {string} text */
  const fits = (text) => textWidth(text) <= room;
  const names = rows.map((row) => shortened(label(row, found.labels), fits));
  const left = Math.max(...names.map(textWidth)) + GAP;
  const share = 1 / found.measures.length;
  const slot = (width - left) * share - GAP;
  // Rows are placed by number, since two labels may be the same once shortened.
  const places = [...rows.keys()];
  /** @type {Partial<Annotations>[]} */
  const annotations = [];
  /** @type {Partial<Layout>} */
  const layout = {
    margin: { l: left, r: 0, t: 8, b: 8, pad: 6 },
    yaxis: axis({
      tickvals: places,
      ticktext: names.map(literal),
      range: [rows.length - 0.5, -0.5],
      automargin: false,
      showgrid: false,
      zeroline: false,
    }),
    annotations,
    bargap: 0.35,
    showlegend: true,
  };
  /** @type {Data[]} */
  const data = found.measures.map((measure, index) => {
    const xaxis = /** @type {"x"} */ (index === 0 ? "x" : `x${index + 1}`);
    const values = rows.map((row) => numberOf(row[measure]));
    const texts = rows.map((row) => grouped(row[measure]));
    const barRoom = slot - Math.max(...texts.map(textWidth)) - GAP / 2;
    const labelled = rows.length <= MOST_LABELLED && barRoom >= LEAST_BAR;
    const ends = [0, ...values.map((value) => value ?? 0)];
    const low = Math.min(...ends);
    const span = Math.max(...ends) - low || 1;
    Reflect.set(
      layout,
      xaxis.replace("x", "xaxis"),
      numberAxis(values, {
        domain: [index * share, (index + 1) * share - GAP / (width - left)],
        range: labelled ? [low, low + (span * slot) / barRoom] : [low - span / 10, low + span * 1.1],
        nticks: Math.max(2, Math.min(5, Math.floor(slot / TICK_ROOM))),
        // Or else the ticks of two narrow axes would run together.
        tickangle: slot < 2 * TICK_ROOM ? -90 : 0,
        automargin: /** @type {any} */ ("bottom"),
        visible: !labelled,
      }),
    );
    // Each value stands to the right of its bar, which for a negative one is the right of zero.
    for (const y of labelled ? places : []) {
      const [x, text] = [Math.max(values[y] ?? 0, 0), literal(texts[y])];
      annotations.push({ xref: xaxis, x, y, text, xanchor: "left", xshift: 2, showarrow: false });
    }
    return {
      type: "bar",
      orientation: "h",
      name: literal(shortened(columns[measure].name)),
      xaxis,
      x: values,
      y: places,
      hovertext: rows.map((row) => hover(result, found, row, measure)),
      hoverinfo: "text",
      marker: { color: colour(`series-${index}`), cornerradius: 3 },
    };
  });
  return { data, layout };
}
