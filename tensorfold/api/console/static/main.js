// The frame around the screens: navigation, the server's state and the theme.

import { showChat } from "./chat/screen.js";
import { byId, h, render } from "./dom.js";
import { live, onLive, poll } from "./live.js";
import { showModels } from "./models.js";
import { showServer } from "./server/screen.js";
import { iconButton, pill } from "./widgets.js";

const SCREENS = { server: showServer, chat: showChat, models: showModels };
const STATES = {
  ready: ["good", "Ready"],
  starting: ["busy", "Starting"],
  recovering: ["warn", "Recovering"],
  stopped: ["bad", "Stopped"],
};

function route() {
  const [asked, detail] = location.hash.slice(1).split("/");
  const shown = Object.hasOwn(SCREENS, asked) ? asked : "server";
  for (const name of Object.keys(SCREENS)) byId(name).hidden = name !== shown;
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${shown}` ? "page" : null;
  document.title = `${byId(shown).ariaLabel} · TensorFold`;
  SCREENS[shown](detail);
}

function drawState() {
  const { status, problem } = live;
  const [tone, text] = problem ? ["bad", "Unreachable"] : status.switching_to ? ["busy", "Switching"] : STATES[status.state];
  render(byId("state"), h("span.served", null, status?.model), pill(tone, text));
}

function toggleTheme() {
  const { dataset } = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const other = (dataset.theme || system) === "dark" ? "light" : "dark";
  dataset.theme = other === system ? "" : other; // back to following the system
  localStorage.setItem("tensorfold.theme", dataset.theme);
}

/** The first click of a double-click may put another row's button, or a dialog's, under the pointer. */
function ignoreRepeatedClick(event) {
  if (event.detail < 2 || !event.target.closest("button, a")) return;
  event.preventDefault();
  event.stopPropagation();
}

addEventListener("click", ignoreRepeatedClick, { capture: true });
render(byId("theme"), iconButton("theme", "Light or dark", toggleTheme));
addEventListener("hashchange", route);
onLive(drawState);
route();
poll();
