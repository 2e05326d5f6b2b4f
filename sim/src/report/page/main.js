// Puts the page together.

import { fill, html } from "#map/dom.js";
import { readReport } from "#page/data.js";
import { comparison, headline, priorities, violations } from "#page/figures.js";

const report = readReport();
const shown = html("div", { id: "run" });
const runs = comparison(report, (run) => fill(shown, [headline(run), priorities(run)]));
fill(document.body, [violations(report), runs.element, shown]);
if (report.runs.length > 0) runs.choose(0);
