// Downloads and uploads on the Files page. The page's forms give a link, and the bytes go to or from that.

import { update } from "./morph.js";
import { byId, edited, load, problemOf, retryDelay, sleep, toast } from "./page.js";

/** Tries in a row that may get no further. */
const maxTries = 10;
/** The statuses of a failure that may pass. 0 means that no answer came. */
const transient = [0, 429, 502, 503, 504];

/** @param {unknown} error */
const messageOf = (error) => (error instanceof Error ? error.message : String(error));

/**
 * @param {HTMLFormElement} form
 * @param {Record<string, string>} more Fields besides the form's own.
 */
async function askForLink(form, more) {
  const body = new URLSearchParams([...new FormData(form), ...Object.entries(more)].map(([name, value]) => [name, String(value)]));
  const { page, signedOut } = await load(location.href, { method: "POST", body }).catch(() => {
    throw new Error("The broker does not answer. Try again shortly.");
  });
  const link = page.getElementById("link");
  if (!link) throw new Error(signedOut ? "You are signed out. Load the page again." : problemOf(page));
  return { url: link.getAttribute("href") ?? "", received: Number(link.dataset.received) };
}

/** The node first makes a snapshot, which takes a while for a large folder. @param {HTMLButtonElement} button */
async function download(button) {
  if (!button.form || button.classList.contains("working")) return;
  button.classList.add("working");
  try {
    const { url } = await askForLink(button.form, { do: "download" });
    Object.assign(document.createElement("a"), { href: url, download: "" }).click();
  } catch (error) {
    toast(messageOf(error));
  }
  button.classList.remove("working");
}

/**
 * Only XMLHttpRequest reports a body's progress in every browser.
 * @param {string} url
 * @param {File} file
 * @param {number} offset
 * @param {HTMLProgressElement} bar
 * @returns {Promise<{status: number, message: string}>}
 */
function put(url, file, offset, bar) {
  return new Promise((resolve) => {
    const request = new XMLHttpRequest();
    request.open("PUT", url);
    request.responseType = "json";
    if (offset > 0) request.setRequestHeader("Content-Range", `bytes ${offset}-${file.size - 1}/${file.size}`);
    request.upload.addEventListener("progress", (event) => (bar.value = offset + event.loaded));
    request.addEventListener("loadend", () => resolve({ status: request.status, message: request.response?.error?.message ?? "The file could not be sent." }));
    request.send(file.slice(offset));
  });
}

/**
 * @param {HTMLFormElement} form
 * @param {File} file
 * @param {HTMLProgressElement} bar
 * @param {HTMLElement} state
 */
async function send(form, file, bar, state) {
  const modified = new Date(file.lastModified).toISOString();
  const link = await askForLink(form, { do: "upload", name: file.name, size: String(file.size), modified });
  for (let offset = 0, tries = 1; ; tries++) {
    state.textContent = "Uploading";
    const { status, message } = await put(link.url, file, offset, bar);
    if (status === 201) return;
    if (tries === maxTries || !transient.includes(status)) throw new Error(message);
    state.textContent = `${message} Trying again.`;
    await sleep(retryDelay);
    const head = await fetch(link.url, { method: "HEAD" }).catch(() => undefined);
    if (!head?.ok) continue;
    if (head.headers.get("Upload-Complete") === "?1") return;
    // What the node had before this upload may be another file's.
    const received = Number(head.headers.get("Upload-Offset"));
    const resumeAt = received === link.received ? 0 : Math.max(Math.min(received, file.size - 1), 0);
    if (resumeAt > offset) tries = 0;
    offset = resumeAt;
  }
}

async function showEntries() {
  const { page } = await load(location.href, {}).catch(() => ({ page: null }));
  const fresh = page?.getElementById("entries");
  if (fresh) update(byId("entries"), fresh);
}

/** Files are sent one after another, which leaves the browser its connections for other pages. */
let queue = Promise.resolve();
let unfinished = 0;

/**
 * @param {HTMLFormElement} form
 * @param {File} file
 * @param {boolean} isFolder
 */
function enqueue(form, file, isFolder) {
  const name = Object.assign(document.createElement("bdi"), { textContent: file.name });
  const state = Object.assign(document.createElement("span"), { className: "aside", textContent: "Waiting" });
  const bar = Object.assign(document.createElement("progress"), { max: Math.max(file.size, 1), value: 0, ariaLabel: file.name });
  const row = document.createElement("li");
  row.append(name, state, bar);
  Object.assign(byId("uploads"), { hidden: false }).append(row);
  unfinished++;
  edited.add(form); // so that leaving the page asks first
  queue = queue.then(async () => {
    try {
      if (isFolder) throw new Error("This is a folder. Copy it with nexusd cp -r.");
      await send(form, file, bar, state);
      Object.assign(state, { className: "badge good", textContent: "Uploaded" });
    } catch (error) {
      Object.assign(state, { className: "bad", textContent: messageOf(error) });
    }
    bar.remove();
    if (--unfinished > 0) return;
    edited.delete(form);
    await showEntries();
  });
}

document.addEventListener("click", (event) => {
  if (event.target instanceof HTMLButtonElement && "download" in event.target.dataset) {
    event.preventDefault();
    void download(event.target);
  }
});

document.addEventListener("change", ({ target }) => {
  if (!(target instanceof HTMLInputElement) || target.form?.id !== "upload" || !target.files) return;
  for (const file of target.files) enqueue(target.form, file, false);
  target.value = "";
});

// A file that is dropped beside the form is taken too, or the browser would leave the page to show it.
for (const type of /** @type {const} */ (["dragover", "drop"])) {
  document.addEventListener(type, (event) => {
    const form = document.getElementById("upload");
    if (!(form instanceof HTMLFormElement) || !event.dataTransfer?.types.includes("Files")) return;
    event.preventDefault();
    for (const item of type === "drop" ? event.dataTransfer.items : []) {
      const file = item.getAsFile();
      if (file) enqueue(form, file, Boolean(item.webkitGetAsEntry()?.isDirectory));
    }
  });
}
