// Requests to the server. One that lacks the API key waits while the page asks for it.

import { byId } from "./dom.js";

const KEY_ITEM = "tensorfold.key";
let key = "";
let asking = null;
try {
  key = sessionStorage.getItem(KEY_ITEM) ?? localStorage.getItem(KEY_ITEM) ?? "";
} catch {
  // Storage is blocked, so the key lasts as long as the page.
}

export class Refusal extends Error {}

/** Resolves to a successful response. Paths are relative, so that a proxy may add a prefix. */
export async function request(path, options = {}) {
  for (;;) {
    const offered = key;
    const asBytes = String.fromCharCode(...new TextEncoder().encode(offered)); // a header can't hold Unicode
    const headers = { ...options.headers, ...(offered && { "x-api-key": asBytes }) };
    const response = await fetch(path, { ...options, headers }).catch((error) => {
      throw error.name === "AbortError" ? error : new Error("The server can't be reached.");
    });
    if (response.ok) return response;
    const error = (await response.json().catch(() => null))?.error;
    if (response.status !== 401) throw new Refusal(error?.message ?? `The server answered ${response.status}.`);
    if (key === offered) await (asking ??= askForKey());
  }
}

export const jsonBody = (body) => ({
  method: "POST",
  headers: { "Content-Type": "application/json" },
  body: JSON.stringify(body),
});

export const get = async (path, options) => (await request(path, options)).json();

export const post = (path, body, options) => get(path, { ...jsonBody(body), ...options });

async function askForKey() {
  const [dialog, input] = [byId("key"), byId("key-value")];
  byId("key-problem").textContent = key ? "That key was refused." : "";
  dialog.showModal();
  await new Promise((resolve) => (dialog.onclose = resolve));
  [key, input.value, asking] = [input.value.trim(), "", null];
  try {
    for (const storage of [sessionStorage, localStorage]) storage.removeItem(KEY_ITEM);
    (byId("key-remember").checked ? localStorage : sessionStorage).setItem(KEY_ITEM, key);
  } catch {
    // As above.
  }
}
