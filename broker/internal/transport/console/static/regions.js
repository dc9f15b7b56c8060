// Keeps the elements with data-live up to date. The largest is main, which holds the whole page.

import { guardClicks } from "./clicks.js";
import { holdsInput, keyOf } from "./identity.js";
import { update } from "./morph.js";
import { all, byId, showProblem, dialog, hasUnsaved, load, nextEvent, problemOf, retryDelay, sent, sleep } from "./page.js";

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

const main = byId("main");

/**
 * Updates the whole page, unless that would leave behind a form in which something is entered. It reports which.
 * @param {Document} page
 */
function updatePage(page) {
  const fresh = page.querySelector("main[data-live]");
  if (!fresh || main.dataset.live === undefined) return false;
  const forms = new Set(all(fresh, "form").map(keyOf));
  if (all(main, "form").some((form) => holdsInput(form) && !forms.has(keyOf(form)))) return false;
  update(main, fresh);
  document.title = page.title;
  return true;
}

/** Whether a page was made for another user, role or reach. A form's answer cannot be loaded again. @param {Document} page */
function hasOtherRights(page) {
  const { rights } = page.body.dataset;
  return main.dataset.live !== undefined && rights !== undefined && rights !== document.body.dataset.rights;
}

/** The menu and all that is shown depend on the rights, so no part of the page may stay. @param {string} here */
function startAnew(here) {
  if (hasUnsaved() || holdsInput(document.body)) {
    guardClicks(() => showProblem(main, "Your rights have changed, so this is out of date. Copy what you have typed, and load the page again."));
  } else {
    location.replace(here);
  }
  return false;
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
    const { ok, status, redirected, page, signedOut } = await load(from, { signal: stop.signal }, region.dataset.version);
    showReachable(true);
    if (status === 204) return true;
    while (inUse(from === here ? main : region)) await sleep(0.3);
    if (hasOtherRights(page)) return startAnew(here);
    const moved = redirected && from === here;
    const fresh = moved ? null : page.querySelector(region === main ? "main[data-live]" : `#${CSS.escape(region.id)}`);
    if (fresh) {
      const whole = from === here && updatePage(page);
      if (!whole && region !== main) update(region, fresh);
      followRegions();
    } else if ((signedOut || (ok && from === here)) && !hasUnsaved() && !holdsInput(document.body)) {
      location.replace(here);
    } else if (region !== main || !main.querySelector("[data-live]")) {
      delete main.dataset.version; // so that the next answer takes the problem away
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
    // A region that loads this same page updates all of it.
    const covered = region === main && main.querySelector("[data-live]:not([data-from], [data-lazy])");
    const worked = !region.isConnected || region.dataset.live === undefined || covered || (await refresh(region));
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
