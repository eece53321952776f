// Modal forms. The browser's own dialog keeps the focus inside, and gives it back afterwards.

/** @import { Child } from "./dom.js" */
import { button, el, messageOf, problemBox } from "./dom.js";

/**
 * Shows a form until `submit` succeeds or the user cancels. An error is shown in the form.
 * @param {object} form
 * @param {string} form.title
 * @param {Child[]} form.content
 * @param {string} form.action The label of the main button.
 * @param {() => Promise<unknown>} form.submit
 * @param {boolean} [form.danger] Whether the action destroys something.
 * @param {boolean} [form.required] Whether there is no way on without it.
 * @returns {Promise<boolean>} Whether it was submitted.
 */
export function ask({ title, content, action, submit, danger = false, required = false }) {
  const dialog = el("dialog", { ariaLabel: title });
  const problem = problemBox();
  const confirm = el("button", danger ? "danger" : "primary", action);
  const actions = el("div", "actions", !required && button("Cancel", () => dialog.close()), confirm);
  const form = el("form", {}, el("h2", {}, title), ...content, problem, actions);
  dialog.append(form);
  let [busy, submitted] = [false, false];
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (busy) return;
    busy = true;
    problem.textContent = "";
    try {
      await submit();
      submitted = true;
      dialog.close();
    } catch (error) {
      problem.textContent = messageOf(error);
    } finally {
      busy = false;
    }
  };
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      if (required && !submitted) return dialog.showModal();
      dialog.remove();
      resolve(submitted);
    };
  });
}
