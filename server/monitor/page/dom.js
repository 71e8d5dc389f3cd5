// Text reaches the page only as text nodes. The server's policy makes the browser refuse anything else.

export const byId = (id) => document.getElementById(id);

export const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);

export function element(tag, text = "") {
  const made = document.createElement(tag);
  made.textContent = text;
  return made;
}

// Leaves the same text alone, which keeps a selection in it, and keeps a screen reader from repeating it.
export function setText(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

// Hidden when there is nothing to say.
export function setNotice(id, text) {
  setText(id, text);
  byId(id).hidden = !text;
}

export const formatCount = (count) => Math.round(count).toLocaleString("en");

export const formatRate = (rate) => (rate > 0 && rate < 100 ? rate.toFixed(1) : formatCount(rate));

export const formatShare = (part, whole) => (whole > 0 ? `${Math.round((100 * part) / whole)}%` : "–");

export function formatBytes(bytes) {
  const [size, unit] = bytes >= 2 ** 30 ? [bytes / 2 ** 30, "GiB"] : [bytes / 2 ** 20, "MiB"];
  return `${size.toFixed(size < 100 ? 1 : 0)} ${unit}`;
}
