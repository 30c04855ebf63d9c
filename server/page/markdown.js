// Shows Markdown while it streams in. The server renders it, and markdown.py explains the exchange.

const RENDER_PAUSE_MS = 50;

class MarkdownView {
  text = "";
  // The blocks that more text can still change come from `#rest`. Each is kept as its HTML and its element.
  #rest = "";
  #open = [];
  #rendering = false;
  // If rendering fails, this element shows `#rest` as plain text from then on.
  #plain = null;

  constructor(className) {
    this.element = element("div", `markdown ${className}`);
  }

  append(text) {
    this.text += text;
    this.#rest += text;
    if (this.#plain) this.#plain.append(text);
    else if (!this.#rendering) this.#catchUp();
  }

  async #catchUp() {
    this.#rendering = true;
    try {
      for (let rendered = 0; rendered < this.text.length; ) {
        rendered = this.text.length;
        const began = performance.now();
        await this.#render();
        // The longer the server takes, the less often it is asked.
        await new Promise((resume) => setTimeout(resume, Math.max(RENDER_PAUSE_MS, performance.now() - began)));
      }
    } catch (error) {
      console.warn(error);
      for (const { block } of this.#open) block.remove();
      this.#plain = this.element.appendChild(element("div", "plain", this.#rest));
    }
    this.#rendering = false;
  }

  async #render() {
    const body = this.#rest;
    const options = { method: "POST", type: "text/markdown", body, signal: AbortSignal.timeout(TIMEOUT_MS) };
    const { blocks, final, rest } = await (await request("live/markdown", options)).json();
    // An unchanged block keeps its element, and so its selection and its scroll position.
    let same = 0;
    while (same < blocks.length && blocks[same] === this.#open[same]?.html) same++;
    for (const { block } of this.#open.splice(same)) block.remove();
    for (const html of blocks.slice(same)) this.#open.push({ html, block: this.element.appendChild(toBlock(html)) });
    this.#open.splice(0, final);
    this.#rest = rest + this.#rest.slice(body.length);
  }
}

function toBlock(html) {
  const block = Object.assign(element("div", "block"), { innerHTML: html });
  for (const pre of block.querySelectorAll("pre")) {
    // The last newline is left out, so that a command pasted into a terminal does not run at once.
    pre.append(copyButton("Copy this code", pre.textContent.replace(/\n$/, "")));
  }
  return block;
}
