// Charts of tokens a second, from the totals that this page has seen.

import { h } from "../dom.js";
import { count } from "../format.js";
import { card } from "../widgets.js";

const SPAN_S = 60;
const SMOOTHING_S = 2;
const [WIDTH, HEIGHT] = [300, 100];
let samples = [];

export function noteTotals(totals) {
  const at_s = performance.now() / 1000;
  const earlier = samples.findLast((sample) => at_s - sample.at_s >= SMOOTHING_S) ?? samples[0];
  // A total steps back when a recovery starts a prompt again, and when the server restarts.
  const rate = (name) => (earlier ? Math.max(0, totals[name] - earlier.totals[name]) / (at_s - earlier.at_s) : 0);
  samples = samples.filter((sample) => at_s - sample.at_s <= SPAN_S);
  samples.push({ at_s, totals, completion: rate("completion_tokens"), prompt: rate("computed_prompt_tokens") });
}

export const throughput = () => [chart("completion", "Reply throughput"), chart("prompt", "Prompt throughput")];

function chart(series, title) {
  const last = samples.at(-1);
  const peak = Math.max(0, ...samples.map((sample) => sample[series]));
  const x = (sample) => (WIDTH * (1 - (last.at_s - sample.at_s) / SPAN_S)).toFixed(1);
  const y = (sample) => (HEIGHT - 1 - (0.9 * HEIGHT * sample[series]) / (peak || 1)).toFixed(1);
  const line = samples.map((sample) => `${x(sample)},${y(sample)}`).join(" ");
  return card(`chart ${series}`, title,
    h("p.figure", null, h("strong", null, count(last?.[series] ?? 0)), " tokens/s"),
    h("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", "aria-hidden": "true" },
      h("path.grid", { d: [9, 54, 99].map((level) => `M0 ${level}H${WIDTH}`).join("") }),
      last && [
        h("polygon", { points: `${x(samples[0])},${HEIGHT} ${line} ${WIDTH},${HEIGHT}` }),
        h("polyline", { points: line }),
      ]),
    h("p.axis", null, h("span", null, `Last ${SPAN_S} s`), h("span", null, `Peak ${count(peak)}`)));
}
