// Keeps the elements with data-live up to date.

import { guardClicks } from "./clicks.js";
import { holdsInput } from "./identity.js";
import { update } from "./morph.js";
import { all, byId, showProblem, dialog, edited, load, nextEvent, problemOf, retryDelay, sent, sleep } from "./page.js";

/** Over HTTP/1.1 a browser has six connections, and slow regions must leave some for the next page. */
const maxSlowRequests = 3;

let leaving = false;

addEventListener("beforeunload", () => {
  leaving = true;
  void sleep(retryDelay).then(() => (leaving = false)); // it may have been a download
});

/** A form's answer is the next page, and until then nothing should move under a second click. */
const formJustSent = () => [...sent.values()].some((time) => Date.now() - time < retryDelay * 1000);

/** Whether the user is in the middle of something that a change would disturb. @param {Element} region */
function inUse(region) {
  const selection = getSelection();
  return dialog.open || formJustSent() || Boolean(selection && !selection.isCollapsed && selection.containsNode(region, true));
}

/** @param {boolean} reachable */
function showReachable(reachable) {
  const banner = byId("unreachable");
  if (banner.hidden !== reachable) guardClicks(() => (banner.hidden = reachable));
}

/**
 * Loads a region once, and reports whether that worked.
 * @param {HTMLElement} region
 */
async function refresh(region) {
  const here = location.pathname + location.search;
  const { from = here } = region.dataset;
  const stop = new AbortController();
  document.addEventListener("visibilitychange", () => stop.abort(), { signal: stop.signal });
  try {
    const { ok, page, signedOut } = await load(from, { signal: stop.signal });
    showReachable(true);
    while (inUse(region)) await sleep(0.3);
    const fresh = page.getElementById(region.id);
    if (fresh) {
      update(region, fresh);
      followRegions();
    } else if ((signedOut || (ok && from === here)) && edited.size === 0 && !holdsInput(document.body)) {
      location.replace(here);
    } else {
      const problem = signedOut ? "You are signed out, so this is out of date. Copy what you have typed, and load the page again." : problemOf(page);
      guardClicks(() => showProblem(region, problem));
    }
    return Boolean(fresh);
  } catch {
    showReachable(stop.signal.aborted || leaving);
    return stop.signal.aborted;
  } finally {
    stop.abort();
  }
}

/** @param {Element} element */
const whenVisible = (element) =>
  new Promise((resolve) => {
    new IntersectionObserver((changes, observer) => changes.some((change) => change.isIntersecting) && resolve(observer.disconnect())).observe(element);
  });

let slowRequests = 0;

/** @param {HTMLElement} region */
async function follow(region) {
  if ("lazy" in region.dataset) await whenVisible(region);
  while (region.isConnected && region.dataset.live !== undefined) {
    const pause = Number(region.dataset.live);
    const slow = pause === 0 ? 1 : 0;
    await sleep(pause);
    while (document.hidden) await nextEvent(document, "visibilitychange");
    while (slow && slowRequests >= maxSlowRequests) await sleep(0.1); // oxlint-disable-line no-unmodified-loop-condition -- other regions lower it
    slowRequests += slow;
    const worked = !region.isConnected || (await refresh(region));
    slowRequests -= slow;
    if (!worked) await sleep(retryDelay);
  }
  followed.delete(region);
}

/** @type {WeakSet<HTMLElement>} */
const followed = new WeakSet();

export function followRegions() {
  for (const region of all(document, "[data-live]")) {
    if (followed.has(region)) continue;
    followed.add(region);
    void follow(region);
  }
}
