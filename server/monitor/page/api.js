// Requests to the server, and the key that they carry.
import { byId } from "./dom.js";

// Servers behind one proxy share an origin, and so a store.
const KEY_ITEM = `outrider-key ${location.pathname}`;

let key = "";
let isKeyRefused = false;

// `status` is the response's, or 0 if none came.
export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const needsKey = () => isKeyRefused;

// A browser that blocks site data throws on any use of the store. The key then lasts until a reload.
function withStore(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

function askForKey() {
  byId("change-key").hidden = false;
  byId("key-refused").hidden = !(isKeyRefused && key);
  if (!byId("key-dialog").open) byId("key-dialog").showModal();
  byId("key").select();
}

export function setUpKey(onChange) {
  key = withStore((store) => store.getItem(KEY_ITEM)) ?? "";
  byId("change-key").hidden = !key;
  byId("change-key").addEventListener("click", askForKey);
  byId("key-form").addEventListener("submit", (event) => {
    event.preventDefault();
    key = byId("key").value.trim();
    isKeyRefused = false;
    withStore((store) => store.setItem(KEY_ITEM, key));
    byId("key-dialog").close();
    byId("message").focus();
    onChange();
  });
}

// A header is bytes, which fetch takes as one character each.
const asUtf8Bytes = (text) => String.fromCharCode(...new TextEncoder().encode(text));

// Throws ApiError for anything but success.
export async function call(path, { body, signal }) {
  const sentKey = key;
  const headers = key ? { Authorization: `Bearer ${asUtf8Bytes(key)}` } : {};
  if (body) headers["Content-Type"] = "application/json";
  const request = { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal, cache: "no-store" };
  const response = await fetch(path, request).catch(() => {
    throw new ApiError(0, "The server cannot be reached");
  });
  if (response.ok) return response;

  const reply = await response.json().catch(() => null); // a proxy's error may be a page
  if (response.status === 401 && key === sentKey) {
    isKeyRefused = true;
    askForKey();
  }
  throw new ApiError(response.status, reply?.error?.message ?? `The server answered ${response.status}`);
}

// The JSON of each server-sent event. Throws ApiError for an error event, and if the stream ends before [DONE].
export async function* readEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ApiError(0, "The connection was lost before the reply ended");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((text) => text.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new ApiError(event.error.code, event.error.message);
      yield event;
    }
  }
}
