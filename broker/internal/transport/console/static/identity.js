// Says which element of a fresh page stands for which of this one, and which hold something that the user has entered.

import { all } from "./page.js";

const hiddenFields = "input[type=hidden]:not([name=csrf_token], [data-once])";
const namedByValue = "button, option, input:is([type=hidden], [type=checkbox], [type=radio], [type=submit])";
export const fields = "input:not([type=hidden]), textarea, select";

/** @param {Element} control */
function controlKey(control) {
  const names = control.matches(namedByValue) ? ["name", "value", "formaction", "form"] : ["name", "form"];
  const label = control.matches("option:not([value])") ? /** @type {HTMLOptionElement} */ (control).value : null;
  return JSON.stringify([...names.map((name) => control.getAttribute(name)), label]);
}

/** What a form acts on: its address, hidden fields and buttons. @param {Element} form */
export function targetOf(form) {
  return [form.getAttribute("action"), ...all(form, `${hiddenFields}, button, [type=submit]`).map(controlKey)].join();
}

/** Empty for a node that only its position can tell from others. @param {Node} node */
export function keyOf(node) {
  if (!(node instanceof Element)) return "";
  if (node.matches(".toast, [data-complaint]")) return "COMPLAINT";
  const id = node.getAttribute("id"); // a field named "id" hides a form's property
  if (id) return `${node.nodeName}#${id}`;
  if (node.matches("form")) return `FORM ${targetOf(node)}`;
  if (node.matches("a[href]")) return `A ${node.getAttribute("href")}`;
  return node.matches(`${namedByValue}, ${fields}`) ? node.nodeName + controlKey(node) : "";
}

/** @param {Element} field */
export function isChanged(field) {
  if (field instanceof HTMLSelectElement) {
    const options = [...field.options];
    if (field.multiple || field.size > 1) return options.some((option) => option.selected !== option.defaultSelected);
    const marked = options.filter((option) => option.defaultSelected).at(-1);
    const initial = marked ?? options.find((option) => !option.disabled);
    return field.value !== (initial?.value ?? "");
  }
  const input = /** @type {HTMLInputElement} */ (field);
  if (input.type === "checkbox" || input.type === "radio") return input.checked !== input.defaultChecked;
  // A browser tidies some values, so the default is read through a field of the same kind.
  const untouched = /** @type {HTMLInputElement} */ (input.cloneNode());
  untouched.value = input.defaultValue;
  return input.value !== untouched.value;
}

/** The first field at or below a node in which something was typed or chosen. @param {Node} node */
export function changedField(node) {
  if (!(node instanceof Element)) return undefined;
  return (node.matches(fields) ? [node] : all(node, fields)).find(isChanged);
}

/**
 * Whether removing a node could lose what was typed. A form that is being sent may get its text back.
 * @param {Node} node
 */
export function holdsInput(node) {
  const sending = "form[aria-busy], form:has(.outbox li)";
  return Boolean(changedField(node) || (node instanceof Element && (node.matches(sending) || node.querySelector(sending))));
}

/**
 * An element without a key is known by the outermost keys within it. Links are left out, since items share them.
 * @param {Element} element
 * @returns {string[]}
 */
function innerKeys(element) {
  return [...element.children].flatMap((child) => (child.matches("a:not([id])") ? [] : keyOf(child) || innerKeys(child)));
}

/** The keyless children by each inner key that only one of them has. @param {Element} parent */
function byInnerKey(parent) {
  /** @type {Map<string, Element | null>} */
  const owners = new Map();
  for (const child of parent.children) {
    for (const inner of keyOf(child) ? [] : new Set(innerKeys(child))) {
      const key = `${child.nodeName} ${inner}`;
      owners.set(key, owners.has(key) ? null : child);
    }
  }
  return owners;
}

/**
 * Where rows share one form, a row's hidden fields say what its text is for.
 * @param {Element} old
 * @param {Element} fresh
 */
function wouldRetarget(old, fresh) {
  const field = changedField(old);
  if (!field || old.contains(field.parentElement?.closest("form, [id]") ?? null)) return false;
  return all(old, hiddenFields).map(controlKey).join() !== all(fresh, hiddenFields).map(controlKey).join();
}

/**
 * Pairs children by their keys, then by their inner keys, and the rest by their positions.
 * @param {Element} old
 * @param {Element} fresh
 * @returns {Map<ChildNode, ChildNode>} The match in old of each child of fresh that has one.
 */
export function matchChildren(old, fresh) {
  /** @type {Map<ChildNode, ChildNode>} */
  const matches = new Map();
  /** @type {Set<ChildNode>} */
  const taken = new Set();
  /** @type {(child: ChildNode, match: ChildNode | null | undefined) => void} */
  const pair = (child, match) => {
    if (!match || matches.has(child) || taken.has(match)) return;
    matches.set(child, match);
    taken.add(match);
  };

  /** @type {Map<string, Element[]>} */
  const byKey = new Map();
  for (const child of old.children) {
    const key = keyOf(child);
    if (key) byKey.set(key, [...(byKey.get(key) ?? []), child]);
  }
  for (const child of fresh.children) pair(child, byKey.get(keyOf(child))?.shift());

  const oldOwners = byInnerKey(old);
  for (const [key, child] of byInnerKey(fresh)) {
    const match = oldOwners.get(key);
    if (child && match && !matches.has(child) && !wouldRetarget(match, child)) pair(child, match);
  }

  let position = old.firstChild;
  for (const child of fresh.childNodes) {
    if (!matches.has(child) && !keyOf(child)) pair(child, nextSimilar(child, position, taken));
    const match = matches.get(child);
    if (match) position = match.nextSibling;
  }
  return matches;
}

/**
 * Looks from position to the next node that is taken. A position alone never gives typed text to other content.
 * @param {ChildNode} child
 * @param {ChildNode | null} position
 * @param {Set<ChildNode>} taken
 */
function nextSimilar(child, position, taken) {
  for (let node = position; node && !taken.has(node); node = node.nextSibling) {
    const alike = node.nodeName === child.nodeName && !keyOf(node);
    if (alike && (!holdsInput(node) || node.isEqualNode(child))) return node;
    if (!(child instanceof Element)) break;
  }
  return null;
}
