// Ignores a click on a control that has just taken the place of another, since it was meant for that other.

import { keyOf, targetOf } from "./identity.js";
import { all, toast } from "./page.js";

/** Seconds that a user needs to notice a change. */
const reactionTime = 1;

const controls =
  "main :is(button:not([type=button]), [type=submit], label:has([type=checkbox], [type=radio])):not(dialog *)";

/** @type {WeakMap<Element, number>} When each control took another's place. */
const shiftedAt = new WeakMap();
/** @type {Element | null} The one that did so under a resting pointer. Waiting does not make that a choice. */
let underPointer = null;
/** @type {Element | null} */
let lastClicked = null;
let pointer = new DOMRect(-1, -1, 0, 0);

/**
 * @param {DOMRect} a
 * @param {DOMRect} b
 */
const overlap = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;

/** The visible controls, with what each would do. */
function layout() {
  const view = new DOMRect(0, 0, innerWidth, innerHeight);
  return all(document, controls).flatMap((control) => {
    const box = control.getBoundingClientRect();
    if (!overlap(box, view)) return [];
    const form = control.closest("form");
    const item = control.closest("[id]")?.getAttribute("id");
    const effect = [item, form && targetOf(form), keyOf(control.querySelector("input") ?? control)];
    return { control, box, effect: effect.join() };
  });
}

/**
 * Makes a change that the user did not ask for, and notes the controls that it has shifted.
 * @param {() => void} change
 */
export function guardClicks(change) {
  const before = layout();
  change();
  for (const { control, box, effect } of layout()) {
    const stayed = before.some((was) => was.effect === effect && was.box.x === box.x && was.box.y === box.y);
    if (stayed || !before.some((was) => was.effect !== effect && overlap(was.box, box))) continue;
    shiftedAt.set(control, Date.now());
    if (overlap(pointer, box)) underPointer = control;
  }
}

document.addEventListener("pointermove", ({ pointerType, clientX, clientY }) => {
  if (pointerType === "touch") return;
  pointer = new DOMRect(clientX, clientY, 0, 0);
  if (underPointer && !overlap(pointer, underPointer.getBoundingClientRect())) underPointer = null;
});

/** @param {MouseEvent} event */
function ignoreIfShifted(event) {
  const control = event.target instanceof Element ? event.target.closest(controls) : null;
  if (!control || event.detail === 0) return; // the keyboard follows its focus
  if (event.detail > 1 && control !== lastClicked) return event.preventDefault(); // its first half was elsewhere
  const shifted = control === underPointer || Date.now() - (shiftedAt.get(control) ?? 0) < reactionTime * 1000;
  lastClicked = shifted ? null : control;
  if (!shifted) return;
  event.preventDefault();
  underPointer = null;
  shiftedAt.delete(control);
  toast("The page changed as you pressed, so nothing was done. Check it, and press again.");
}

document.addEventListener("click", ignoreIfShifted, { capture: true });
