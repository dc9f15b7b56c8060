// What data attributes add to a page; docs/reference/pages.md lists them. Links and forms work without this script.

import "./choices.js";
import "./files.js";
import "./forms.js";
import "./pieces.js";
import { all, byId, showLocalTimes, sleep } from "./page.js";
import { showRefusal } from "./refusal.js";
import { followRegions } from "./regions.js";

/** @param {HTMLElement} button */
async function copy(button) {
  const text = /** @type {Element} */ (button.previousElementSibling);
  try {
    await navigator.clipboard.writeText(text.textContent ?? "");
    button.textContent = "Copied";
  } catch {
    getSelection()?.selectAllChildren(text);
    button.textContent = "Selected";
  }
  await sleep(2);
  button.textContent = "Copy";
}

document.addEventListener("click", ({ target }) => {
  if (target instanceof HTMLElement && "copy" in target.dataset) void copy(target);
});

/** It counts from the page's arrival, since this clock may differ from the broker's. @param {HTMLElement} timer */
async function countDown(timer) {
  const end = Date.now() + Number(timer.dataset.countdown) * 1000;
  for (let left = 1; left > 0; await sleep(0.25)) {
    left = Math.max(Math.ceil((end - Date.now()) / 1000), 0);
    timer.textContent = `${Math.floor(left / 60)}:${String(left % 60).padStart(2, "0")}`;
  }
  timer.parentElement?.replaceChildren("Expired");
}

// A link such as /?path=a.md#recall/library names its page after the "#".
if (byId("entrance")) {
  const page = /^#([a-z][a-z0-9-]*(?:\/[a-z0-9-]+)*)$/.exec(location.hash);
  location.replace(page ? `/${page[1]}${location.search}` : "/console");
}

showLocalTimes(document);
// On a phone, tabs scroll sideways.
for (const tab of all(document, ".tabs [aria-current]")) tab.parentElement?.scrollTo({ left: tab.offsetLeft - innerWidth / 3 });
showRefusal();
for (const timer of all(document, "[data-countdown]")) void countDown(timer);
followRegions();
