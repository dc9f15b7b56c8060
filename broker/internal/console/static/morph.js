// Makes an element like its twin in a fresh page.

import { all } from "./page.js";

/** Pixels from a transcript's end within which it follows what is added. */
const nearEnd = 24;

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

export const transcript = () => document.querySelector(".transcript");
/** A transcript scrolls from its end, where it stays by itself. */
const scrolledBack = () => (transcript()?.scrollTop ?? 0) < -nearEnd;
const behind = all(document, "[data-behind]").at(0);

/**
 * Morphs, and leaves a reader who has scrolled back in a transcript at the same message. Safari would not.
 * @param {Element} old
 * @param {Element} fresh
 */
export function update(old, fresh) {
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
