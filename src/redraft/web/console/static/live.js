// Keeps a page up to date. It changes only what differs, so the focus and all typed text stay.

const REFRESH_MS = 2000;
const CONFIRMATION_MS = 10000;

function update(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.hasAttribute("data-keep")) return;
  // What a person decides on must not change under their hands.
  if (old.hasAttribute("data-session")) {
    if (old.querySelector("form") || !fresh.querySelector("form")) return;
    old.replaceChildren(); // there was nothing to decide on, and now there is
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || name === "tabindex" || old.getAttribute(name) === value) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  const unmatched = [...old.childNodes];
  const wanted = [...fresh.childNodes].map((child) => {
    const at = unmatched.findIndex((each) => each.nodeName === child.nodeName && each.id === child.id);
    if (at < 0) return child;
    const [same] = unmatched.splice(at, 1);
    update(same, child);
    return same;
  });
  unmatched.forEach((each) => each.querySelector?.("[data-session]") || each.dataset?.session || each.remove());
  wanted.reduceRight((next, child) => {
    // An element that is in order stays put, because moving it would take the focus from it.
    const isInOrder = child.nodeType === Node.ELEMENT_NODE
      ? !next || child.compareDocumentPosition(next) & Node.DOCUMENT_POSITION_FOLLOWING
      : child.nextSibling === next;
    if (child.parentNode !== old || !isInOrder) old.insertBefore(child, next);
    return child;
  }, null);
}

async function refresh() {
  const main = document.querySelector("main");
  if (!document.hidden && main.dataset.live) {
    const address = new URL(main.dataset.live, location);
    // A confirmation such as "The run is queued" would outlast its work.
    if (performance.now() > CONFIRMATION_MS) address.searchParams.delete("did");
    const reply = await fetch(address).catch(() => null);
    const html = reply?.ok ? await reply.text().catch(() => null) : null;
    const cause = html ? null : { 401: "signed-out", 404: "gone", 503: "no-redis" }[reply?.status] ?? "offline";
    for (const notice of document.querySelectorAll(".stale")) notice.hidden = notice.id !== cause;
    if (html) {
      const fresh = new DOMParser().parseFromString(html, "text/html");
      for (const part of ["main", "#waiting"]) update(document.querySelector(part), fresh.querySelector(part));
      restore();
      settle();
    }
  }
  setTimeout(refresh, REFRESH_MS);
}

// The address names what is shown, so that Back and a reload come to the same row.
function settle() {
  const here = document.querySelector("main").dataset.here;
  if (here) history.replaceState(null, "", here);
  showCounts();
  // The keyboard can scroll only what it can focus.
  for (const box of document.querySelectorAll(".card, .scrolls")) {
    if (box.scrollWidth > box.clientWidth || box.scrollHeight > box.clientHeight) box.tabIndex = 0;
  }
}

addEventListener("resize", settle);
settle();
setTimeout(refresh, REFRESH_MS);
