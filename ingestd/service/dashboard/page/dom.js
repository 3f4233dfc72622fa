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

const style = getComputedStyle(document.documentElement);
export const color = (name) => style.getPropertyValue(`--${name}`).trim();
export const rem = () => parseFloat(style.fontSize);
export const fontFamily = () => style.fontFamily;
