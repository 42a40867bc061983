// Questions, toasts, and news for screen readers.

import { byId, h, render } from "./dom.js";
import { iconButton } from "./widgets.js";

const TOAST_MS = 8000;
const toasts = new Set();
let toastCount = 0;

export async function confirmed(title, text, action) {
  const dialog = byId("question");
  byId("question-title").textContent = title;
  byId("question-text").textContent = text;
  byId("question-yes").textContent = action;
  dialog.returnValue = "";
  dialog.showModal();
  await new Promise((resolve) => (dialog.onclose = resolve));
  return dialog.returnValue === "yes";
}

/** With `undo` it offers that, and calls `commit` if it goes without the offer being taken. */
export function toast(text, { undo, commit } = {}) {
  const end = (then) => () => {
    if (!toasts.delete(entry)) return;
    draw();
    then?.();
  };
  const view = h("div.toast", { key: ++toastCount },
    h("span", null, text),
    undo && h("button", { onclick: end(undo) }, "Undo"),
    iconButton("close", "Dismiss", end(commit)));
  const entry = { view, dismiss: end(commit) };
  toasts.add(entry);
  draw();
  setTimeout(entry.dismiss, TOAST_MS);
}

export const announce = (text) => (byId("announcer").textContent = text);

const draw = () => render(byId("toasts"), [...toasts].map((entry) => entry.view));

addEventListener("pagehide", () => toasts.forEach((entry) => entry.dismiss()));
