// Keeps what a reviewer has typed in this browser until it has been sent, or for a month.
// An entry belongs to one revision and one draft. Under any other, it is shown and not filled in.

const UNSENT = "redraft unsent ";
const KEEP_MS = 30 * 86400 * 1000;
const isChoice = (field) => field.type === "radio" || field.type === "checkbox";
const typedFields = (form) => [...form.querySelectorAll("[data-label]")];
const entriesOf = (session) => Object.keys(localStorage).filter((key) => key.startsWith(`${UNSENT}${session} `));
const keyOf = (form) => `${UNSENT}${form.closest("[data-session]").dataset.session} ${form.dataset.decides}`;

function remember(form) {
  const fields = typedFields(form).map((field) => ({
    label: field.dataset.label,
    value: field.value,
    on: isChoice(field) ? field.checked : null,
    changed: isChoice(field) ? field.checked !== field.defaultChecked : field.value !== (field.defaultValue ?? field.dataset.given),
  }));
  // A form that was refused comes back with the typed text as its default.
  if (fields.some((field) => field.changed) || "refused" in form.dataset) localStorage.setItem(keyOf(form), JSON.stringify({ at: Date.now(), fields }));
  else localStorage.removeItem(keyOf(form));
}

function restore() {
  const panel = document.querySelector("[data-session]:not([data-restored])");
  if (!panel) return;
  panel.dataset.restored = "";
  const form = panel.querySelector("[data-decides]");
  const box = panel.querySelector(".unsent");
  const shownByServer = box.querySelector("dd");
  for (const key of entriesOf(panel.dataset.session)) {
    const saved = JSON.parse(localStorage.getItem(key)).fields;
    if (form && key === keyOf(form)) {
      if ("refused" in form.dataset) continue;
      typedFields(form).forEach((field, n) => {
        if (isChoice(field)) field.checked = saved[n]?.on;
        else field.value = saved[n]?.value ?? field.value;
      });
      form.querySelector(".restored").hidden = false;
    } else if (!shownByServer) {
      // A note is about the row, so it comes along to its other drafts.
      const note = form?.elements.note;
      const isSameRevision = form && key.split(" ").at(-2) === form.dataset.decides.split(" ")[0];
      if (note && isSameRevision) note.value ||= saved.at(-1).value;
      const changed = saved.filter((field) => field.changed && !(note && isSameRevision && field === saved.at(-1)));
      if (isSameRevision && !changed.length && saved.some((field) => field.changed)) continue;
      for (const { label, value } of (changed.length ? changed : saved).filter((field) => field.on !== false && field.value)) {
        const [term, text] = ["dt", "dd"].map((tag) => box.querySelector("dl").appendChild(document.createElement(tag)));
        [term.textContent, text.textContent, text.className, box.hidden] = [label, value, "text", false];
      }
    }
    panel.closest("details")?.setAttribute("open", "");
  }
}

document.addEventListener("input", ({ target }) => target.matches("[data-decides] [data-label]") && remember(target.form));

document.addEventListener("click", ({ target }) => {
  if (!target.matches("[data-discard]")) return;
  const form = target.closest("[data-decides]");
  const panel = target.closest("[data-session]");
  const own = panel.querySelector("[data-decides]");
  for (const key of entriesOf(panel.dataset.session)) {
    if (Boolean(form) === Boolean(own && key === keyOf(own))) localStorage.removeItem(key);
  }
  form?.reset();
  target.closest(".restored, .unsent").hidden = true;
});

document.addEventListener("submit", ({ target }) => target.matches("[data-decides]") && sessionStorage.setItem(UNSENT, keyOf(target)));

const sent = document.querySelector("[data-sent]")?.dataset.sent;
for (const key of Object.keys(localStorage).filter((each) => each.startsWith(UNSENT))) {
  const wasSent = key === sessionStorage.getItem(UNSENT) && entriesOf(sent).includes(key);
  if (wasSent || JSON.parse(localStorage.getItem(key)).at < Date.now() - KEEP_MS) localStorage.removeItem(key);
}
restore();
