// Keyboard shortcuts, confirmations and small buttons. Every page also works without the scripts.
"use strict";

const isField = (element) => element.matches("input, textarea, select");

document.addEventListener("keydown", (event) => {
  const focused = event.target;
  if (isField(focused)) {
    if (event.key === "Escape") focused.blur();
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey) && focused.dataset.submits) {
      event.preventDefault();
      document.getElementById(focused.dataset.submits).click();
    } else if (event.key === "Enter" && focused.matches("[data-decides] input")) {
      event.preventDefault(); // it would press the form's first button, which approves
    }
    return;
  }
  // A key that is held down must not decide one session after another.
  if (event.ctrlKey || event.metaKey || event.altKey || event.repeat) return;
  const target = document.querySelector(`[data-key="${CSS.escape(event.key)}"]`);
  if (!target) return;
  event.preventDefault();
  if (isField(target)) target.focus();
  else target.click();
});

document.addEventListener("submit", (event) => {
  const question = event.submitter?.dataset.confirm;
  if (question && !confirm(question)) event.preventDefault();
});

document.addEventListener("change", (event) => {
  const field = event.target;
  if (field.matches("[data-filters] select")) field.form.requestSubmit();
  if (field.matches("[data-most-bytes]")) {
    const most = Number(field.dataset.mostBytes);
    field.setCustomValidity(field.files[0]?.size > most ? `A file may have at most ${most.toLocaleString("en")} bytes.` : "");
    field.reportValidity();
  }
});

document.addEventListener("click", async (event) => {
  const target = event.target;
  // The second half of a double click may land on the next row's button.
  if (event.detail > 1 && target.closest("[data-decides] button")) event.preventDefault();
  if (target.matches("[data-inserts]")) {
    const field = document.getElementById("prompt");
    field.setRangeText(target.dataset.inserts, field.selectionStart, field.selectionEnd, "end");
    field.focus();
  }
  if (target.matches("[data-back]")) history.back();
  if (target.matches("[data-copy]")) {
    getSelection().selectAllChildren(target.previousElementSibling);
    await navigator.clipboard?.writeText(target.previousElementSibling.textContent).catch(() => {});
  }
});

const list = document.querySelector(".list");
if (list) list.scrollTop = (list.querySelector("[aria-current]")?.offsetTop ?? 0) - list.clientHeight / 2;
