// The messages of one chat.

import { h } from "../dom.js";
import { count, plural } from "../format.js";
import { icon } from "../widgets.js";
import { copyButton, markdown } from "./markdown.js";

let parsed = new Map(); // by text, so that only the reply that grows is parsed again

export function thread(messages, growing) {
  const earlier = parsed;
  parsed = new Map();
  const parse = (text) => parsed.set(text, earlier.get(text) ?? markdown(text)).get(text);
  if (!messages.length) {
    return h("div.welcome", null,
      h("img", { src: "static/icon.svg", alt: "", width: 44, height: 44 }),
      h("h2", null, "Ask the model anything"),
      h("p.note", null, "Chats are kept in this browser, and not on the server."));
  }
  return messages.map((message) => (message.role === "user" ? question(message) : reply(message, message === growing, parse)));
}

export const chip = ({ name, text }, ...more) => h("li", null,
  icon("file"),
  h("span.file-name", null, name),
  h("span.note", null, text === undefined ? "reading…" : plural(text.length, "character")),
  more);

const question = ({ id, content, attachments }) => h("article.question", { key: id, "aria-label": "You" },
  attachments.length > 0 && h("ul.chips", null, attachments.map((attachment) => chip(attachment))),
  content && h("p.literal", null, content));

function reply(message, isGrowing, parse) {
  const { id, content, reasoning, error } = message;
  const facts = [
    message.unfinished && !error && "Unfinished",
    message.finishReason === "length" && "Cut at the length limit",
    message.model,
    message.tokens && plural(message.tokens, "token"),
    message.tokensPerSecond && `${count(message.tokensPerSecond)} tokens/s`,
  ];
  return h("article.reply", { key: id, "aria-label": "The model", "aria-busy": String(isGrowing) },
    reasoning && h("details", null,
      h("summary", null, isGrowing && !content ? "Reasoning…" : "Reasoning"),
      h("div.markdown", null, parse(reasoning))),
    h("div.markdown", null, parse(content)),
    error && h("p.notice", null, error),
    isGrowing
      ? h("p.working", { "aria-hidden": "true" })
      : h("footer.note", null, content && copyButton("Copy reply", content), facts.filter(Boolean).join(" · ")));
}
