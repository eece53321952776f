// Modal forms. The browser's own dialog keeps the focus inside, and gives it back afterwards.
//
// Cancel means that nothing was written. A write that is on its way cannot be called back, so Cancel is
// off until its reply comes. If none comes, the form says so, and offers Close in its place.

/** @import { Child } from "./dom.js" */
import { isInDoubt, within } from "./api.js";
import { button, el, fill, ignoreDoubleClick, messageOf, problemBox } from "./dom.js";

/**
 * How a form calls the server. Both give up after a while.
 * @typedef {object} Submission
 * @property {<T>(request: (signal: AbortSignal) => Promise<T>) => Promise<T>} read Ends on Cancel.
 * @property {<T>(request: (signal: AbortSignal) => Promise<T>) => Promise<T>} write Never starts after it.
 * @property {boolean} inDoubt Whether an earlier write of this form may or may not have been made.
 */

/**
 * Shows a form until `submit` succeeds or the user cancels. An error is shown in the form.
 * @param {object} form
 * @param {string} form.title
 * @param {Child[]} form.content
 * @param {string} form.action The label of the main button.
 * @param {(submission: Submission) => Promise<unknown>} [form.submit] Must be safe to repeat.
 * @param {boolean} [form.danger] Whether the action destroys something.
 * @param {boolean} [form.required] Whether there is no way on without it.
 * @returns {Promise<boolean>} Whether it was submitted.
 */
export function ask({ title, content, action, submit, danger = false, required = false }) {
  const dialog = el("dialog", { ariaLabel: title });
  const [problem, progress] = [problemBox(), el("span", { className: "muted", role: "status" })];
  const confirm = ignoreDoubleClick(el("button", danger ? "danger" : "primary", action));
  const cancel = button("Cancel", () => dialog.close());
  cancel.autofocus = danger;
  const actions = el("div", "actions", progress, !required && cancel, confirm);
  const form = el("form", {}, el("h2", {}, title), ...content, problem, actions);
  dialog.append(form);
  const closed = new AbortController();
  let [busy, submitted] = [false, false];

  /** @type {Submission} */
  const submission = {
    inDoubt: false,
    read: (request) => within(request, closed.signal),
    write: async (request) => {
      if (!dialog.open) throw new Error("The form was cancelled.");
      if (document.activeElement === cancel) confirm.focus();
      cancel.disabled = true;
      try {
        return await within(request);
      } catch (error) {
        submission.inDoubt ||= isInDoubt(error);
        throw error;
      }
    },
  };

  form.onsubmit = async (event) => {
    event.preventDefault();
    if (busy) return;
    [busy, problem.textContent, progress.textContent] = [true, "", "Working…"];
    try {
      await submit?.(submission);
      submitted = true;
      dialog.close();
    } catch (error) {
      const doubt = `\nThe change may or may not have been made. It is safe to press ${action} again.`;
      fill(problem, messageOf(error), submission.inDoubt && doubt);
      if (submission.inDoubt) cancel.textContent = "Close";
    } finally {
      [busy, cancel.disabled, progress.textContent] = [false, false, ""];
    }
  };
  document.body.append(dialog);
  dialog.showModal();
  const mustStay = () => !submitted && (required || cancel.disabled);
  dialog.oncancel = (event) => void (mustStay() && event.preventDefault());
  return new Promise((resolve) => {
    dialog.onclose = () => {
      // The browser lets a second Escape through.
      if (mustStay()) return dialog.showModal();
      closed.abort();
      dialog.remove();
      resolve(submitted);
    };
  });
}
