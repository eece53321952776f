// Builds the page's nodes. Strings only ever become text nodes, so no data can become markup.

/** @typedef {Node | string | false | null | undefined} Child */

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[Tag]> | string} [properties] A string is the class.
 * @param {Child[]} children
 */
export function el(tag, properties = {}, ...children) {
  const element = document.createElement(tag);
  Object.assign(element, typeof properties === "string" ? { className: properties } : properties);
  fill(element, ...children);
  return element;
}

/**
 * Replaces the children of `element`, leaving out those that are absent.
 * @param {Element} element
 * @param {Child[]} children
 */
export function fill(element, ...children) {
  element.replaceChildren(...children.filter((child) => typeof child === "string" || child instanceof Node));
}

/**
 * Leaves unchanged text alone, since rewriting it would end a selection and repeat an announcement.
 * @param {Element} element
 * @param {string} text
 */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/**
 * @param {string} label
 * @param {() => unknown} onclick
 * @param {string} [className]
 */
export function button(label, onclick, className = "") {
  return ignoreDoubleClick(el("button", { type: "button", className, onclick }, label));
}

/**
 * Drops the second click of a double click, even if the first went to whatever was at this place before.
 * @param {HTMLButtonElement} control
 */
export function ignoreDoubleClick(control) {
  /** @param {MouseEvent} event */
  const drop = (event) => {
    if (event.detail < 2) return;
    event.preventDefault();
    event.stopImmediatePropagation();
  };
  control.addEventListener("click", drop, { capture: true });
  return control;
}

/**
 * @param {[value: string, label: string][]} options
 * @param {string} [chosen]
 */
export function select(options, chosen) {
  const choices = options.map(([value, label]) => el("option", { value, selected: value === chosen }, label));
  return el("select", {}, ...choices);
}

/**
 * @param {string} label
 * @param {HTMLElement} control
 */
export function field(label, control) {
  return el("label", "field", el("span", {}, label), control);
}

/**
 * @param {string} title
 * @param {Child} aside What stands opposite the title.
 * @param {Child[]} content
 */
export function card(title, aside, ...content) {
  const head = el("header", {}, el("h2", {}, title), aside);
  return el("section", { className: "card", ariaLabel: title }, head, ...content);
}

/** @param {string} text */
export function empty(text) {
  return el("p", "empty", text);
}

/** A place for an error's message. It takes no room while it has none. */
export function problemBox() {
  return el("p", { className: "problem", role: "alert" });
}

/** @param {unknown} error */
export function messageOf(error) {
  return error instanceof Error ? error.message : String(error);
}
