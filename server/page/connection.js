// Polls the server, shows its status, and asks for the API key if it needs one.

let timer;

async function poll() {
  let status = "no answer";
  try {
    const reading = await (await request("live", { signal: AbortSignal.timeout(TIMEOUT_MS) })).json();
    draw(reading);
    status = reading.status;
    if ($("main").hidden) unlock();
  } catch (error) {
    if (error.status === 401) return lock();
    console.warn(error);
    put("key-note", error.message);
  }
  // A server that has just come up may serve other adapters than before.
  if (status === "live" && $("status").textContent !== "live") listAdapters();
  showStatus(status);
  clearTimeout(timer);
  timer = setTimeout(poll, 1000);
}

function showStatus(status) {
  // A screen reader announces every write, even of the same text.
  if ($("status").textContent !== status) put("status", status);
  $("status").classList.toggle("live", status === "live");
  document.body.classList.toggle("stale", status !== "live");
}

function lock() {
  clearTimeout(timer);
  put("key-note", sessionStorage.getItem("key") ? "The server refused that key." : "The key stays in this tab.");
  sessionStorage.removeItem("key");
  showStatus("locked");
  $("main").hidden = true;
  $("unlock").hidden = false;
  $("key").focus();
}

function unlock() {
  $("unlock").hidden = true;
  $("main").hidden = false;
  $("message").focus();
}

$("unlock").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", $("key").value.trim());
  $("key").value = "";
  put("key-note", "Checking the key…");
  poll();
};

poll();
