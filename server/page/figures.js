// Draws the engine's figures from the readings of /live.

// A rate spans this many readings, since one step on a CPU can outlast a poll.
const WINDOW = 4;
const TRACE = 61;
const CELLS = 12 * 50;
let readings = [];
const history = [];

function draw(now) {
  const { info, stats } = now;
  // A new engine or server counts from zero again, and each replica counts for itself.
  const last = readings.at(-1) ?? now;
  if (stats.steps < last.stats.steps || now.replica !== last.replica) readings = [];
  readings = [...readings.slice(-WINDOW), now];
  const seconds = now.time - readings[0].time;
  const rate = (read) => (seconds > 0 ? Math.max(0, read(now) - read(readings[0])) / seconds : 0);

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
