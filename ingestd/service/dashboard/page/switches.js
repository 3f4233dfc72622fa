// What the user has chosen. It is kept in the page's address, so it outlasts a restart and can be bookmarked.

const chosen = new URLSearchParams(location.search);

export const choice = (key) => chosen.get(key);

/** Null, or an empty text, goes back to the default. */
export function choose(key, value) {
  if (value === null || value === "") chosen.delete(key);
  else chosen.set(key, value);
  history.replaceState(null, "", `?${chosen}`);
  dispatchEvent(new Event("choice"));
}

export function rememberBox(box) {
  if (choice(box.id)) box.checked = choice(box.id) === "on";
  box.addEventListener("change", () => choose(box.id, box.checked ? "on" : "off"));
  return box;
}

export class Menu {
  constructor(select) {
    this.select = select;
    select.addEventListener("change", () => choose(select.id, select.value));
  }

  /** `entries` are pairs of a value and its text. Returns the user's choice if it is among them. */
  offer(entries, fallback = entries[0]?.[0]) {
    const { select } = this;
    const isSame = entries.length === select.length && entries.every(([value], at) => select[at].value === value);
    if (!isSame) select.replaceChildren(...entries.map(([value, text]) => new Option(text, value)));
    const value = entries.some(([own]) => own === choice(select.id)) ? choice(select.id) : fallback;
    if (select.value !== value) select.value = value;
    select.title = select.selectedOptions[0]?.text ?? "";
    return value;
  }
}
