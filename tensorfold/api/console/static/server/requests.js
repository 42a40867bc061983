// A row for each request, which stays after it has ended.

import { post } from "../api.js";
import { h } from "../dom.js";
import { count, duration, plural } from "../format.js";
import { toast } from "../notices.js";
import { card, meter, pill } from "../widgets.js";

const MOST_IN_FLIGHT_SHOWN = 200;
const COLUMNS = ["Request", "State", "Prompt", "Cached", "Reply", "Tokens/s", "Time"];
const TONES = { reading: "busy", replying: "busy", finished: "good", failed: "bad", cancelled: "warn", "cut off": "warn" };

export function requests(status) {
  const inFlight = status.requests.slice(0, MOST_IN_FLIGHT_SHOWN);
  const unshown = status.requests.length - inFlight.length;
  const rows = [...inFlight.map((each) => row(each, true)), ...status.ended_requests.toReversed().map((each) => row(each, false))];
  const head = [...COLUMNS, h("span.unseen", null, "Actions")].map((name) => h("th", { scope: "col" }, name));
  return card("requests", "Requests",
    rows.length
      ? h("div.rows", null, h("table", null, h("thead", null, h("tr", null, head)), h("tbody", null, rows)))
      : h("p.empty", null, "None yet. Each appears here as it arrives."),
    unshown > 0 && h("p.note", null, `${plural(unshown, "later request")} not shown.`));
}

function row(request, isInFlight) {
  const { id, prompt_tokens: total, prompt_tokens_done: done } = request;
  const cached = Math.min(done, request.cached_tokens);
  const state = request.state !== "running" ? request.state : done < total ? "reading" : "replying";
  const progress = { role: "progressbar", "aria-label": "Prompt", "aria-valuenow": done, "aria-valuemax": total };
  const cancel = () => post("console/cancel", { id }).catch((error) => toast(error.message));
  const figure = (label, text) => h("td.number", { "data-label": label }, text);
  return h("tr", { key: id },
    h("td.name", null, h("code", { title: id }, id.slice(0, 8)), request.background && h("span.note", null, " background")),
    h("td.state", null, pill(TONES[state] ?? "quiet", state)),
    h("td.progress", null, h("div", null,
      meter([["cached", cached], ["live", done - cached]], total, progress),
      h("span", null, done < total && `${count(done)} / `, count(total)))),
    figure("Cached", count(request.cached_tokens)),
    figure("Reply", count(request.completion_tokens)),
    figure("Tokens/s", request.tokens_per_second ? count(request.tokens_per_second) : "–"),
    figure("Time", duration(request.age_s)),
    h("td.act", null, isInFlight && h("button.small.danger", { "aria-label": `Cancel ${id.slice(0, 8)}`, onclick: cancel }, "Cancel")));
}
