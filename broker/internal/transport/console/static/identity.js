// Says which element of a fresh page stands for which of this one, and which hold something that the user has entered.

import { all } from "./page.js";

const hiddenFields = "input[type=hidden]:not([name=csrf_token])";
const namedByValue = "button, option, input:is([type=hidden], [type=checkbox], [type=radio], [type=submit])";
const fields = "input:not([type=hidden]), textarea, select";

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

/** Empty for a node that only its place can tell from others. @param {Node} node */
export function keyOf(node) {
  if (!(node instanceof Element)) return "";
  const id = node.getAttribute("id"); // a field named "id" hides a form's property
  if (id) return `${node.nodeName}#${id}`;
  if (node.matches("form")) return `FORM ${targetOf(node)}`;
  if (node.matches("a[href]")) return `A ${node.getAttribute("href")}`;
  return node.matches(`${namedByValue}, ${fields}`) ? node.nodeName + controlKey(node) : "";
}

/** @param {Element} field */
function isChanged(field) {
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
export function typedIn(node) {
  if (!(node instanceof Element)) return undefined;
  return (node.matches(fields) ? [node] : all(node, fields)).find(isChanged);
}

/**
 * Whether removing a node could lose what was typed. A form that is being sent may get its text back.
 * @param {Node} node
 */
export function holdsInput(node) {
  const sending = "form[aria-busy]";
  return Boolean(typedIn(node) || (node instanceof Element && (node.matches(sending) || node.querySelector(sending))));
}

/**
 * An element without a key is known by the outermost keys within it. Links are left out, since items share them.
 * @param {Element} element
 * @returns {string[]}
 */
function marksOf(element) {
  return [...element.children].flatMap((child) => (child.matches("a:not([id])") ? [] : keyOf(child) || marksOf(child)));
}

/** The keyless children by each mark that only one of them has. @param {Element} parent */
function byMark(parent) {
  /** @type {Map<string, Element | null>} */
  const owners = new Map();
  for (const child of parent.children) {
    for (const mark of keyOf(child) ? [] : new Set(marksOf(child))) {
      const key = `${child.nodeName} ${mark}`;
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
  const field = typedIn(old);
  if (!field || old.contains(field.parentElement?.closest("form, [id]") ?? null)) return false;
  return all(old, hiddenFields).map(controlKey).join() !== all(fresh, hiddenFields).map(controlKey).join();
}

/**
 * Pairs children by their keys, then by their marks, and the rest by their places.
 * @param {Element} old
 * @param {Element} fresh
 * @returns {Map<ChildNode, ChildNode>} The twin in old of each child of fresh that has one.
 */
export function twinsOf(old, fresh) {
  /** @type {Map<ChildNode, ChildNode>} */
  const twins = new Map();
  /** @type {Set<ChildNode>} */
  const taken = new Set();
  /** @type {(child: ChildNode, twin: ChildNode | null | undefined) => void} */
  const pair = (child, twin) => {
    if (!twin || twins.has(child) || taken.has(twin)) return;
    twins.set(child, twin);
    taken.add(twin);
  };

  /** @type {Map<string, Element[]>} */
  const byKey = new Map();
  for (const child of old.children) {
    const key = keyOf(child);
    if (key) byKey.set(key, [...(byKey.get(key) ?? []), child]);
  }
  for (const child of fresh.children) pair(child, byKey.get(keyOf(child))?.shift());

  const oldOwners = byMark(old);
  for (const [mark, child] of byMark(fresh)) {
    const twin = oldOwners.get(mark);
    if (child && twin && !twins.has(child) && !wouldRetarget(twin, child)) pair(child, twin);
  }

  let place = old.firstChild;
  for (const child of fresh.childNodes) {
    if (!twins.has(child) && !keyOf(child)) pair(child, nextLike(child, place, taken));
    const twin = twins.get(child);
    if (twin) place = twin.nextSibling;
  }
  return twins;
}

/**
 * Looks from place to the next node that is taken. A place alone never gives typed text to other content.
 * @param {ChildNode} child
 * @param {ChildNode | null} place
 * @param {Set<ChildNode>} taken
 */
function nextLike(child, place, taken) {
  for (let node = place; node && !taken.has(node); node = node.nextSibling) {
    const alike = node.nodeName === child.nodeName && !keyOf(node);
    if (alike && (!holdsInput(node) || node.isEqualNode(child))) return node;
    if (!(child instanceof Element)) break;
  }
  return null;
}
