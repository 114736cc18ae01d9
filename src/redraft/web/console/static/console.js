// Keyboard shortcuts, confirmations and live regions. Every page also works without them.
"use strict";

const isField = (element) => element.matches("input, textarea, select");

document.addEventListener("keydown", (event) => {
  const focused = event.target;
  if (isField(focused)) {
    if (event.key === "Escape") focused.blur();
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey) && focused.dataset.submits) {
      event.preventDefault();
      document.getElementById(focused.dataset.submits).click();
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
  const question = event.target.dataset.confirm;
  if (question && !confirm(question)) event.preventDefault();
});

document.querySelector("[data-back]")?.addEventListener("click", () => history.back());
document.querySelector(".list [aria-current]")?.scrollIntoView({ block: "nearest" });

function inUse(region) {
  const typing = region.contains(document.activeElement) && isField(document.activeElement);
  const edited = [...region.querySelectorAll("input")].some((field) => field.value !== field.defaultValue);
  return typing || edited || !getSelection().isCollapsed;
}

let shown = document.querySelector("[data-live]")?.outerHTML;

async function refresh() {
  const region = document.querySelector("[data-live]");
  if (!region) return;
  if (!document.hidden) {
    const html = await fetch(location.href).then((reply) => reply.ok && reply.text(), () => false);
    document.getElementById("offline").hidden = Boolean(html);
    if (html && !inUse(region)) {
      const fresh = new DOMParser().parseFromString(html, "text/html").getElementById(region.id);
      if (!fresh) return location.reload();
      if (fresh.outerHTML !== shown) region.replaceWith(fresh);
      shown = fresh.outerHTML;
    }
  }
  setTimeout(refresh, 2000);
}
setTimeout(refresh, 2000);
