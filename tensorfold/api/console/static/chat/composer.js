// The message being written, and its attachments.

import { byId, h, render } from "../dom.js";
import { live } from "../live.js";
import { iconButton } from "../widgets.js";
import { describeLimits, MAX_FILES, read } from "./attachments.js";
import { chip } from "./thread.js";

const [form, input, picker] = [byId("composer"), byId("draft"), byId("files")];
let attachments = []; // one that is still being read has no `text`
let problems = [];
let stopReply = null;

export const focusComposer = () => input.focus();

/** `send` takes the draft, and throws to hand it back. */
export function onSend(send) {
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (!canSend()) return;
    const draft = { content: input.value.toWellFormed(), attachments };
    [input.value, attachments, problems] = ["", [], []];
    draw();
    try {
      await send(draft);
    } catch (error) {
      input.value = [draft.content, input.value].filter(Boolean).join("\n\n"); // keeping what was typed meanwhile
      attachments = [...draft.attachments, ...attachments];
      problems = error.name === "AbortError" ? [] : [`Not sent. ${error.message}`];
      draw();
    }
  };
}

/** `stop` ends the reply that is streaming, if there is one. */
export function drawComposer(stop) {
  stopReply = stop;
  drawActions();
}

const canSend = () =>
  !stopReply && Boolean(input.value.trim() || attachments.length) && attachments.every(({ text }) => text !== undefined);

function draw() {
  const warnings = attachments.filter(({ warning }) => warning).map(({ name, warning }) => `${name}: ${warning}`);
  render(byId("composer-problem"), [...problems, ...warnings].map((problem) => h("p.notice", null, problem)));
  render(byId("attachments"), attachments.map((attachment) =>
    chip(attachment, iconButton("close", `Remove ${attachment.name}`, () => detach(attachment)))));
  drawActions();
  input.style.height = "auto";
  input.style.height = `${input.scrollHeight}px`;
}

function drawActions() {
  const limits = live.status?.limits;
  render(byId("composer-actions"),
    iconButton("attach", "Attach files", () => picker.click(), { disabled: !limits }),
    h("span.note", null, limits && describeLimits(limits)),
    stopReply
      ? iconButton("stop", "Stop", stopReply, { class: "primary", key: "stop" })
      : iconButton("send", "Send", null, { class: "primary", key: "send", type: "submit", disabled: !canSend() }));
}

function detach(attachment) {
  attachments = attachments.filter((other) => other !== attachment);
  draw();
}

async function attach(files) {
  const room = Math.max(0, MAX_FILES - attachments.length);
  problems = files.slice(room).map(({ name }) => `${name} is not attached. A message takes ${MAX_FILES} files.`);
  const reading = files.slice(0, room).map((file) => [file, { name: file.name }]);
  attachments = [...attachments, ...reading.map(([, attachment]) => attachment)];
  draw();
  for (const [file, attachment] of reading) {
    try {
      if (!live.status) throw new Error("The server can't be reached.");
      Object.assign(attachment, await read(file, live.status.limits));
      draw();
    } catch (error) {
      problems.push(`${file.name} is not attached. ${error.message}`);
      detach(attachment);
    }
  }
}

input.oninput = draw;
input.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit();
};
input.onpaste = ({ clipboardData }) => {
  if (!clipboardData.types.includes("text/plain")) attach([...clipboardData.files]);
};
picker.onchange = () => {
  attach([...picker.files]);
  picker.value = "";
};
byId("chat").ondragover = (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
};
byId("chat").ondrop = (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attach([...event.dataTransfer.files]);
};
