// Chats, kept in IndexedDB.
//
// A chat is { id, title, titledBy, pinned, updatedAt, messages }. A change is a function that is applied to the
// stored copy inside a transaction, so two tabs never overwrite each other. Until that succeeds it stays in
// `unsaved`, and is applied again over whatever is read.

const DATABASE = "tensorfold-chats";
const FORMAT_VERSION = 1;
const otherTabs = new BroadcastChannel(DATABASE);
const unsaved = new Map(); // by chat id, a list of edits
const listeners = [];
let database = null;
let lastTask = Promise.resolve();

export const chats = new Map();
export const storage = { problem: null };

export const onChats = (listener) => listeners.push(listener);

export const newId = () => Array.from(crypto.getRandomValues(new Uint32Array(3)), (part) => part.toString(36)).join("");

/** `edit` returns the new chat, or null to delete it. It gets the old one, if there is one, and must be repeatable. */
export function change(id, edit) {
  unsaved.set(id, [...(unsaved.get(id) ?? []), edit]);
  show(id, edit(chats.get(id)));
  notify();
  return inTurn(save);
}

export const amend = (id, fields) => change(id, (chat) => chat && { ...chat, ...fields });

export const load = () => inTurn(() => read());

export function exportChats() {
  const content = JSON.stringify({ version: FORMAT_VERSION, chats: [...chats.values()] }, null, 1);
  const href = URL.createObjectURL(new Blob([content], { type: "application/json" }));
  Object.assign(document.createElement("a"), { href, download: "tensorfold-chats.json" }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

const notify = () => listeners.forEach((listener) => listener());

const show = (id, chat) => (chat ? chats.set(id, chat) : chats.delete(id));

const edited = (chat, edits = []) => edits.reduce((each, edit) => edit(each), chat);

const result = (request) => new Promise((resolve, reject) => {
  request.onsuccess = () => resolve(request.result);
  request.onerror = () => reject(request.error);
});

function inTurn(task) {
  lastTask = lastTask.then(task).catch((error) => (storage.problem = explain(error))).then(notify);
  return lastTask;
}

function explain(error) {
  if (error?.name === "VersionError") return "A newer TensorFold saved the chats in this browser. They are untouched, and this version can't show or add to them.";
  if (error?.name === "QuotaExceededError") return "The browser's storage is full, so the latest changes are not saved. Delete some chats, or download them.";
  return `The browser won't store chats (${error?.message}). They last only while this page is open.`;
}

async function opened() {
  if (database) return database;
  const opening = indexedDB.open(DATABASE, FORMAT_VERSION);
  opening.onupgradeneeded = () => opening.result.createObjectStore("chats", { keyPath: "id" });
  database = await result(opening);
  database.onversionchange = database.onclose = () => {
    database?.close(); // or a newer version in another tab would wait for ever
    database = null;
  };
  return database;
}

async function read(id) {
  const store = (await opened()).transaction("chats").objectStore("chats");
  const found = await result(store.getAll(id));
  if (id && !found.length && !unsaved.has(id)) chats.delete(id);
  for (const chat of found) show(chat.id, edited(chat, unsaved.get(chat.id)));
}

async function save() {
  let failure = null;
  // Deletions go first, since they may make room for the rest.
  for (const id of [...unsaved.keys()].sort((a, b) => chats.has(a) - chats.has(b))) {
    await saveOne(id).catch((error) => (failure ??= error));
  }
  if (failure) throw failure;
  storage.problem = null;
}

async function saveOne(id) {
  const transaction = (await opened()).transaction("chats", "readwrite");
  const [store, edits] = [transaction.objectStore("chats"), unsaved.get(id)];
  const chat = edited(await result(store.get(id)), edits);
  if (chat) store.put(chat);
  else store.delete(id);
  await new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
  });
  const later = unsaved.get(id).slice(edits.length);
  if (later.length) unsaved.set(id, later);
  else unsaved.delete(id);
  show(id, edited(chat, later));
  otherTabs.postMessage(id);
}

otherTabs.onmessage = ({ data: id }) => inTurn(() => read(id));

addEventListener("beforeunload", (event) => {
  if (storage.problem && unsaved.size) event.preventDefault();
});
