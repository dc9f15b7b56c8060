// Sends a form that holds a secret from behind its page. A new page could not give the secret back after a refusal.

import { isChanged, keyOf } from "./identity.js";
import { update } from "./morph.js";
import { all, byId, edited, load, problemOf, sent, showProblem } from "./page.js";
import { place } from "./refusal.js";

/** The owner's own password is left to the browser, which offers to save it when a page is left. @param {HTMLFormElement} form */
export const holdsSecret = (form) =>
  Boolean(form.closest(".framed")) && !form.querySelector("[autocomplete=current-password]") && all(form, "[type=password], .secret").some(isChanged);

/**
 * @param {HTMLFormElement} form
 * @param {Document} page The refusal, whose form may have more to offer, such as a box that confirms.
 */
function showRefused(form, page) {
  const problem = all(page, "main > .problem:not([hidden])").at(0);
  const fresh = all(page, "form").find((other) => keyOf(other) === keyOf(form));
  delete form.dataset.refused;
  if (fresh) update(form, fresh);
  form.dataset.refused = "";
  if (problem) place(form, problem);
  else showProblem(form, problemOf(page));
}

/**
 * @param {HTMLFormElement} form
 * @param {HTMLElement | null} button
 */
export async function submitWithSecret(form, button) {
  const body = new URLSearchParams([...new FormData(form, button)].map(([name, value]) => [name, String(value)]));
  for (const problem of all(form, ".problem")) problem.remove();
  for (const field of all(form, "[aria-invalid]")) field.ariaInvalid = null;
  sent.set(form, Date.now());
  button?.classList.add("working");
  const request = { method: "POST", body, headers: { "X-Console-Part": "leaving" } };
  const answer = await load(form.getAttribute("action") ?? location.href, request).catch(() => null);
  if (answer?.redirected && !answer.signedOut) return location.assign(answer.url);
  sent.delete(form);
  button?.classList.remove("working");
  if (answer?.ok && !answer.signedOut) {
    form.reset();
    return update(byId("main"), answer.page.getElementById("main") ?? byId("main"));
  }
  edited.add(form);
  if (answer && !answer.signedOut) showRefused(form, answer.page);
  else showProblem(form, "No answer came, so this may not have arrived. Check in another tab before you send it again.");
}
