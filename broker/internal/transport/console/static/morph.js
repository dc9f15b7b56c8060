// Makes an element like its match in a fresh page.

import { guardClicks } from "./clicks.js";
import { holdsInput, targetOf, matchChildren, changedField } from "./identity.js";
import { all, showProblem } from "./page.js";

/** Pixels from a transcript's end within which it follows what is added. */
const nearEnd = 24;

/**
 * Makes old like fresh, in place, so that focus, scrolling, open details and typed text stay.
 * @param {Element} old
 * @param {Element} fresh
 */
function morph(old, fresh) {
  if (old.isEqualNode(fresh) || old.hasAttribute("data-stays")) return;
  if (old.matches("form") && holdsInput(old) && targetOf(old) !== targetOf(fresh)) {
    // Its text was typed for what it shows now. Only a region's timing and source follow.
    return copyAttributes(old, fresh, ["data-live", "data-from"]);
  }
  // A new default would change a field that was left as it was on purpose.
  if (old.matches("input:not([type=hidden]), textarea") && changedField(old.closest("form") ?? old)) return;
  if (old instanceof HTMLFormElement && "refused" in old.dataset) return; // its defaults are what was typed
  const chosen = old instanceof HTMLSelectElement ? [...old.selectedOptions] : null;
  const names = new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()]);
  names.delete("open");
  if (old.matches("form")) names.delete("aria-busy");
  copyAttributes(old, fresh, names);
  morphChildren(old, fresh);
  // A field in which something was typed and deleted again no longer follows its default by itself.
  if (old.matches("input:not([type=hidden], [type=checkbox], [type=radio], [type=file]), textarea")) {
    const field = /** @type {HTMLInputElement} */ (old);
    field.value = field.defaultValue;
  }
  if (old instanceof HTMLSelectElement && chosen) restoreSelection(old, chosen);
}

/**
 * @param {Element} old
 * @param {Element} fresh
 * @param {Iterable<string>} names
 */
function copyAttributes(old, fresh, names) {
  for (const name of names) {
    const value = fresh.getAttribute(name);
    if (value === null) old.removeAttribute(name);
    else if (value !== old.getAttribute(name)) old.setAttribute(name, value);
  }
}

/**
 * @param {Element} old
 * @param {Element} fresh
 */
function morphChildren(old, fresh) {
  const matches = matchChildren(old, fresh);
  const wanted = new Set([...fresh.childNodes].map((child) => matches.get(child) ?? child));
  for (const node of Array.from(old.childNodes)) {
    if (!wanted.has(node)) removeUnlessEdited(node);
  }
  let position = old.firstChild;
  for (const node of wanted) {
    while (position && !wanted.has(position)) position = position.nextSibling;
    // Moving an element would take its focus, so the others move around it.
    if (node === position || node.contains(document.activeElement)) position = node.nextSibling;
    else old.insertBefore(node, position);
  }
  for (const [child, match] of matches) {
    if (!(match instanceof Element && child instanceof Element)) {
      if (match.nodeValue !== child.nodeValue) match.nodeValue = child.nodeValue;
    } else if (!child.hasAttribute("data-from")) {
      morph(match, child);
    }
  }
}

/** @param {ChildNode} node */
function removeUnlessEdited(node) {
  if (node instanceof Element && node.hasAttribute("data-stays")) return;
  if (!holdsInput(node)) return node.remove();
  const field = changedField(node);
  const form = field?.closest("form");
  const container = form && node.contains(form) ? form : field?.parentElement;
  if (container) showProblem(container, "This has changed or is gone. It stays here until you clear what you have entered.");
}

/**
 * Left alone, a browser would choose the first option in place of one that has gone.
 * @param {HTMLSelectElement} select
 * @param {HTMLOptionElement[]} chosen
 */
function restoreSelection(select, chosen) {
  const values = chosen.map((option) => option.value);
  for (const option of chosen) {
    const { value, text, dataset } = option;
    if ([...select.options].some((other) => other.value === value)) continue;
    if (!("gone" in dataset)) Object.assign(option, { value, text: `${text} (gone)` });
    dataset.gone = "";
    select.append(option);
  }
  for (const option of select.options) option.selected = values.includes(option.value);
}

export const transcript = () => document.querySelector(".transcript");
/** A transcript scrolls from its end, where it stays by itself. */
const scrolledBack = () => (transcript()?.scrollTop ?? 0) < -nearEnd;
const unreadButton = all(document, "[data-behind]").at(0);

/**
 * Morphs, and leaves a reader who has scrolled back in a transcript at the same message. Safari would not.
 * @param {Element} old
 * @param {Element} fresh
 */
function morphInPlace(old, fresh) {
  const pane = transcript();
  if (!pane || !scrolledBack()) return morph(old, fresh);
  const messages = all(pane, ".message");
  const anchor = messages.find((message) => message.getBoundingClientRect().bottom > pane.getBoundingClientRect().top) ?? pane;
  const before = anchor.getBoundingClientRect().top;
  morph(old, fresh);
  const moved = anchor.getBoundingClientRect().top - before;
  if (anchor.isConnected && moved) pane.scrollTop += moved;
  if (unreadButton && scrolledBack() && all(pane, ".message").at(-1) !== messages.at(-1)) unreadButton.hidden = false;
}

/**
 * @param {Element} old
 * @param {Element} fresh
 */
export const update = (old, fresh) => guardClicks(() => morphInPlace(old, fresh));

unreadButton?.addEventListener("click", () => transcript()?.scrollTo({ top: 0 }));
document.addEventListener("scroll", () => unreadButton && !scrolledBack() && (unreadButton.hidden = true), { capture: true });
