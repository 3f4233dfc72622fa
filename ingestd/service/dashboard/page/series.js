// The recent series and their ledgers.

import { byId, fill, make, setText } from "./dom.js";
import { clockTime, whole } from "./format.js";

const REASONS = { superseded: "no end", timeout: "timed out", shutdown: "daemon stopped" };
const COLUMNS = 7;

const ranges = (list) => list.map(([first, last]) => (first === last ? first : `${first}–${last}`)).join(", ");

function ledgerCell(series) {
  if (!series.reason) return ["running", ""];
  const duplicates = series.duplicate ? [`${whole(series.duplicate)} duplicate`] : [];
  if (series.complete) return [["complete", ...duplicates].join("; "), "good"];
  const faults = [
    series.missing.length && `missing ${ranges(series.missing)}`,
    series.failed.length && `failed ${ranges(series.failed)}`,
    series.failed_analyses.length && `${series.failed_analyses.join(", ")} raised an error`,
    !series.started && "no start",
    REASONS[series.reason],
    ...duplicates,
  ];
  return [(faults.filter(Boolean).join("; ") || "incomplete") + (series.has_more_ranges ? "; …" : ""), "bad"];
}

export function showSeries(recent) {
  const makeRow = () => make("tr", "", ...Array.from({ length: COLUMNS }, () => make("td")));
  fill(byId("series-rows"), recent, makeRow, (row, series) => {
    const loss = (count) => (count === undefined ? ["–", ""] : [whole(count), count ? "bad" : ""]);
    const cells = [
      [series.number ?? series.uid.slice(0, 8), ""],
      [clockTime(new Date(1000 * series.began)), ""],
      [whole(series.processed) + (series.expected === null ? "" : ` of ${whole(series.expected)}`), ""],
      ...[series.missing_count, series.dropped, series.corrupt].map(loss),
      ledgerCell(series),
    ];
    cells.forEach(([text, tone], index) => {
      setText(row.cells[index], text);
      row.cells[index].className = tone;
    });
    row.title = cells.at(-1)[0];
  });
}
