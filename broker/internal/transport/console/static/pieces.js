// Sends a form with data-pieces without leaving the page: first its chosen files, in pieces, and then its fields.

import { update } from "./morph.js";
import { all, byId, edited, load, nextEvent, problemOf, retryDelay, sleep } from "./page.js";
import { place } from "./refusal.js";

const pieceBytes = 3 << 20;
/** Tries for a piece that gets no answer. */
const maxTries = 5;

/** @param {HTMLFormElement} form */
const choosers = (form) => /** @type {HTMLInputElement[]} */ (all(form, "input[type=file]"));

/** A JSON list of the files, and then their bytes. Those of hidden files in a folder stay here. @param {File[]} files */
function pack(files) {
  const parts = files.map((file) => ({ file, bytes: file.webkitRelativePath.includes("/.") ? new Blob() : file }));
  const list = parts.map(({ file, bytes }) => ({ name: file.webkitRelativePath || file.name, size: bytes.size, modified: file.lastModified }));
  return new Blob([JSON.stringify(list), ...parts.map(({ bytes }) => bytes)]);
}

/** @param {Blob} piece */
async function base64Of(piece) {
  const reader = new FileReader();
  reader.readAsDataURL(piece);
  await nextEvent(reader, "loadend");
  if (typeof reader.result !== "string") throw new Error("A file could not be read, or has changed since you chose it. Choose it again.");
  return reader.result.slice(reader.result.indexOf(",") + 1);
}

/**
 * @param {HTMLFormElement} form
 * @param {Record<string, string>} fields
 * @param {number} tries
 * @returns {Promise<Document>}
 */
async function post(form, fields, tries) {
  const answer = await load(form.getAttribute("action") ?? location.href, { method: "POST", body: new URLSearchParams(fields) }).catch(() => null);
  if (!answer && tries > 1) return sleep(retryDelay).then(() => post(form, fields, tries - 1));
  if (!answer) throw new Error("The broker does not answer. Try again shortly.");
  if (answer.signedOut) throw new Error("You are signed out. Sign in in another tab, and then load this page again.");
  const field = answer.page.querySelector("main .problem[data-field]")?.getAttribute("data-field");
  if (!answer.ok) throw new Error(problemOf(answer.page), { cause: field });
  return answer.page;
}

/**
 * @param {HTMLFormElement} form
 * @param {Record<string, string>} fields
 * @param {HTMLElement} status
 * @returns {Promise<string>} The upload's id.
 */
async function upload(form, fields, status) {
  const files = choosers(form).flatMap((chooser) => [...(chooser.files ?? [])]);
  if (files.length === 0) throw new Error("Choose what to upload first. An empty folder does not count.", { cause: choosers(form)[0]?.name });
  const whole = pack(files);
  const id = crypto.getRandomValues(new Uint32Array(4)).join("-");
  const bar = Object.assign(document.createElement("progress"), { max: whole.size, value: 0, ariaLabel: "Upload" });
  for (let offset = 0; offset < whole.size; offset += pieceBytes) {
    bar.value = offset;
    status.replaceChildren(`Uploading, ${Math.floor((100 * offset) / whole.size)}%`, bar);
    const piece = await base64Of(whole.slice(offset, offset + pieceBytes));
    await post(form, { ...fields, upload: id, offset: String(offset), total: String(whole.size), piece }, maxTries);
  }
  status.replaceChildren("Uploaded.");
  return id;
}

/**
 * @param {HTMLFormElement} form
 * @param {HTMLElement | null} button
 */
async function submit(form, button) {
  const fields = Object.fromEntries([...new FormData(form, button)].flatMap(([name, value]) => (typeof value === "string" ? [[name, value]] : [])));
  const status = Object.assign(document.createElement("p"), { className: "aside", role: "status" });
  const region = byId(form.dataset.pieces ?? "");
  status.dataset.stays = "";
  for (const problem of all(form, ".problem")) problem.remove();
  form.ariaBusy = "true";
  button?.classList.add("working");
  edited.add(form); // so that leaving the page asks first
  try {
    if (choosers(form).length > 0) fields.upload = await upload(form, fields, form.appendChild(status));
    region.parentElement?.scrollIntoView();
    const fresh = (await post(form, fields, 1)).getElementById(region.id);
    if (fresh) update(region, fresh);
    form.reset();
    edited.delete(form);
  } catch (error) {
    const { message, cause } = /** @type {Error} */ (error);
    const problem = Object.assign(document.createElement("p"), { className: "problem", role: "alert", textContent: message });
    Object.assign(problem.dataset, { field: cause ?? "", stays: "" });
    place(form, problem);
  }
  status.remove();
  form.ariaBusy = null;
  button?.classList.remove("working");
}

// It captures the event, so that the handler for ordinary forms does not see it.
document.addEventListener(
  "submit",
  (event) => {
    const form = /** @type {HTMLFormElement} */ (event.target);
    if (form.dataset.pieces === undefined) return;
    event.preventDefault();
    event.stopPropagation();
    if (!form.ariaBusy) void submit(form, event.submitter);
  },
  { capture: true },
);

// A form's choosers are alternatives.
document.addEventListener("change", ({ target }) => {
  if (!(target instanceof HTMLInputElement) || target.type !== "file" || target.form?.dataset.pieces === undefined) return;
  for (const other of choosers(target.form)) if (other !== target) other.value = "";
});
