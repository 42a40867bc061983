// One exchange: a message goes out, and its reply streams into the chat.

import { announce } from "../notices.js";
import { shortTitle, startReply, suggestTitle } from "./completion.js";
import { change, chats, newId } from "./store.js";

const SAVE_EVERY_MS = 1000;

/** By chat id: { messages, stop }. These messages are newer than their stored copies. */
export const exchanges = new Map();

export const withMessages = (stored, newer) => [
  ...stored.map((message) => newer.find(({ id }) => id === message.id) ?? message),
  ...newer.filter(({ id }) => !stored.some((message) => message.id === id)),
];

/** Throws, and leaves the chat as it was, unless the server takes the message. */
export async function exchange(chatId, draft, onProgress) {
  const before = chats.get(chatId);
  const question = { id: newId(), role: "user", ...draft };
  const reply = { id: newId(), role: "assistant", content: "", reasoning: "", unfinished: true };
  const stopper = new AbortController();
  const title = shortTitle(draft.content) || draft.attachments[0].name;
  const blank = before ?? { id: chatId, title, titledBy: null, pinned: false, messages: [] };
  let savedAt = 0;

  // If another tab deletes the chat meanwhile, this brings it back: better than losing the reply.
  function save() {
    const [messages, updatedAt] = [[question, { ...reply }], Date.now()];
    savedAt = updatedAt;
    change(chatId, (chat) => ({ ...(chat ?? blank), updatedAt, messages: withMessages((chat ?? blank).messages, messages) }));
  }

  async function follow(chunks) {
    try {
      for await (const chunk of chunks) {
        if (stopper.signal.aborted) break;
        absorb(reply, chunk);
        if (Date.now() - savedAt > SAVE_EVERY_MS) save();
        onProgress();
      }
    } catch (error) {
      if (!stopper.signal.aborted) reply.error = error.message;
    }
    reply.unfinished = stopper.signal.aborted || Boolean(reply.error);
  }

  exchanges.set(chatId, { messages: [question, reply], stop: () => stopper.abort() });
  onProgress();
  try {
    const chunks = await startReply([...blank.messages, question], stopper.signal);
    save();
    await follow(chunks);
    if (chats.has(chatId) || !stopper.signal.aborted) save();
  } finally {
    exchanges.delete(chatId);
    onProgress();
  }
  announce(reply.error ?? reply.content);
  if (!reply.unfinished && !chats.get(chatId)?.titledBy) entitle(chatId, blank.messages[0] ?? question);
}

function absorb(reply, { model, choices, usage, tensorfold }) {
  const { delta, finish_reason } = choices?.[0] ?? {};
  reply.content += delta?.content ?? "";
  reply.reasoning += delta?.reasoning_content ?? "";
  reply.model = model ?? reply.model;
  reply.finishReason = finish_reason ?? reply.finishReason;
  reply.tokens = usage?.completion_tokens ?? reply.tokens;
  reply.tokensPerSecond = tensorfold?.tokens_per_second ?? reply.tokensPerSecond;
}

async function entitle(chatId, firstMessage) {
  const title = await suggestTitle(firstMessage).catch(() => ""); // its first words will do until the next reply
  if (title) change(chatId, (chat) => (chat && !chat.titledBy ? { ...chat, title, titledBy: "model" } : chat));
}
