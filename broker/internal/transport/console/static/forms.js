// Asks before a form is sent, sends it once, and keeps its text from being lost.

import { isChanged, targetOf } from "./identity.js";
import { guardInPlace, submitInPlace } from "./outbox.js";
import { all, byId, showProblem, dialog, edited, hasUnsaved, load, nextEvent, problemOf, sent, signedOutProblem, toast } from "./page.js";
import { noteSubmission } from "./refusal.js";
import { holdsSecret, submitWithSecret } from "./secrets.js";

/** Seconds within which a form's second press counts as a double click. */
const doubleClick = 1.5;

let confirmed = false;

/**
 * @param {HTMLFormElement} form
 * @param {HTMLElement} button
 * @param {string} question
 */
async function confirmSubmit(form, button, question) {
  const target = targetOf(form);
  byId("question").textContent = question;
  Object.assign(byId("confirmed"), { textContent: button.textContent, className: button.classList.contains("danger") ? "danger" : "" });
  dialog.returnValue = "";
  dialog.showModal();
  await nextEvent(dialog, "close");
  if (dialog.returnValue === "yes") resubmit(form, button, target);
}

/**
 * @param {HTMLFormElement} form
 * @param {HTMLElement | null} button
 * @param {string} target What the form acted on when its button was pressed.
 */
function resubmit(form, button, target) {
  if (!form.isConnected || button?.isConnected === false || targetOf(form) !== target) {
    return toast("That has changed meanwhile, so nothing was done. Check it, and try again.");
  }
  confirmed = true;
  form.requestSubmit(button);
  confirmed = false;
}

/** The fields whose text would have to be typed again. */
const typedFields = "textarea, input:not([type=hidden], [type=checkbox], [type=radio], [type=file], [type=password])";

/**
 * Tracks unsaved input: any text that a form posts, and with data-guard also its choices.
 * @param {HTMLFormElement} form
 */
function guard(form) {
  if (form.dataset.into !== undefined) return guardInPlace(form);
  const unsaved = "guard" in form.dataset || "refused" in form.dataset || holdsSecret(form) || all(form, typedFields).some(isChanged);
  if (unsaved) edited.add(form);
  else edited.delete(form);
}

/**
 * Checks first that the form would be accepted, since an error page could not restore its text.
 * @param {HTMLFormElement} form
 * @param {HTMLElement | null} button
 */
async function submitIfSignedIn(form, button) {
  const target = targetOf(form);
  sent.set(form, Date.now());
  const { page, signedOut } = await load(location.pathname + location.search, {}).catch(() => ({ page: null, signedOut: false }));
  sent.delete(form);
  const stopped = form.id !== "settings" && page?.getElementById("stopped"); // the broker itself takes settings
  if (!page || signedOut || stopped) {
    let problem = signedOut ? signedOutProblem : "The broker does not answer. Try again shortly.";
    if (page && stopped) problem = `${problemOf(page)} Try again here once it is.`;
    showProblem(form, problem);
    form.scrollIntoView();
    return;
  }
  const token = "[name=csrf_token]"; // a new sign-in has another
  form.querySelector(token)?.setAttribute("value", page.querySelector(token)?.getAttribute("value") ?? "");
  edited.delete(form);
  resubmit(form, button, target);
}

/**
 * Tries what a form holds, and shows the result under its buttons until the form is edited.
 * @param {HTMLFormElement} form
 * @param {HTMLElement} button
 */
async function test(form, button) {
  if (button.classList.contains("working")) return;
  const body = new URLSearchParams([...new FormData(form, button)].map(([name, value]) => [name, String(value)]));
  const result = Object.assign(document.createElement("p"), { id: "tested", className: "problem", role: "status" });
  result.dataset.stays = "";
  form.querySelector("#tested")?.remove();
  button.classList.add("working");
  try {
    const { page, signedOut } = await load(location.href, { method: "POST", body });
    const report = page.getElementById("tested")?.textContent;
    if (report) result.className = "notice";
    result.textContent = signedOut ? signedOutProblem : (report ?? problemOf(page));
  } catch {
    result.textContent = "The broker does not answer. Try again shortly.";
  }
  button.classList.remove("working");
  form.append(result);
  result.scrollIntoView({ block: "nearest" });
  void nextEvent(form, "input").then(() => result.remove());
}

document.addEventListener("submit", (event) => {
  const form = /** @type {HTMLFormElement} */ (event.target);
  const button = event.submitter;
  const sentAt = sent.get(form);
  if (button?.dataset.test !== undefined) {
    event.preventDefault();
    void test(form, button);
  } else if (sentAt && !confirmed) {
    // It asks, and does not refuse, since a page is not told when its loading is stopped.
    event.preventDefault();
    if (button && Date.now() - sentAt > doubleClick * 1000) void confirmSubmit(form, button, "This form is sent, and has no answer yet. Send it again?");
  } else if (button?.dataset.confirm && !confirmed) {
    event.preventDefault();
    void confirmSubmit(form, button, button.dataset.confirm);
  } else if (form.dataset.into !== undefined) {
    event.preventDefault();
    void submitInPlace(form, button);
  } else if (edited.has(form)) {
    event.preventDefault();
    void submitIfSignedIn(form, button);
  } else if (form.matches("[method=post i]") && holdsSecret(form)) {
    event.preventDefault();
    void submitWithSecret(form, button);
  } else if (form.matches("[method=post i]")) {
    noteSubmission(form, button);
    if (hasUnsaved()) return; // the browser asks first, and may stay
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
  const form = /** @type {Element} */ (target).closest("form[data-guard], .framed form[method=post i]");
  if (form instanceof HTMLFormElement) guard(form);
});

addEventListener("beforeunload", (event) => {
  if (hasUnsaved()) event.preventDefault();
});

document.addEventListener("keydown", (event) => {
  const { target } = event;
  if (target instanceof HTMLTextAreaElement && "enter" in target.dataset && event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    target.form?.requestSubmit();
  }
  // Enter would press the first button, which the user has not chosen.
  if (target instanceof HTMLInputElement && event.key === "Enter" && target.form?.matches("[method=post i]")) {
    const buttons = all(target.form, "button:not([type=button], [data-test]), [type=submit]");
    if (buttons.length < 2 || event.isComposing || target.matches("[type=submit], [type=file]")) return;
    event.preventDefault();
    toast(`Enter does nothing here. Choose ${buttons.map((button) => button.textContent?.trim()).join(" or ")}.`);
  }
});
