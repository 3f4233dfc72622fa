// Text reaches the page through textContent alone, so nothing that a detector sends can become markup.

export const byId = (id) => document.getElementById(id);

export function setText(node, text) {
  // Setting the same text again would clear the user's selection, and a screen reader would repeat it.
  if (node.textContent !== text) node.textContent = text;
}

export function make(tag, className = "", ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

/** Gives `parent` one child for each item, reusing the children that it already has. */
export function fill(parent, items, create, update) {
  while (parent.children.length > items.length) parent.lastChild.remove();
  while (parent.children.length < items.length) parent.append(create());
  items.forEach((item, index) => update(parent.children[index], item));
}

export function offerChoices(select, names) {
  const chosen = select.value;
  if (names.length === select.length && names.every((name, index) => select[index].value === name)) return;
  select.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
}

/** The panel whose analysis is picked in `select`. */
export function chosenPanel(select, panels) {
  offerChoices(select, panels.map((panel) => panel.name));
  select.hidden = panels.length < 2;
  return panels.find((panel) => panel.name === select.value);
}
