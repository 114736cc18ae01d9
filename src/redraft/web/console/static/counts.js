// Counts a field's words, characters and items against its limits, as checks/prose.py does.

const UNSPACED = String.raw`\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}ー\p{sc=Thai}\p{sc=Lao}\p{sc=Khmer}\p{sc=Myanmar}\p{sc=Tibetan}`;
const WORD = new RegExp(String.raw`(?!\p{M})[${UNSPACED}]|(?![${UNSPACED}])[\p{L}\p{M}\p{N}][^\s—–${UNSPACED}]*`, "gu");
const COUNTS = {
  words: (text) => text.match(WORD)?.length ?? 0,
  chars: (text) => [...text.normalize("NFC")].length,
};

function visibleText(text) {
  if (!/<\/\w+\s*>|<(br|hr|img|p|li)\b[^<>]*>/i.test(text)) return text;
  const spaced = text.replace(/<\/?(br|p|li|div|h\d|td|th)\b/gi, " $&");
  return new DOMParser().parseFromString(spaced, "text/html").body.textContent.replace(/\s+/g, " ").trim();
}

function showCounts() {
  for (const line of document.querySelectorAll(".count")) {
    const text = line.previousElementSibling.value;
    const items = "lines" in line.dataset ? text.split("\n").map((each) => each.trim()).filter(Boolean) : [text];
    for (const limit of line.children) {
      const { unit, least, most } = limit.dataset;
      const counts = unit === "items" ? [items.length] : items.map((each) => COUNTS[unit](visibleText(each)));
      limit.firstChild.textContent = Math.max(0, ...counts);
      limit.classList.toggle("over", counts.some((count) => count < Number(least) || (most && count > Number(most))));
    }
  }
}

document.addEventListener("input", showCounts);
document.addEventListener("reset", () => setTimeout(showCounts));
