// Asks before a form is sent, sends it once, and keeps its text from being lost.

import { targetOf } from "./identity.js";
import { transcript, update } from "./morph.js";
import { all, byId, showProblem, dialog, edited, load, nextEvent, problemOf, sent, toast } from "./page.js";
import { followRegions } from "./regions.js";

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

/**
 * Sends a form without leaving the page. It is emptied at once, so that the next thing can be typed.
 * @param {HTMLFormElement} form
 * @param {HTMLElement | null} button
 */
async function submitInPlace(form, button) {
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
    form.ariaBusy = null; // or the update would keep it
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
    showProblem(form, problem);
  }
  if (form.dataset.guard !== undefined) guard(form);
}

/** Tracks unsaved input. A form that is sent in place has some only while a text area holds text. @param {HTMLFormElement} form */
function guard(form) {
  if (form.dataset.into === undefined || [...form.querySelectorAll("textarea")].some((field) => field.value)) edited.add(form);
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
    let problem = signedOut ? "You are signed out. Sign in in another tab, and then try again here." : "The broker does not answer. Try again shortly.";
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

document.addEventListener("submit", (event) => {
  const form = /** @type {HTMLFormElement} */ (event.target);
  const button = event.submitter;
  const sentAt = sent.get(form);
  if (sentAt && !confirmed) {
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
});

document.addEventListener("keydown", (event) => {
  const { target } = event;
  if (target instanceof HTMLTextAreaElement && "enter" in target.dataset && event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    target.form?.requestSubmit();
  }
});
