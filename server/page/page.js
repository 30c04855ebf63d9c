// Whatever comes from the server or the user goes into the page as text, never as markup.
const $ = (id) => document.getElementById(id);
const put = (id, text) => ($(id).textContent = text);
const element = (tag, className, textContent = "") =>
  Object.assign(document.createElement(tag), { className, textContent });

const number = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });
const percent = (share) => `${Math.round(share * 100)}%`;
function duration(seconds) {
  if (seconds === null) return "–";
  return seconds < 1 ? `${number(seconds * 1000)} ms` : `${number(seconds)} s`;
}
const size = (bytes) => (bytes < 2 ** 30 ? `${number(bytes / 2 ** 20)} MiB` : `${number(bytes / 2 ** 30)} GiB`);

// Paths are relative, so the page also works under a proxy's prefix.
function request(path, options = {}) {
  const key = sessionStorage.getItem("key");
  // A header holds bytes, so a key beyond ASCII is sent as UTF-8.
  const headers = key ? { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` } : {};
  return fetch(path, { ...options, headers: { ...headers, "Content-Type": "application/json" } });
}

// This part polls the server and draws its figures.

// A rate spans this many readings, since one step on a CPU can outlast a poll.
const WINDOW = 4;
const TRACE = 61;
const CELLS = 12 * 50;
let readings = [];
const history = [];
let timer;

async function poll() {
  let status = "no answer";
  try {
    const response = await request("live", { signal: AbortSignal.timeout(5000) });
    if (response.status === 401) return lock();
    if (response.ok) {
      const reading = await response.json();
      draw(reading);
      status = reading.status;
    }
  } catch (error) {
    console.warn(error);
  }
  put("status", status);
  $("status").classList.toggle("live", status === "live");
  document.body.classList.toggle("stale", status !== "live");
  clearTimeout(timer);
  timer = setTimeout(poll, 1000);
}

function lock() {
  if (sessionStorage.getItem("key")) put("key-note", "The server refused that key.");
  sessionStorage.removeItem("key");
  put("status", "locked");
  $("status").classList.remove("live");
  document.querySelector("main").hidden = true;
  $("unlock").hidden = false;
  $("key").focus();
}

$("unlock").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", $("key").value.trim());
  $("key").value = "";
  poll();
};

function draw(now) {
  const { info, stats } = now;
  // A new engine or server counts from zero again, and each replica counts for itself.
  const last = readings.at(-1) ?? now;
  if (stats.steps < last.stats.steps || now.replica !== last.replica) readings = [];
  readings = [...readings.slice(-WINDOW), now];
  const seconds = now.time - readings[0].time;
  const rate = (read) => (seconds > 0 ? Math.max(0, read(now) - read(readings[0])) / seconds : 0);

  $("unlock").hidden = true;
  document.querySelector("main").hidden = false;
  put("model", now.model);
  put("device", `${info.device_name} · ${info.dtype} · ${info.kernels} kernels`);
  put("warnings", info.warnings.join("\n"));
  $("warnings").hidden = !info.warnings.length;

  const speed = rate((reading) => reading.output_tokens);
  put("speed", number(speed));
  put("prompt-speed", number(rate((reading) => reading.stats.prefilled_tokens)));
  for (const name of ["running", "waiting", "preemptions"]) put(name, number(stats[name]));
  put("slots", number(info.max_num_seqs));
  for (const [name, values] of Object.entries(now.latency)) {
    values.forEach((value, index) => ($(name).cells[index + 1].textContent = duration(value)));
  }

  history.push({ speed, running: stats.running, all: stats.running + stats.waiting });
  if (history.length > TRACE) history.shift();
  trace("speed-trace", "speed", "speed");
  trace("running-trace", "running", "all");
  trace("waiting-trace", "all", "all");
  drawBandwidth(now, rate((reading) => reading.stats.bytes_moved), rate((reading) => reading.stats.step_seconds));
  drawPool(now);
  drawTiers(now);
}

function trace(id, name, scale) {
  const top = Math.max(1, ...history.map((point) => point[scale]));
  const left = TRACE - history.length;
  const line = history.map((point, index) => `L${left + index},${100 - (96 * point[name]) / top}`).join("");
  $(id).setAttribute("d", `M${left},100${line}V100Z`);
}

function drawBandwidth({ status, info, stats }, moved, busy) {
  const share = info.bandwidth ? moved / info.bandwidth : 0;
  put("share", percent(share));
  put("bandwidth", `${number(moved / 1e9)} GB/s computed, of ${number(info.bandwidth / 1e9)} GB/s measured at start`);
  $("share-bar").style.width = percent(Math.min(1, share));
  let verdict = `The engine is busy ${percent(Math.min(1, busy))} of the time.`;
  if (share >= 0.7) verdict += " Memory is the limit: larger batches or smaller weights move fewer bytes a token.";
  else if (busy >= 0.8) verdict += " Much of a step goes on other work than reading memory, such as arithmetic.";
  if (!busy && !stats.running) verdict = "The engine is idle.";
  put("verdict", status === "engine down" ? "The engine was lost, and a new one is starting." : verdict);
}

$("pool").append(...Array.from({ length: CELLS }, () => element("i", "")));

function drawPool({ info, stats }) {
  const blocks = { kv: stats.kv_blocks, state: stats.state_blocks, cached: stats.cached_blocks };
  blocks.free = info.pool_blocks - blocks.kv - blocks.state - blocks.cached;
  let counted = 0;
  let cell = 0;
  for (const [use, count] of Object.entries(blocks)) {
    counted += count;
    // Each kind of block that is in use gets at least one cell, however large the pool is.
    const end = Math.min(CELLS, Math.max(Math.round((CELLS * counted) / info.pool_blocks), cell + (count > 0)));
    while (cell < end) $("pool").children[cell++].className = use;
    put(use, size(count * info.block_bytes));
  }
  put("pool-size", `${size(info.pool_blocks * info.block_bytes)} in ${number(info.pool_blocks)} blocks`);
  put("hits", stats.prefix_queries ? `${percent(stats.prefix_hits / stats.prefix_queries)} of prompt tokens reused` : "");
}

function drawTiers({ info, stats }) {
  for (const [tier, name] of [["host", "Host memory"], ["disk", "Disk"]]) {
    const limit = info[`${tier}_cache_bytes`];
    const held = `${size(stats[`${tier}_bytes`])} of ${size(limit)}`;
    put(`${tier}-tier`, `${name}: ${held}, ${number(stats[`${tier}_hits`])} prompt tokens loaded`);
    $(`${tier}-tier`).hidden = !limit;
  }
}

// This part runs the chat.

const DOUBLE_CLICK_MS = 500;
// The history always matches the questions and answers on the screen.
let messages = [];
// This is the AbortController of the reply in progress, if there is one.
let replying = null;

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data:"))) {
      if (line.slice(5).trim() === "[DONE]") return;
      yield JSON.parse(line.slice(5));
    }
  }
  throw new Error("The connection ended before the reply did.");
}

const picture = (src) => Object.assign(new Image(), { src, alt: "An image" });

function attach(url) {
  const button = Object.assign(element("button", ""), { title: "Remove this image", onclick: () => button.remove() });
  button.append(picture(url));
  $("pictures").append(button);
}

// Files are sent unchanged, so the server validates them. This returns false if none of them is an image.
function attachFiles(files) {
  const images = [...files].filter((file) => file.type.startsWith("image/"));
  const read = (file) =>
    new Promise((onloadend) => Object.assign(new FileReader(), { onloadend }).readAsDataURL(file));
  Promise.all(images.map(read)).then((ends) => ends.forEach(({ target }) => target.result && attach(target.result)));
  return images.length > 0;
}

$("attach").onclick = () => $("files").click();
$("files").onchange = () => {
  attachFiles($("files").files);
  // Clearing the input lets the same file be chosen again.
  $("files").value = "";
};
$("message").onpaste = (event) => {
  // Cells copied from a spreadsheet come as text and as a picture of it.
  const { files, types } = event.clipboardData;
  if (!(types.includes("text/plain") && types.includes("text/html")) && attachFiles(files)) event.preventDefault();
};
for (const name of ["dragover", "drop"]) {
  document.addEventListener(name, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    if (name === "drop") attachFiles(event.dataTransfer.files);
  });
}

async function ask(text, urls) {
  const parts = [...urls.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text }];
  const [log, chat, question] = [$("log"), messages, { role: "user", content: urls.length ? parts : text }];
  const [reasoning, answer, note] = [element("p", "reasoning"), element("p", "answer"), element("p", "quiet", "…")];
  const [asked, reply] = [element("div", "user", text), element("div", "assistant")];
  asked.prepend(...urls.map(picture));
  reply.append(reasoning, answer, note);
  log.querySelector(".unanswered")?.remove();
  log.append(asked, reply);
  log.scrollTop = log.scrollHeight;
  const follow = (change) => {
    const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
    change();
    if (atEnd) log.scrollTop = log.scrollHeight;
  };
  const began = performance.now();
  let first, usage, finish, ending;
  replying = new AbortController();
  put("send", "Stop");
  try {
    const body = JSON.stringify({ messages: [...chat, question], stream: true, stream_options: { include_usage: true } });
    const response = await request("v1/chat/completions", { method: "POST", body, signal: replying.signal });
    if (!response.ok) {
      throw new Error((await response.json().catch(() => null))?.error?.message ?? `HTTP ${response.status}`);
    }
    for await (const event of events(response)) {
      if (event.error) throw new Error(event.error.message);
      usage = event.usage ?? usage;
      finish = event.choices[0]?.finish_reason ?? finish;
      const delta = event.choices[0]?.delta ?? {};
      if (delta.reasoning_content || delta.content) first ??= performance.now();
      follow(() => {
        if (delta.reasoning_content) reasoning.append(delta.reasoning_content);
        if (delta.content) answer.append(delta.content);
      });
    }
    const tokens = usage.completion_tokens;
    ending = `${number(tokens)} tokens`;
    if (first) ending += ` · TTFT ${duration((first - began) / 1000)}`;
    if (first && tokens > 1) ending += ` · ${number((1000 * (tokens - 1)) / (performance.now() - first))} tokens/s`;
    if (finish === "length") ending = `Cut off at the token limit · ${ending}`;
    note.classList.toggle("error", finish === "length");
  } catch (error) {
    ending = replying.signal.aborted ? "Stopped" : error.message;
    note.classList.toggle("error", !replying.signal.aborted);
  }
  follow(() => (note.textContent = ending));
  if (first) chat.push(question, { role: "assistant", content: answer.textContent });
  else if (chat === messages) {
    // An unanswered question returns to the input box, so that an overlong one does not fail every later request.
    asked.remove();
    reply.classList.add("unanswered");
    $("message").value = `${text}\n\n${$("message").value}`.trim();
    urls.forEach(attach);
  }
  replying = null;
  put("send", "Send");
}

$("ask").onsubmit = (event) => {
  event.preventDefault();
  if (replying) return replying.abort();
  const [text, urls] = [$("message").value.trim(), [...$("pictures").querySelectorAll("img")].map((each) => each.src)];
  $("message").value = "";
  $("pictures").replaceChildren();
  if (text || urls.length) ask(text, urls);
};
// Send turns into Stop, so a double click would cancel itself. Some phones do not count taps, so time is checked too.
let clicked = -Infinity;
$("send").onclick = (event) => {
  if (event.detail > 1 || event.timeStamp - clicked < DOUBLE_CLICK_MS) event.preventDefault();
  else clicked = event.timeStamp;
};
$("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!replying) $("ask").requestSubmit();
};
$("clear").onclick = () => {
  replying?.abort();
  messages = [];
  $("log").replaceChildren();
};

poll();
