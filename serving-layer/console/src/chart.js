// Shows a result as numbers, lines, bars, points or a table.

/** @import { Data } from "plotly.js" */
/** @import { Fit } from "./fit.js" */
/** @import { Figure } from "./plot.js" */
/** @import { ChartKind, Result } from "./types.js" */
import { bars } from "./bars.js";
import { el, fill } from "./dom.js";
import { fit } from "./fit.js";
import { hover, label, shortened } from "./labels.js";
import { axis, literal, numberAxis, Plot } from "./plot.js";
import { Table } from "./table.js";
import { colour } from "./theme.js";
import { axisTime, isInstant } from "./times.js";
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
      this.plot.show(`A ${found.kind} chart of ${measures} by ${labels}`, (width) =>
        figure(result, found, width),
      );
      content = this.plot.element;
    }
    if (!content.isEqualNode(this.element.firstChild)) fill(this.element, content);
  }
}

/**
 * @param {Result} result
 * @param {Fit} found
 */
function numbers({ columns, rows: [row] }, { labels, measures }) {
  const tiles = measures.map((at) => {
    const caption = [label(row, labels), measures.length > 1 && columns[at].name].filter(Boolean).join(" · ");
    const figure = el("strong", {}, grouped(row[at]));
    figure.style.setProperty("--characters", String(grouped(row[at]).length));
    return el("div", {}, figure, el("span", "muted", caption));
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
  const place = (row) => (dated ? axisTime(textOf(row[x])) : (numberOf(row[x]) ?? NaN));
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
      name: literal(shortened(name)),
      x: group.map((row) => (dated ? new Date(place(row)).toJSON() : place(row))),
      y: group.map((row) => numberOf(row[measure])),
      hovertext: group.map((row) => hover(result, found, row, measure)),
      hoverinfo: "text",
      line: { color, width: 2 },
      marker: { color, size: 6 },
      fill: lines && pairs.length <= 2 ? "tozeroy" : "none",
      fillcolor: colour(`series-${index}`, 0.1),
    };
  });
  let zone = "";
  if (columns[x].type === "TIMESTAMP") zone = isInstant(textOf(rows[0][x])) ? " (UTC)" : " (wall-clock time)";
  const title = { text: literal(columns[x].name) + zone, standoff: 6, font: { size: 12 } };
  const xaxis = dated
    ? axis({ type: "date", showgrid: false, title })
    : numberAxis(rows.map(place), { showgrid: false, title });
  const values = found.measures.flatMap((at) => rows.map((row) => numberOf(row[at])));
  return { data, layout: { xaxis, yaxis: numberAxis(values, { rangemode: "tozero" }), showlegend: true } };
}
