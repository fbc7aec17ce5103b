// Starts the page, keeps it up to date, and asks for a key if the server wants one.

import { hasKey, setKey } from "./api.js";
import { loadSchemes } from "./choices.js";
import { byId } from "./dom.js";
import { setUpForm } from "./form.js";
import { refresh, setUpLists } from "./lists.js";

const BUSY_POLL_MS = 500;
const IDLE_POLL_MS = 5000;
let timer;
let isTroubled = false;

function showSignedIn(isSignedIn) {
  byId("sign-in").hidden = isSignedIn;
  byId("sign-out").hidden = !(isSignedIn && hasKey());
  for (const section of document.querySelectorAll(".signed-in")) section.hidden = !isSignedIn;
}

function showTrouble(message) {
  if (message || isTroubled) Object.assign(byId("trouble"), { textContent: message, hidden: !message });
  isTroubled = Boolean(message);
}

async function update() {
  let isBusy = false;
  try {
    await loadSchemes();
    isBusy = await refresh();
    showSignedIn(true);
    showTrouble("");
  } catch (error) {
    showTrouble(error.status === 401 && !hasKey() ? "" : error.message);
    if (error.status === 401) return showSignedIn(false);
  }
  clearTimeout(timer);
  if (!document.hidden) timer = setTimeout(update, isBusy ? BUSY_POLL_MS : IDLE_POLL_MS);
}

byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  setKey(encodeURIComponent(byId("key").value.trim()));
  byId("key").value = "";
  update();
};
byId("sign-out").onclick = () => {
  setKey(null);
  location.reload();
};
document.onvisibilitychange = () => document.hidden || update();
setUpForm(update);
setUpLists();
update();
