// What data attributes add to a page. docs/pages.md describes them; without this script, links and forms still work.

/** Seconds until a region that could not be loaded is tried again. */
const retry = 3;
/** Over HTTP/1.1 a browser has six connections, and slow regions must leave some for the next page. */
const slowAtOnce = 3;
/** Pixels from a transcript's end within which it follows what is added. */
const nearEnd = 24;
/** Seconds within which a form's second press is taken for a slip of the finger. */
const doubleClick = 1.5;

/** @param {string} id */
const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/**
 * @param {ParentNode} root
 * @param {string} selector
 */
const all = (root, selector) => /** @type {HTMLElement[]} */ ([...root.querySelectorAll(selector)]);

/** @param {number} seconds */
const sleep = (seconds) => new Promise((resolve) => setTimeout(resolve, seconds * 1000));

/**
 * @param {EventTarget} target
 * @param {string} type
 */
const next = (target, type) => new Promise((resolve) => target.addEventListener(type, resolve, { once: true }));

const dialog = /** @type {HTMLDialogElement} */ (byId("confirm"));

/** @param {ParentNode} root */
function showLocalTimes(root) {
  for (const time of all(root, "time[data-local]")) {
    const timeStyle = time.dataset.local === "seconds" ? "medium" : "short";
    time.textContent = new Date(time.getAttribute("datetime") ?? "").toLocaleString(undefined, { dateStyle: "medium", timeStyle });
  }
}

// Live regions

/** @param {Node} node */
const keyOf = (node) => node.nodeName + "#" + (node instanceof Element ? (node.getAttribute("id") ?? "") : "");

/**
 * Makes old like fresh, in place, so that focus, scrolling, open details and typed text stay.
 * @param {Element} old
 * @param {Element} fresh
 */
function morph(old, fresh) {
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  const wanted = new Set([...fresh.childNodes].map(keyOf));
  let place = old.firstChild;
  for (const child of Array.from(fresh.childNodes)) {
    const key = keyOf(child);
    while (place && !wanted.has(keyOf(place))) place = removeAndStep(place);
    // Only an id is worth looking ahead for.
    let twin = place;
    while (twin && keyOf(twin) !== key) twin = key.endsWith("#") ? null : twin.nextSibling;
    if (!twin) {
      old.insertBefore(child, place);
      continue;
    }
    // Moving an element would take its focus, so what lies between goes instead, where it can.
    while (place && place !== twin && (keyOf(place).endsWith("#") || !wanted.has(keyOf(place)))) place = removeAndStep(place);
    if (twin === place) place = twin.nextSibling;
    else old.insertBefore(twin, place);
    if (!(twin instanceof Element && child instanceof Element)) {
      if (twin.nodeValue !== child.nodeValue) twin.nodeValue = child.nodeValue;
    } else if (!child.hasAttribute("data-from")) {
      morph(twin, child);
    }
  }
  while (place) place = removeAndStep(place);
}

/** @param {ChildNode} node */
function removeAndStep(node) {
  const following = node.nextSibling;
  node.remove();
  return following;
}

const transcript = () => document.querySelector(".transcript");
/** A transcript scrolls from its end, where it stays by itself. */
const scrolledBack = () => (transcript()?.scrollTop ?? 0) < -nearEnd;
const behind = all(document, "[data-behind]").at(0);

/**
 * Morphs, and leaves a reader who has scrolled back in a transcript at the same message. Safari would not.
 * @param {Element} old
 * @param {Element} fresh
 */
function update(old, fresh) {
  const pane = transcript();
  if (!pane || !scrolledBack()) return morph(old, fresh);
  const messages = all(pane, ".message");
  const mark = messages.find((message) => message.getBoundingClientRect().bottom > pane.getBoundingClientRect().top) ?? pane;
  const before = mark.getBoundingClientRect().top;
  morph(old, fresh);
  const moved = mark.getBoundingClientRect().top - before;
  if (mark.isConnected && moved) pane.scrollTop += moved;
  if (behind && scrolledBack() && all(pane, ".message").at(-1) !== messages.at(-1)) behind.hidden = false;
}

behind?.addEventListener("click", () => transcript()?.scrollTo({ top: 0 }));
document.addEventListener("scroll", () => behind && !scrolledBack() && (behind.hidden = true), { capture: true });

/**
 * @param {string} url
 * @param {RequestInit} request
 * @returns {Promise<{ok: boolean, page: Document, signedOut: boolean}>}
 */
async function load(url, request) {
  const response = await fetch(url, { ...request, headers: { "X-Console-Part": "1" } });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (!page.getElementById("confirm")) throw new Error("something other than the console answered");
  showLocalTimes(page);
  return { ok: response.ok, page, signedOut: new URL(response.url).pathname === "/console/sign-in" };
}

/**
 * @param {Element} place
 * @param {string} message
 */
function complain(place, message) {
  const problem = place.querySelector(":scope > [data-complaint]") ?? document.createElement("p");
  if (problem.textContent === message) return;
  Object.assign(problem, { className: "problem", role: "alert", textContent: message });
  problem.setAttribute("data-complaint", "");
  place.prepend(problem);
}

/** @param {Document} page */
const problemOf = (page) => page.querySelector("main .problem:not([hidden]), [data-reason]")?.textContent ?? "That could not be loaded.";

/** A form's answer is the next page, and until then nothing should move under a second click. */
const justSent = () => [...sent.values()].some((time) => Date.now() - time < retry * 1000);

/** Whether the user is in the middle of something that a change would disturb. @param {Element} region */
function inUse(region) {
  const selection = getSelection();
  return dialog.open || justSent() || Boolean(selection && !selection.isCollapsed && selection.containsNode(region, true));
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
    byId("unreachable").hidden = true;
    while (inUse(region)) await sleep(0.3);
    const fresh = page.getElementById(region.id);
    if (fresh) {
      update(region, fresh);
      followRegions();
    } else if ((signedOut || (ok && from === here)) && edited.size === 0) {
      location.replace(here);
    } else {
      complain(region, signedOut ? "You are signed out, so this is out of date. Copy what you have typed, and load the page again." : problemOf(page));
    }
    return Boolean(fresh);
  } catch {
    byId("unreachable").hidden = stop.signal.aborted || leaving;
    return stop.signal.aborted;
  } finally {
    stop.abort();
  }
}

/** @param {Element} element */
const inSight = (element) =>
  new Promise((resolve) => {
    new IntersectionObserver((changes, observer) => changes.some((change) => change.isIntersecting) && resolve(observer.disconnect())).observe(element);
  });

let slowNow = 0;

/** @param {HTMLElement} region */
async function follow(region) {
  if ("lazy" in region.dataset) await inSight(region);
  while (region.isConnected && region.dataset.live !== undefined) {
    const pause = Number(region.dataset.live);
    const slow = pause === 0 ? 1 : 0;
    await sleep(pause);
    while (document.hidden) await next(document, "visibilitychange");
    while (slow && slowNow >= slowAtOnce) await sleep(0.1); // oxlint-disable-line no-unmodified-loop-condition -- other regions lower it
    slowNow += slow;
    const worked = !region.isConnected || (await refresh(region));
    slowNow -= slow;
    if (!worked) await sleep(retry);
  }
  followed.delete(region);
}

/** @type {WeakSet<HTMLElement>} */
const followed = new WeakSet();

function followRegions() {
  for (const region of all(document, "[data-live]")) {
    if (followed.has(region)) continue;
    followed.add(region);
    void follow(region);
  }
}

// Forms

/** @type {Set<HTMLFormElement>} Those with data-guard that hold something unsaved. */
const edited = new Set([...document.forms].filter((form) => form.dataset.guard === "unsaved"));
let leaving = false;
let confirmed = false;
/** @type {Map<HTMLFormElement, number>} When each form left that has no answer yet. */
const sent = new Map();

/**
 * @param {HTMLFormElement} form
 * @param {HTMLElement} button
 * @param {string} question
 */
async function askFirst(form, button, question) {
  byId("question").textContent = question;
  Object.assign(byId("confirmed"), { textContent: button.textContent, className: button.classList.contains("danger") ? "danger" : "" });
  dialog.returnValue = "";
  dialog.showModal();
  await next(dialog, "close");
  if (dialog.returnValue === "yes") resubmit(form, button);
}

/**
 * @param {HTMLFormElement} form
 * @param {HTMLElement | null} button
 */
function resubmit(form, button) {
  confirmed = true;
  form.requestSubmit(button);
  confirmed = false;
}

/**
 * Sends a form without leaving the page. It is emptied at once, so that the next thing can be typed.
 * @param {HTMLFormElement} form
 * @param {HTMLElement | null} button
 */
async function sendInPlace(form, button) {
  if (form.ariaBusy) return;
  const fields = new URLSearchParams([...new FormData(form, button)].map(([name, value]) => [name, String(value)]));
  const typed = [...form.querySelectorAll("textarea")].filter((field) => !field.matches(".secret")).map((field) => ({ field, text: field.value }));
  form.ariaBusy = "true";
  form.querySelector(":scope > [data-complaint]")?.remove();
  form.reset();
  if (form.matches(".composer")) transcript()?.scrollTo({ top: 0 });
  let problem = "The broker did not answer, so this may not have arrived.";
  try {
    const { ok, page, signedOut } = await load(form.getAttribute("action") ?? location.href, { method: "POST", body: fields });
    problem = signedOut ? "You are signed out. Load the page again." : ok ? "" : problemOf(page);
    for (const id of problem ? [] : (form.dataset.into ?? "").split(" ")) {
      const fresh = page.getElementById(id);
      if (fresh) update(byId(id), fresh);
    }
    followRegions();
  } catch {
    // The problem above stands.
  }
  form.ariaBusy = null;
  if (problem) {
    for (const { field, text } of typed) field.value = text + field.value;
    complain(form, problem);
  }
  if (form.dataset.guard !== undefined) guard(form);
}

/** One that is sent in place holds something only while a text area does. @param {HTMLFormElement} form */
function guard(form) {
  if (form.dataset.into === undefined || [...form.querySelectorAll("textarea")].some((field) => field.value)) edited.add(form);
  else edited.delete(form);
}

/**
 * Makes sure that a form would be taken, since the page that refused it could not give its text back.
 * @param {HTMLFormElement} form
 * @param {HTMLElement | null} button
 */
async function sendIfSignedIn(form, button) {
  sent.set(form, Date.now());
  const { page, signedOut } = await load(location.pathname + location.search, {}).catch(() => ({ page: null, signedOut: false }));
  sent.delete(form);
  const stopped = form.id !== "settings" && page?.getElementById("stopped"); // the broker itself takes settings
  if (!page || signedOut || stopped) {
    let problem = signedOut ? "You are signed out. Sign in in another tab, and then try again here." : "The broker does not answer. Try again shortly.";
    if (page && stopped) problem = `${problemOf(page)} Try again here once it is.`;
    complain(form, problem);
    form.scrollIntoView();
    return;
  }
  const token = "[name=csrf_token]"; // a new sign-in has another
  form.querySelector(token)?.setAttribute("value", page.querySelector(token)?.getAttribute("value") ?? "");
  edited.delete(form);
  resubmit(form, button);
}

document.addEventListener("submit", (event) => {
  const form = /** @type {HTMLFormElement} */ (event.target);
  const button = event.submitter;
  const sentAt = sent.get(form);
  if (sentAt && !confirmed) {
    // It asks, and does not refuse, since a page is not told when its loading is stopped.
    event.preventDefault();
    if (button && Date.now() - sentAt > doubleClick * 1000) void askFirst(form, button, "This form is sent, and has no answer yet. Send it again?");
  } else if (button?.dataset.confirm && !confirmed) {
    event.preventDefault();
    void askFirst(form, button, button.dataset.confirm);
  } else if (form.dataset.into !== undefined) {
    event.preventDefault();
    void sendInPlace(form, button);
  } else if (edited.has(form)) {
    event.preventDefault();
    void sendIfSignedIn(form, button);
  } else if (form.getAttribute("method")?.toLowerCase() === "post" && edited.size === 0) {
    // With another form unsaved, the browser asks first, and may stay.
    sent.set(form, Date.now());
    button?.classList.add("working");
  }
});

// Back may bring a page as it was left.
addEventListener("pagehide", () => {
  sent.clear();
  for (const button of all(document, "button.working")) button.classList.remove("working");
});

// After this, Reload and Back get the page's address, and do not post the form again that it answers.
history.replaceState(null, "", location.href);

document.addEventListener("input", ({ target }) => {
  const form = /** @type {Element} */ (target).closest("form[data-guard]");
  if (form instanceof HTMLFormElement) guard(form);
});

addEventListener("beforeunload", (event) => {
  if (edited.size > 0) event.preventDefault();
  leaving = true;
  void sleep(retry).then(() => (leaving = false)); // it may have been a download
});

document.addEventListener("keydown", (event) => {
  const { target } = event;
  if (target instanceof HTMLTextAreaElement && "enter" in target.dataset && event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    target.form?.requestSubmit();
  }
});

// Small comforts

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
for (const timer of all(document, "[data-countdown]")) void countDown(timer);
followRegions();
