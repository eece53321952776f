// Shows a result as numbers, lines, bars, points or a table.

/** @import { Data, Layout } from "plotly.js" */
/** @import { Fit } from "./fit.js" */
/** @import { Figure } from "./plot.js" */
/** @import { ChartKind, Result } from "./types.js" */
import { el, fill } from "./dom.js";
import { fit } from "./fit.js";
import { axis, literal, Plot } from "./plot.js";
import { Table } from "./table.js";
import { colour } from "./theme.js";
import { grouped, isTime, numberOf, textOf } from "./values.js";

/** @type {[ChartKind, string][]} */
export const CHART_KINDS = [
  ["auto", "Best fit"],
  ["number", "Number"],
  ["line", "Line"],
  ["bar", "Bar"],
  ["scatter", "Scatter"],
  ["table", "Table"],
];

const LONGEST_LABEL = 28;

export class Chart {
  /** @param {AbortSignal} signal */
  constructor(signal) {
    this.element = el("div", "chart");
    this.plot = new Plot(signal);
    this.table = new Table("Rows");
  }

  /**
   * @param {Result} result
   * @param {ChartKind} wanted
   */
  show(result, wanted) {
    const found = fit(result, wanted);
    let content;
    if (found.kind === "number") {
      content = numbers(result, found);
    } else if (found.kind === "table") {
      this.table.showResult(result);
      content = this.table.element;
    } else {
      const [measures, labels] = [found.measures, found.labels].map((part) =>
        part.map((at) => result.columns[at].name).join(", "),
      );
      // Each bar needs the room for its label.
      const room = found.kind === "bar" ? `${60 + 18 * result.rows.length}px` : "";
      this.plot.element.style.minHeight = room;
      const figure = found.kind === "bar" ? bars : series;
      this.plot.show(`A ${found.kind} chart of ${measures} by ${labels}`, () => figure(result, found));
      content = this.plot.element;
    }
    if (!content.isEqualNode(this.element.firstChild)) fill(this.element, content);
  }
}

/**
 * @param {unknown[]} row
 * @param {number[]} columns
 */
function label(row, columns) {
  return columns.map((at) => textOf(row[at])).join(" · ");
}

/** @param {string} text */
function shortLabel(text) {
  const characters = [...text];
  return literal(
    characters.length > LONGEST_LABEL ? `${characters.slice(0, LONGEST_LABEL - 1).join("")}…` : text,
  );
}

/**
 * The exact value, where the drawing has only a rounded one.
 * @param {Result} result
 * @param {Fit} found
 * @param {unknown[]} row
 * @param {number} measure
 */
function hover({ columns }, { labels }, row, measure) {
  const value = `${literal(columns[measure].name)}: ${literal(grouped(row[measure]))}`;
  return `${literal(label(row, labels))}<br>${value}`;
}

/**
 * @param {Result} result
 * @param {Fit} found
 */
function numbers({ columns, rows: [row] }, { labels, measures }) {
  const tiles = measures.map((at) => {
    const caption = [label(row, labels), measures.length > 1 && columns[at].name].filter(Boolean).join(" · ");
    return el("div", {}, el("strong", {}, grouped(row[at])), el("span", "muted", caption));
  });
  return el("div", "numbers", ...tiles);
}

/**
 * One series for each measure and each value of the further labels.
 * @param {Result} result
 * @param {Fit} found
 * @returns {Figure}
 */
function series(result, found) {
  const { columns, rows } = result;
  const [x, ...splits] = found.labels;
  const dated = isTime(columns[x].type);
  /** @param {unknown[]} row */
  const place = (row) => (dated ? Date.parse(textOf(row[x])) : (numberOf(row[x]) ?? NaN));
  const sorted = rows.toSorted((a, b) => place(a) - place(b));
  const groups = [...Map.groupBy(sorted, (row) => JSON.stringify(splits.map((at) => textOf(row[at]))))];
  // In the order of their names, so that a series keeps its colour through a refresh.
  groups.sort(([a], [b]) => a.localeCompare(b));
  const pairs = groups.flatMap(([, group]) => found.measures.map((measure) => ({ group, measure })));
  const lines = found.kind === "line";

  /** @type {Data[]} */
  const data = pairs.map(({ group, measure }, index) => {
    const named = splits.length === 0 || found.measures.length > 1;
    const name = [label(group[0], splits), named && columns[measure].name].filter(Boolean).join(" · ");
    const color = colour(`series-${index}`);
    return {
      type: "scatter",
      mode: !lines ? "markers" : group.length > 30 ? "lines" : "lines+markers",
      name: shortLabel(name),
      x: group.map((row) => (dated ? textOf(row[x]) : place(row))),
      y: group.map((row) => numberOf(row[measure])),
      hovertext: group.map((row) => hover(result, found, row, measure)),
      hoverinfo: "text",
      line: { color, width: 2 },
      marker: { color, size: 6 },
      fill: lines && pairs.length <= 2 ? "tozeroy" : "none",
      fillcolor: colour(`series-${index}`, 0.1),
    };
  });
  const title = { text: dated ? "" : literal(columns[x].name) };
  const xaxis = axis({ type: dated ? "date" : "linear", showgrid: false, title });
  return { data, layout: { xaxis, yaxis: axis({ type: "linear", rangemode: "tozero" }), showlegend: true } };
}

/**
 * Measures stand side by side, each on a scale of its own.
 * @param {Result} result
 * @param {Fit} found
 * @returns {Figure}
 */
function bars(result, found) {
  const { columns, rows } = result;
  // Rows are placed by number, since two labels may be the same once shortened.
  const places = [...rows.keys()];
  const ticktext = rows.map((row) => shortLabel(label(row, found.labels)));
  /** @type {Partial<Layout>} */
  const layout = {
    yaxis: axis({ tickvals: places, ticktext, autorange: "reversed", showgrid: false, zeroline: false }),
    bargap: 0.35,
    showlegend: true,
  };
  const labelled = rows.length <= 12;
  const share = 1 / found.measures.length;
  /** @type {Data[]} */
  const data = found.measures.map((measure, index) => {
    const suffix = index === 0 ? "" : index + 1;
    const domain = [index * share, (index + 1) * share - (index + 1 < found.measures.length ? 0.05 : 0)];
    Object.assign(layout, {
      [`xaxis${suffix}`]: axis({ type: "linear", domain, nticks: 4, visible: !labelled, tickangle: 0 }),
    });
    return {
      type: "bar",
      orientation: "h",
      name: shortLabel(columns[measure].name),
      xaxis: `x${suffix}`,
      x: rows.map((row) => numberOf(row[measure])),
      y: places,
      text: labelled ? rows.map((row) => literal(grouped(row[measure]))) : undefined,
      textangle: 0,
      insidetextfont: { color: colour("on-accent") },
      hovertext: rows.map((row) => hover(result, found, row, measure)),
      hoverinfo: "text",
      marker: { color: colour(`series-${index}`), cornerradius: 3 },
    };
  });
  return { data, layout };
}
