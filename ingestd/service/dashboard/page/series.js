// The recent series and their ledgers.

import { byId, fill, make, setText } from "./dom.js";
import { clockTime, plural, span, whole } from "./format.js";

const REASONS = { superseded: "no end", timeout: "timed out", shutdown: "daemon stopped", aborted: "aborted" };
const COLUMNS = 7;

const ranges = (list) => list.map(([first, last]) => span(first, last)).join(", ");

const nameOf = (series) => series.number ?? series.uid.slice(0, 8);

function ledgerCell(series) {
  const warnings = series.warning_count ? [plural(series.warning_count, "warning")] : [];
  if (!series.reason) {
    const damaged = series.damaged_count ? [`${whole(series.damaged_count)} damaged`] : [];
    return [["running", ...damaged, ...warnings].join("; "), warnings.length ? "warn" : ""];
  }
  const duplicates = series.duplicate ? [`${whole(series.duplicate)} duplicate`] : [];
  if (series.complete) return [["complete", ...duplicates, ...warnings].join("; "), warnings.length ? "warn" : "good"];
  const faults = [
    series.missing.length && `missing ${ranges(series.missing)}`,
    series.damaged.length && `damaged ${ranges(series.damaged)}`,
    series.failed.length && `failed ${ranges(series.failed)}`,
    series.failed_analyses.length && `${series.failed_analyses.join(", ")} raised an error`,
    !series.started && "no start",
    REASONS[series.reason],
    ...duplicates,
  ];
  const text = (faults.filter(Boolean).join("; ") || "incomplete") + (series.has_more_ranges ? "; …" : "");
  return [[text, ...warnings].join("; "), "bad"];
}

function showWarnings(warned) {
  // Series that follow each other often have the same warning, which is then shown once.
  const seriesByText = new Map();
  for (const series of warned) {
    const more = series.warning_count - series.warnings.length;
    for (const text of more ? [...series.warnings, `The log has ${more} more.`] : series.warnings) {
      seriesByText.set(text, [nameOf(series), ...(seriesByText.get(text) ?? [])]);
    }
  }
  byId("warnings").hidden = !seriesByText.size && !byId("fault-rows").children.length;
  fill(
    byId("warning-rows"),
    [...seriesByText],
    () => make("p", "", make("strong"), make("span")),
    (row, [text, names]) => {
      setText(row.firstChild, `Series ${names.join(", ")}: `);
      setText(row.lastChild, text);
    },
  );
}

export function showSeries({ series: recent, warned }) {
  showWarnings(recent.filter((series) => warned.includes(series.uid)));
  const makeRow = () => make("tr", "", ...Array.from({ length: COLUMNS }, () => make("td")));
  fill(byId("series-rows"), recent, makeRow, (row, series) => {
    const loss = (count) => [whole(count), count ? "bad" : ""];
    const cells = [
      [nameOf(series), ""],
      [clockTime(new Date(1000 * series.began)), ""],
      [whole(series.processed) + (series.expected === null ? "" : ` of ${whole(series.expected)}`), ""],
      ...[series.missing_count, series.dropped, series.corrupt].map(loss),
      ledgerCell(series),
    ];
    cells.forEach(([text, tone], index) => {
      setText(row.cells[index], text);
      row.cells[index].className = tone;
    });
    row.title = [cells.at(-1)[0], ...series.warnings].join("\n");
  });
}
