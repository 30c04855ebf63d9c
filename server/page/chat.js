// Runs the chat: the message box, the streamed replies and the adapter picker.

const DOUBLE_CLICK_MS = 500;
// The history always matches the questions and answers on the screen.
let messages = [];
// This is the AbortController of the reply in progress, if there is one.
let replying = null;

// The log follows a growing reply until the reader scrolls up, and again once they are back at its end.
const log = $("log");
let following = true;
let lastTop = 0;
log.onscroll = () => {
  if (log.scrollHeight - log.scrollTop - log.clientHeight < 2) following = true;
  else if (log.scrollTop < lastTop) following = false;
  lastTop = log.scrollTop;
};
const growth = new ResizeObserver(() => {
  if (following) log.scrollTop = log.scrollHeight;
  lastTop = log.scrollTop;
});
growth.observe(log);

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  while (true) {
    const piece = await reader.read().catch(() => ({ done: true }));
    if (piece.done) throw new Error("The connection to the server was lost before the reply ended.");
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data:"))) {
      if (line.slice(5).trim() === "[DONE]") return;
      yield JSON.parse(line.slice(5));
    }
  }
}

class Reply {
  element = element("div", "assistant");
  reasoning = new MarkdownView("reasoning");
  answer = new MarkdownView("answer");
  #details = Object.assign(element("details", ""), { hidden: true, open: true });
  #note = element("span", "quiet note", "…");
  #footer = element("footer", "");

  constructor() {
    this.#details.append(element("summary", "quiet", "Reasoning"), this.reasoning.element);
    this.#footer.append(this.#note);
    this.element.append(this.#details, this.answer.element, this.#footer);
    // A screen reader waits for the whole reply, and does not read out each change.
    this.element.ariaBusy = true;
  }

  get started() {
    return Boolean(this.reasoning.text || this.answer.text);
  }

  add({ reasoning_content: reasoning, content }) {
    if (reasoning) {
      this.#details.hidden = false;
      this.reasoning.append(reasoning);
    }
    if (content) {
      // The reasoning folds away when the answer starts, unless the reader has scrolled up into it.
      if (!this.answer.text && following) this.#details.open = false;
      this.answer.append(content);
    }
  }

  end({ note, failed = false, full = false }) {
    this.#note.textContent = note;
    this.#note.classList.toggle("error", failed);
    if (full) this.#footer.append(button("small", "Start a new chat", newChat));
    if (this.answer.text) this.#footer.append(copyButton("Copy this reply as Markdown", this.answer.text));
    this.element.ariaBusy = false;
  }
}

// Streams the answer to `history` into the reply. Returns how it ended.
async function generate(history, reply, signal) {
  const [adapter, began] = [$("adapter").value, performance.now()];
  const fields = { messages: history, stream: true, stream_options: { include_usage: true } };
  let first, usage, finish;
  for await (const event of events(await post("v1/chat/completions", fields, signal))) {
    if (event.error) throw Object.assign(new Error(event.error.message), { code: event.error.code });
    usage = event.usage ?? usage;
    finish = event.choices[0]?.finish_reason ?? finish;
    reply.add(event.choices[0]?.delta ?? {});
    if (reply.started) first ??= performance.now();
  }
  const tokens = usage.completion_tokens;
  const failed = finish === "length";
  const full = failed && usage.total_tokens >= readings.at(-1).info.max_model_len;
  const facts = [`${number(tokens)} tokens`];
  if (first) facts.push(`TTFT ${duration((first - began) / 1000)}`);
  if (first && tokens > 1) facts.push(`${number((1000 * (tokens - 1)) / (performance.now() - first))} tokens/s`);
  if (adapter) facts.push(adapter);
  if (failed) facts.unshift(full ? "Cut off, because this chat is full" : "Cut off at the token limit");
  return { note: facts.join(" · "), failed, full };
}

async function ask(text, files) {
  const parts = files.map(filePart);
  if (text) parts.push({ type: "text", text });
  const [chat, question] = [messages, { role: "user", content: files.length ? parts : text }];
  const [asked, reply] = [element("div", "user"), new Reply()];
  asked.append(...files.map((file) => file.chip), element("p", "plain", text));
  log.querySelector(".unanswered")?.remove();
  log.append(asked, reply.element);
  following = true;
  growth.observe(reply.element);
  replying = new AbortController();
  put("send", "Stop");
  try {
    reply.end(await generate([...chat, question], reply, replying.signal));
  } catch (error) {
    const full = chat.length > 0 && (error.code === "context_length_exceeded" || error.status === 413);
    if (replying.signal.aborted) reply.end({ note: "Stopped" });
    else reply.end({ note: full ? "This chat has no room left for that message." : error.message, failed: true, full });
  }
  if (reply.started) chat.push(question, { role: "assistant", content: reply.answer.text });
  else if (chat === messages) {
    // An unanswered question returns to the message box, so that an overlong one does not fail every later request.
    asked.remove();
    reply.element.classList.add("unanswered");
    $("message").value = [text, $("message").value].filter(Boolean).join("\n\n");
    files.forEach(attach);
  }
  replying = null;
  put("send", "Send");
}

// Whatever waits in the message box stays, so a message that did not fit can open the new chat.
function newChat() {
  replying?.abort();
  messages = [];
  log.replaceChildren();
  $("message").focus();
  listAdapters();
}

async function listAdapters() {
  const listing = await request("v1/models").then((response) => response.json()).catch(console.warn);
  if (!listing) return;
  const chosen = $("adapter").value;
  const names = listing.data.filter((model) => model.parent).map((model) => model.id);
  // A chosen adapter stays listed after it is unloaded, so that the base model never answers in its place unnoticed.
  if (chosen && !names.includes(chosen)) names.push(chosen);
  $("adapter").replaceChildren(new Option("Base model", ""), ...names.map((name) => new Option(name, name)));
  $("adapter").value = chosen;
  $("adapter").hidden = !names.length;
}
// An adapter may have been loaded from another window.
window.onfocus = () => $("main").hidden || listAdapters();

$("ask").onsubmit = async (event) => {
  event.preventDefault();
  $("message").focus();
  if (replying) return replying.abort();
  const files = [...attachments];
  await checks;
  // The message waits if one of its files was refused or removed meanwhile, or if it has been sent already.
  if (replying || !files.every((file) => attachments.has(file))) return;
  // Blank lines are dropped at both ends, but the first line keeps its indent.
  const text = $("message").value.trimEnd().replace(/^\s*\n/, "");
  if (!text && !files.length) return;
  $("message").value = "";
  $("refusals").replaceChildren();
  files.forEach(detach);
  ask(text, files);
};
// Send turns into Stop, so a double click would cancel itself. Some phones do not count taps, so time is checked too.
let clicked = -Infinity;
$("send").onclick = (event) => {
  if (event.detail > 1 || event.timeStamp - clicked < DOUBLE_CLICK_MS) event.preventDefault();
  else clicked = event.timeStamp;
};

// Enter and Escape belong to the input method while it composes. Safari marks its last key only by this key code.
const composing = (event) => event.isComposing || event.keyCode === 229;
$("message").onkeydown = (event) => {
  // A touch keyboard has no Shift+Enter, so there Enter starts a new line.
  if (event.key !== "Enter" || event.shiftKey || composing(event) || matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  if (!replying) $("ask").requestSubmit();
};
document.onkeydown = (event) => {
  if (event.key === "Escape" && !composing(event)) replying?.abort();
};
$("clear").onclick = () => {
  attachments.forEach(detach);
  $("refusals").replaceChildren();
  newChat();
};
