// Helpers for elements, numbers and requests. Text goes into the page as text: only markdown.js inserts HTML.

const $ = (id) => document.getElementById(id);
const put = (id, text) => ($(id).textContent = text);
const element = (tag, className, textContent = "") =>
  Object.assign(document.createElement(tag), { className, textContent });
const button = (className, label, onclick) =>
  Object.assign(element("button", className, label), { type: "button", onclick });

const number = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });
const percent = (share) => `${Math.round(share * 100)}%`;
function duration(seconds) {
  if (seconds === null) return "–";
  return seconds < 1 ? `${number(seconds * 1000)} ms` : `${number(seconds)} s`;
}
const size = (bytes) => (bytes < 2 ** 30 ? `${number(bytes / 2 ** 20)} MiB` : `${number(bytes / 2 ** 30)} GiB`);

const TIMEOUT_MS = 5000;
const UNREACHABLE = "The server cannot be reached. Check that it is running, and try again.";

// Throws unless the request succeeds. If the server answered, the error has its message, `status` and `code`.
// Paths are relative, so the page also works under a proxy's prefix.
async function request(path, { type = "application/json", ...options } = {}) {
  const headers = { "Content-Type": type };
  const key = sessionStorage.getItem("key");
  // A header holds bytes, so a key beyond ASCII is sent as UTF-8.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const response = await fetch(path, { ...options, headers }).catch(() => null);
  if (!response) throw new Error(UNREACHABLE);
  if (response.ok) return response;
  const error = (await response.json().catch(() => null))?.error;
  const message = error?.message ?? `The server, or a proxy in front of it, answered with HTTP ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status, code: error?.code });
}

// Posts to the model that the picker names. With no name, the server uses the base model.
function post(path, fields, signal) {
  const body = JSON.stringify({ model: $("adapter").value || undefined, ...fields });
  return request(path, { method: "POST", body, signal });
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // Over plain HTTP, only localhost has the Clipboard API. The older command copies a selection.
  const focused = document.activeElement;
  const source = Object.assign(element("textarea", "offscreen"), { value: text, readOnly: true });
  document.body.append(source);
  source.select();
  const copied = document.execCommand("copy");
  source.remove();
  focused.focus({ preventScroll: true });
  if (!copied) throw new Error("The browser did not allow copying.");
}

function copyButton(title, text) {
  const control = button("small", "Copy", async () => {
    control.textContent = await copy(text).then(() => "Copied", () => "Not copied");
    setTimeout(() => (control.textContent = "Copy"), 1500);
  });
  return Object.assign(control, { title });
}
