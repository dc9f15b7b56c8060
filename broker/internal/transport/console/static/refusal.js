// Puts the reason for a refusal beside the field that it is about, and gives the form back what was entered.

import { fields, isChanged, keyOf } from "./identity.js";
import { all, byId, edited } from "./page.js";

/** @typedef {{key: string, names: string, button: string, values: [string, string][]}} Submission */

const storageKey = "submission";

/** Secrets never go into the browser's storage, and nor does the text of a form that its page renders again itself. */
const notKept = "[type=password], [type=file], .secret, [autocomplete=one-time-code], form[data-guard] *";

/** @param {HTMLFormElement} form */
const fieldsOf = (form) => /** @type {HTMLInputElement[]} */ (all(form, fields));

/** @param {HTMLFormElement} form */
const namesOf = (form) => fieldsOf(form).map((field) => field.name).join();

/** @param {HTMLInputElement} field */
const isBox = (field) => field.type === "checkbox" || field.type === "radio";

/**
 * Notes which form leaves, for the page that answers it. That page removes the note.
 * @param {HTMLFormElement} form
 * @param {HTMLElement | null} button
 */
export function noteSubmission(form, button) {
  const kept = fieldsOf(form).filter((field) => isChanged(field) && !field.matches(`${notKept}, select[multiple]`));
  /** @type {Submission} */
  const submission = {
    key: keyOf(form),
    names: namesOf(form),
    button: button ? keyOf(button) : "",
    values: kept.map((field) => [keyOf(field), isBox(field) ? String(field.checked) : field.value]),
  };
  try {
    sessionStorage.setItem(storageKey, JSON.stringify(submission));
  } catch {
    // The storage is full or blocked, so the reason stays above the page.
  }
}

/** @returns {Submission | null} */
function takeSubmission() {
  try {
    const submission = JSON.parse(sessionStorage.getItem(storageKey) ?? "null");
    sessionStorage.removeItem(storageKey);
    return submission;
  } catch {
    return null;
  }
}

/** A form's hidden fields may have changed, which does not matter if no other form is like it. @param {Submission} sent */
function findForm(sent) {
  const forms = /** @type {HTMLFormElement[]} */ (all(byId("main"), "form[method=post i]"));
  const alike = forms.filter((form) => namesOf(form) === sent.names && all(form, "button").some((button) => keyOf(button) === sent.button));
  return { same: forms.find((form) => keyOf(form) === sent.key), alike: alike.length === 1 ? alike[0] : undefined };
}

/**
 * The field that a problem names, or else the only one that holds what it quotes.
 * @param {HTMLFormElement} form
 * @param {HTMLElement} problem
 */
function fieldFor(form, problem) {
  const named = fieldsOf(form).find((field) => field.name === problem.dataset.field);
  const quoted = /["“]([^"”]+)["”]/.exec(problem.textContent ?? "")?.[1]?.toLowerCase();
  const holders = fieldsOf(form).filter((field) => quoted && !isBox(field) && field.value.toLowerCase().includes(quoted));
  return named ?? (holders.length === 1 ? holders[0] : undefined);
}

/**
 * @param {HTMLFormElement} form
 * @param {HTMLElement} problem
 */
export function place(form, problem) {
  const field = fieldFor(form, problem);
  if (!field) {
    const heading = form.querySelector(":scope > :is(h2, h3)");
    if (heading) heading.after(problem);
    else form.prepend(problem);
    return problem.scrollIntoView({ block: "center" });
  }
  problem.id = "refusal";
  (field.closest(isBox(field) ? "fieldset, label" : "label") ?? field).after(problem);
  field.ariaInvalid = "true";
  field.setAttribute("aria-describedby", problem.id);
  field.addEventListener("input", () => (field.ariaInvalid = null), { once: true });
  for (const fold of form.querySelectorAll("details")) fold.open ||= fold.contains(field);
  field.focus({ preventScroll: true });
  problem.scrollIntoView({ block: "center" });
}

export function showRefusal() {
  const sent = takeSubmission();
  const problem = all(document, "main > .problem:not([hidden])").at(0);
  if (!sent || !problem) return;
  const { same, alike } = findForm(sent);
  const form = same ?? alike;
  if (!form || fieldsOf(form).length === 0) return;
  // Text never goes to a form that may be for something else.
  for (const [key, value] of same ? sent.values : []) {
    const field = fieldsOf(form).find((other) => keyOf(other) === key);
    if (field) Object.assign(field, isBox(field) ? { checked: value === "true" } : { value });
  }
  form.dataset.refused = "";
  if (form.closest(".framed") && (sent.values.length > 0 || form.dataset.guard !== undefined)) edited.add(form);
  place(form, problem);
}
