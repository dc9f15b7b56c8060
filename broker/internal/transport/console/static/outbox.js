// Sends the forms with data-into without leaving the page, one submission after the other.

import { transcript, update } from "./morph.js";
import { all, byId, edited, load, nextEvent, problemOf, retryDelay, showProblem, signedOutProblem, sleep } from "./page.js";
import { followRegions } from "./regions.js";

/** @typedef {{fields: URLSearchParams, texts: {field: HTMLTextAreaElement, text: string}[], row: HTMLElement}} Submission */

/** The statuses after which a submission may or may not have arrived. 0 means that no answer came. */
const uncertain = [0, 502, 503, 504];

/** @type {WeakMap<HTMLFormElement, Submission[]>} The first of each is on its way. */
const queues = new WeakMap();

/** A form that is sent in place is unsaved while a text area or its outbox holds text. @param {HTMLFormElement} form */
export function guardInPlace(form) {
  if (form.querySelector(".outbox li") || [...form.querySelectorAll("textarea")].some((field) => field.value)) edited.add(form);
  else edited.delete(form);
}

/**
 * @param {string} tag
 * @param {object} properties
 */
const make = (tag, properties) => Object.assign(document.createElement(tag), properties);

/**
 * Lists a submission in the form's outbox, apart from what is typed next.
 * @param {HTMLFormElement} form
 * @param {Submission} submission
 * @param {string} state
 * @param {Record<string, () => void>} buttons Each also takes the submission off the list.
 */
function list(form, { row, texts }, state, buttons = {}) {
  const about = make("div", {});
  const shown = texts.map(({ field, text }) => (field.matches(".secret") ? "••••••" : text));
  about.append(make("span", { textContent: shown.join(" ") }), make("small", { role: "status", textContent: state }));
  const actions = make("p", { className: "actions" });
  row.replaceChildren(about, actions);
  for (const [label, act] of Object.entries(buttons)) {
    const button = make("button", { type: "button", className: "quiet small", textContent: label });
    button.addEventListener("click", () => {
      row.remove();
      act();
      guardInPlace(form);
    });
    actions.append(button);
  }
  const outbox = form.querySelector(".outbox") ?? make("ul", { className: "outbox" });
  outbox.setAttribute("data-stays", "");
  if (!outbox.isConnected) form.prepend(outbox);
  if (!row.isConnected) outbox.append(row);
}

/**
 * @param {HTMLFormElement} form
 * @param {URLSearchParams} body
 * @param {AbortSignal | null} signal
 */
async function post(form, body, signal = null) {
  try {
    const { ok, status, page, signedOut } = await load(form.getAttribute("action") ?? location.href, { method: "POST", body, signal });
    if (signedOut) return { status, problem: signedOutProblem };
    return ok ? { status, page } : { status, problem: problemOf(page) };
  } catch {
    return { status: 0, problem: "The broker did not answer, so this may not have arrived." };
  }
}

/**
 * Gives a refused submission's text back, but never joins it unasked to what has been typed since.
 * @param {HTMLFormElement} form
 * @param {Submission} submission
 * @param {string} problem
 * @param {boolean} mayHaveArrived
 */
function giveBack(form, submission, problem, mayHaveArrived) {
  const { row, texts } = submission;
  const restore = () => {
    for (const { field, text } of texts) field.value = field.value && !field.matches(".secret") ? `${text}\n\n${field.value}` : text;
  };
  if (texts.some(({ field }) => field.value) || (queues.get(form)?.length ?? 0) > 1) {
    row.className = "bad";
    return list(form, submission, mayHaveArrived ? problem : `Not sent. ${problem}`, { Edit: restore, Discard: () => {} });
  }
  row.remove();
  restore();
  showProblem(form, problem);
  form.querySelector(":scope > [data-complaint]")?.setAttribute("data-stays", "");
}

/**
 * @param {HTMLFormElement} form
 * @param {Submission} submission
 */
async function deliver(form, submission) {
  let answer = await post(form, submission.fields);
  // Only a key lets the receiver tell a repetition from a new submission.
  const stop = new AbortController();
  while (form.querySelector("[data-once]") && uncertain.includes(answer.status) && !stop.signal.aborted) {
    list(form, submission, "This may not have arrived. It is being tried again, and will arrive only once.", { "Stop trying": () => stop.abort() });
    await Promise.race([sleep(retryDelay), nextEvent(stop.signal, "abort")]);
    if (!stop.signal.aborted) answer = await post(form, submission.fields, stop.signal);
  }
  if (!answer.page) return giveBack(form, submission, answer.problem ?? "", uncertain.includes(answer.status));
  submission.row.remove();
  if (queues.get(form)?.length === 1) form.ariaBusy = null; // or the update would keep the form
  for (const id of (form.dataset.into ?? "").split(" ")) {
    const fresh = answer.page.getElementById(id);
    if (fresh) update(byId(id), fresh);
  }
  followRegions();
}

/**
 * Empties the form at once, so that the next thing can be typed. Only one with a key takes that before the answer.
 * @param {HTMLFormElement} form
 * @param {HTMLElement | null} button
 */
export async function submitInPlace(form, button) {
  const keys = /** @type {HTMLInputElement[]} */ (all(form, "[data-once]"));
  if (form.ariaBusy && keys.length === 0) return;
  const fields = new URLSearchParams([...new FormData(form, button)].map(([name, value]) => [name, String(value)]));
  for (const { name } of keys) fields.set(name, crypto.getRandomValues(new Uint32Array(4)).join("-"));
  const texts = [...form.querySelectorAll("textarea")].filter((field) => field.value.trim()).map((field) => ({ field, text: field.value }));
  const submission = { fields, texts, row: make("li", {}) };
  form.querySelector(":scope > [data-complaint]")?.remove();
  form.reset();
  if (form.matches(".composer")) transcript()?.scrollTo({ top: 0 });
  const queue = queues.get(form) ?? [];
  queues.set(form, queue);
  if (queue.push(submission) > 1) return list(form, submission, "Waiting for the one before it.");
  for (let next = queue.at(0); next; queue.shift(), next = queue.at(0)) {
    form.ariaBusy = "true";
    await deliver(form, next);
  }
  form.ariaBusy = null;
  guardInPlace(form);
}
