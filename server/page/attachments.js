// Holds the files of the next message. The page knows no file types: it asks the server about each file at once.

const MAX_FILE_BYTES = 32 * 2 ** 20;
// Each attachment has its `name`, its data `url` once it is read, its `chip` on the page and an AbortController.
const attachments = new Set();
// Files are checked one at a time, so that uploads leave the browser's few connections free for the rest of the page.
let checks = Promise.resolve();

const filePart = ({ name, url }) => ({ type: "file", file: { filename: name, file_data: url } });

function attach(attachment) {
  const remove = button("remove", "×", () => {
    detach(attachment);
    $("message").focus();
  });
  remove.ariaLabel = remove.title = `Remove ${attachment.name}`;
  attachment.chip.append(remove);
  attachments.add(attachment);
  $("attachments").append(attachment.chip);
}

// The chip can go on to the chat's log, where it cannot be removed.
function detach(attachment) {
  attachments.delete(attachment);
  attachment.controller.abort();
  attachment.chip.querySelector(".remove")?.remove();
  attachment.chip.remove();
}

function attachFiles(files) {
  $("refusals").replaceChildren();
  for (const file of files) {
    if (file.size > MAX_FILE_BYTES) {
      refuse(file.name, `it is over the limit of ${size(MAX_FILE_BYTES)}.`);
      continue;
    }
    const attachment = { name: file.name, chip: element("div", "chip"), controller: new AbortController() };
    attachment.chip.append(element("span", "name", file.name), element("span", "quiet", "checking…"));
    attach(attachment);
    checks = checks.then(async () => {
      const reason = await check(attachment, file);
      if (!reason || !attachments.has(attachment)) return;
      detach(attachment);
      refuse(file.name, reason);
    });
  }
  $("message").focus();
}

function refuse(name, reason) {
  $("refusals").append(element("p", "error", `${name} was not attached: ${reason}`));
}

// Reads the file into the attachment. Returns the reason if the file cannot be used.
async function check(attachment, file) {
  const reader = new FileReader();
  await new Promise((onloadend) => Object.assign(reader, { onloadend }).readAsDataURL(file));
  if (reader.error) return "the browser could not read it. A folder cannot be attached.";
  attachment.url = reader.result;
  const note = attachment.chip.querySelector(".quiet");
  try {
    const messages = [{ role: "user", content: [filePart(attachment)] }];
    const { count, max_model_len } = await (await post("tokenize", { messages }, attachment.controller.signal)).json();
    if (count >= max_model_len) {
      return `a message with it takes ${number(count)} tokens, and the context holds ${number(max_model_len)}.`;
    }
    note.remove();
  } catch (error) {
    // The page names the file, so the server's words for its place in the request are left out.
    if (error.status === 400) return error.message.replace(/^In messages\[0\], .*? since /, "");
    if (error.status === 413) return `it is sent in base64, which adds a third to its size. ${error.message}`;
    // The fault is not the file's, and the server checks it again with the message.
    note.textContent = "not checked";
  }
  // A format that the browser cannot show never loads, and so has only its name.
  const preview = Object.assign(new Image(), { alt: "", onload: () => attachment.chip.prepend(preview) });
  if (file.type.startsWith("image/")) preview.src = attachment.url;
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
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  attachFiles(files);
};
for (const name of ["dragover", "drop"]) {
  document.addEventListener(name, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    if (name === "drop") attachFiles(event.dataTransfer.files);
  });
}
