// The server's state, kept fresh while the page is visible.

import { get } from "./api.js";

const POLL_MS = 500;
const PATIENCE_MS = 10_000;
const KEPT_LOG_LINES = 500;
const listeners = [];

/** `status` is the last that arrived, and `problem` says why there is none newer. */
export const live = { status: null, problem: null, log: [] };

export const onLive = (listener) => listeners.push(listener);

export async function poll() {
  for (;;) {
    while (document.hidden) await new Promise((resolve) => addEventListener("visibilitychange", resolve, { once: true }));
    try {
      const signal = live.status && AbortSignal.timeout(PATIENCE_MS); // the first may wait for the key to be typed
      live.status = await get(`console/state?cursor=${live.status?.cursor ?? ""}`, { signal });
      live.log = [...live.log, ...live.status.log].slice(-KEPT_LOG_LINES);
      live.problem = null;
    } catch (error) {
      live.problem = error.message;
    }
    for (const listener of listeners) queueMicrotask(listener); // so that one that throws can't end the polling
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
}
