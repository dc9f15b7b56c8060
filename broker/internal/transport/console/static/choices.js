// Empties the fields that a radio button overrules, so that a form sends what it shows.

document.addEventListener("change", ({ target }) => {
  if (!(target instanceof HTMLInputElement) || !target.dataset.clears) return;
  for (const field of document.getElementById(target.dataset.clears)?.querySelectorAll("input") ?? []) {
    if (field.type === "checkbox") field.checked = false;
    else field.value = "";
  }
});
