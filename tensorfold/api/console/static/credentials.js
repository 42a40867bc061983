// The API key and the owner's token: where the page keeps them, and how it asks for them.

import { byId } from "./dom.js";

const tokenIn = (link) => new URLSearchParams(link.split("#")[1]).get("owner");

/** `name` is that of its dialog, and of its item in storage. */
function credential(name, noun) {
  const item = `tensorfold.${name}`;
  let asking = null;

  function inStorage(use) {
    try {
      return use();
    } catch {
      return null; // storage is blocked, so the value lasts as long as the page
    }
  }

  async function ask(wasRefused) {
    const [dialog, input] = [byId(name), byId(`${name}-value`)];
    byId(`${name}-problem`).textContent = wasRefused ? `That ${noun} was refused.` : "";
    dialog.returnValue = "";
    dialog.showModal();
    await new Promise((resolve) => (dialog.onclose = resolve));
    const typed = input.value.trim();
    [input.value, asking] = ["", null];
    if (!dialog.returnValue) return false;
    self.forget();
    self.keep(tokenIn(typed) ?? typed, byId(`${name}-remember`).checked);
    return true;
  }

  const self = {
    value: inStorage(() => sessionStorage.getItem(item) ?? localStorage.getItem(item)) ?? "",
    keep(value, isRemembered) {
      self.value = value;
      inStorage(() => (isRemembered ? localStorage : sessionStorage).setItem(item, value));
    },
    forget() {
      inStorage(() => [sessionStorage, localStorage].forEach((each) => each.getItem(item) === self.value && each.removeItem(item)));
      self.value = "";
    },
    /** Resolves to whether one was given. Requests that wait together share the dialog. */
    ask: (wasRefused) => (asking ??= ask(wasRefused)),
  };
  return self;
}

export const apiKey = credential("key", "key");
export const ownerToken = credential("owner", "token");

function takeTokenFromAddress() {
  const token = tokenIn(location.hash);
  if (!token) return;
  ownerToken.keep(token, false);
  history.replaceState(null, "", location.pathname + location.search);
  byId("key").close(); // the token passes for the key too
}

byId("owner-cancel").onclick = () => byId("owner").close();
addEventListener("hashchange", takeTokenFromAddress);
takeTokenFromAddress();
