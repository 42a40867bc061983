// The Chat screen. The address names the open chat, so a reload or a bookmark returns to it.

import { byId, followingEnd, h, render } from "../dom.js";
import { onLive } from "../live.js";
import { iconButton } from "../widgets.js";
import { drawComposer, focusComposer, onSend } from "./composer.js";
import { exchange, exchanges, withMessages } from "./replying.js";
import { closeDrawer, drawSidebar, toggleDrawer } from "./sidebar.js";
import { chats, exportChats, load, newId, onChats, storage } from "./store.js";
import { thread } from "./thread.js";

const [screen, box] = [byId("chat"), byId("thread")];
let openId = newId();
let isFrameDue = false;

export function showChat(id = openId) {
  openId = id === "new" || !/^\w+$/.test(id) ? newId() : id;
  history.replaceState(null, "", `#chat/${openId}`);
  drawSidebar(openId);
  drawConversation();
  box.scrollTop = box.scrollHeight;
  if (matchMedia("(pointer: fine)").matches) focusComposer(); // on a phone it would raise the keyboard
}

function drawConversation() {
  const [chat, running] = [chats.get(openId), exchanges.get(openId)];
  render(byId("chat-head"),
    h("header", null, iconButton("menu", "Chats", toggleDrawer), h("h1", null, chat?.title ?? "New chat")),
    storage.problem && h("p.notice", { role: "alert" },
      storage.problem, " ", chats.size > 0 && h("button.small", { onclick: exportChats }, "Download chats")));
  const messages = withMessages(chat?.messages ?? [], running?.messages ?? []);
  followingEnd(box, () => render(box, h("div.messages", { key: openId }, thread(messages, running?.messages.at(-1)))));
  drawComposer(running?.stop);
}

/** Tokens can come faster than frames. */
function drawSoon() {
  if (isFrameDue) return;
  isFrameDue = true;
  requestAnimationFrame(() => {
    isFrameDue = false;
    if (!screen.hidden) drawConversation();
  });
}

onSend((draft) => {
  if (!chats.has(openId)) showChat("new"); // the address may name a deleted chat, which Undo can still bring back
  const exchanging = exchange(openId, draft, drawSoon);
  drawConversation();
  box.scrollTop = box.scrollHeight;
  return exchanging;
});
onChats(() => {
  drawSidebar(openId);
  drawSoon();
});
onLive(() => drawComposer(exchanges.get(openId)?.stop));
box.onclick = closeDrawer;
screen.onkeydown = ({ key }) => {
  if (key === "Escape") closeDrawer();
};
load();
