// What the other modules share: the document, the state of its forms, and loading another page.

/** Seconds until a region that could not be loaded is tried again. */
export const retryDelay = 3;

/** It does not say to load the page again, which would lose what is typed. */
export const signedOutProblem = "You are signed out. Sign in in another tab, and then try again here.";

/** @param {string} id */
export const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/**
 * @param {ParentNode} root
 * @param {string} selector
 */
export const all = (root, selector) => /** @type {HTMLElement[]} */ ([...root.querySelectorAll(selector)]);

/** @param {number} seconds */
export const sleep = (seconds) => new Promise((resolve) => setTimeout(resolve, seconds * 1000));

/**
 * @param {EventTarget} target
 * @param {string} type
 */
export const nextEvent = (target, type) => new Promise((resolve) => target.addEventListener(type, resolve, { once: true }));

export const dialog = /** @type {HTMLDialogElement} */ (byId("confirm"));

/** @param {ParentNode} root */
export function showLocalTimes(root) {
  for (const time of all(root, "time[data-local]")) {
    const timeStyle = time.dataset.local === "seconds" ? "medium" : "short";
    time.textContent = new Date(time.getAttribute("datetime") ?? "").toLocaleString(undefined, { dateStyle: "medium", timeStyle });
  }
}

/** @type {Set<HTMLFormElement>} Those that hold something unsaved. */
export const edited = new Set([...document.forms].filter((form) => form.dataset.guard === "unsaved"));
export const hasUnsaved = () => [...edited].some((form) => form.isConnected);
/** @type {Map<HTMLFormElement, number>} When each form that has no answer yet was sent. */
export const sent = new Map();

let lastUsed = Date.now();
for (const type of ["pointermove", "pointerdown", "keydown", "wheel", "visibilitychange"]) {
  document.addEventListener(type, () => (lastUsed = Date.now()), { capture: true, passive: true });
}

/**
 * @param {string} url
 * @param {RequestInit & {headers?: Record<string, string>}} request
 * @param {string} version Of the page that is shown. If it is still the newest, status is 204 and page is empty.
 * @returns {Promise<{ok: boolean, status: number, redirected: boolean, url: string, page: Document, signedOut: boolean}>}
 */
export async function load(url, request, version = "") {
  const idle = String(Math.max(Math.floor((Date.now() - lastUsed) / 1000), 0));
  const headers = { "X-Console-Part": "1", "X-Console-Version": version, "X-Console-Idle": idle, ...request.headers };
  const response = await fetch(url, { ...request, headers });
  const { ok, status, redirected } = response;
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (status !== 204 && !page.getElementById("confirm")) throw new Error("something other than the console answered");
  showLocalTimes(page);
  return { ok, status, redirected, url: response.url, page, signedOut: new URL(response.url).pathname === "/console/sign-in" };
}

/**
 * @param {Element} container
 * @param {string} message
 */
export function showProblem(container, message) {
  const problem = container.querySelector(":scope > [data-complaint]") ?? document.createElement("p");
  if (problem.textContent === message) return;
  Object.assign(problem, { className: "problem", role: "alert", textContent: message });
  problem.setAttribute("data-complaint", "");
  if (container === byId("main")) byId("unreachable").after(problem);
  else container.prepend(problem);
}

/** Says something until the next press, over the page, so that nothing moves. @param {string} message */
export function toast(message) {
  const shown = document.createElement("p");
  Object.assign(shown, { className: "problem toast", role: "alert", textContent: message });
  shown.dataset.stays = "";
  document.querySelector(".toast")?.remove();
  byId("main").append(shown);
  void nextEvent(document, "pointerdown").then(() => shown.remove());
}

/** @param {Document} page */
export const problemOf = (page) => page.querySelector("main .problem:not([hidden]), [data-reason]")?.textContent ?? "That could not be loaded.";
