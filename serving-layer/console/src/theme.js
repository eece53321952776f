// Light or dark: as the system has it, unless the user chooses. The colours are in base.css.

import { el } from "./dom.js";

const KEY = "dovetail.theme";
const system = matchMedia("(prefers-color-scheme: dark)");

/** Fires `change` once the colours have changed. */
export const theme = new EventTarget();

/** @param {HTMLElement} toggle */
export function startTheme(toggle) {
  const ofSystem = () => (system.matches ? "dark" : "light");
  const other = () => ((localStorage.getItem(KEY) ?? ofSystem()) === "dark" ? "light" : "dark");
  const apply = () => {
    document.documentElement.style.colorScheme = localStorage.getItem(KEY) ?? "";
    toggle.textContent = other() === "dark" ? "Dark" : "Light";
    toggle.ariaLabel = `Switch to the ${other()} theme`;
    theme.dispatchEvent(new Event("change"));
  };
  toggle.onclick = () => {
    if (other() === ofSystem()) localStorage.removeItem(KEY);
    else localStorage.setItem(KEY, other());
    apply();
  };
  system.addEventListener("change", apply);
  apply();
}

/**
 * The present value of a colour variable, in a form that Plotly reads.
 * @param {string} name
 * @param {number} [opacity]
 */
export function colour(name, opacity = 1) {
  const probe = document.body.appendChild(el("span", { hidden: true }));
  probe.style.color = `var(--${name})`;
  const channels = getComputedStyle(probe).color.slice("rgb(".length, -1);
  probe.remove();
  return `rgba(${channels}, ${opacity})`;
}
