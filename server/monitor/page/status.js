// The live figures, from the status route's totals.
import { call, needsKey } from "./api.js";
import { byId, element, formatBytes, formatCount, formatRate, formatShare } from "./dom.js";
import { fromTemplate, setNotice, setText } from "./dom.js";

const POLL_MS = 1000;
const PATIENCE_MS = 10_000;
const NUM_RATES = 60; // the chart's viewBox is one less wide
const STALL_SECONDS = 30;
const PURPOSE_NAMES = new Map([["kv_cache", "KV cache"]]);

let previous = null; // the status before, to take rates against
let rates = [];
let isAsking = false;

function showState(text, isReady) {
  setText("state", text);
  byId("state").classList.toggle("ready", isReady);
  byId("status").classList.toggle("stale", !isReady);
}

function drawRates() {
  const peak = Math.max(1, ...rates);
  const first = NUM_RATES - rates.length;
  const points = rates.map((rate, index) => `${first + index},${100 - (95 * rate) / peak}`).join(" ");
  byId("rate-line").setAttribute("points", points);
  byId("rate-area").setAttribute("points", `${first},100 ${points} ${NUM_RATES - 1},100`);
}

function showThroughput(status) {
  // After a restart, or from another replica, the totals have nothing to do with those before.
  const seconds = previous?.start_time === status.start_time ? status.clock_seconds - previous.clock_seconds : 0;
  if (seconds > 0) {
    const rateOf = (total) => Math.max(0, status[total] - previous[total]) / seconds;
    rates = [...rates, rateOf("generated_tokens")].slice(-NUM_RATES);
    setText("generated-rate", formatRate(rates.at(-1)));
    setText("prompt-rate", formatRate(rateOf("prompt_tokens")));
    drawRates();
  }
  setText("running", `${status.running} of ${status.max_sequences}`);
  setText("queued", formatCount(status.queued));
  setText("context", `${formatCount(status.context_tokens_used)} of ${formatCount(status.context_tokens)}`);
  setText("cached", formatShare(status.cached_prompt_tokens, status.cached_prompt_tokens + status.prompt_tokens));
  setText("generated", formatCount(status.generated_tokens));
}

function setShare(segment, part, whole) {
  segment.style.width = `${whole > 0 ? (100 * part) / whole : 0}%`;
}

function showDrafts({ draft_type: type, draft_tokens: drafted, accepted_draft_tokens: accepted }) {
  setText("acceptance", type ? formatShare(accepted, drafted) : "Off");
  setText("drafter", type ? `of ${formatCount(drafted)} tokens, ${type}` : "no drafter is loaded");
  setShare(byId("acceptance-bar"), accepted, drafted);
}

function purposeName(purpose) {
  return PURPOSE_NAMES.get(purpose) ?? purpose[0].toUpperCase() + purpose.slice(1).replaceAll("_", " ");
}

function poolView(pool) {
  const view = fromTemplate("pool");
  const list = view.querySelector("dl");
  const uses = Object.entries(pool.used_bytes).filter(([, bytes]) => bytes > 0);
  const total = uses.reduce((sum, [, bytes]) => sum + bytes, 0);
  view.querySelector(".name").textContent = pool.name;
  view.querySelector(".total").textContent = `${formatBytes(total)} of ${formatBytes(pool.budget_bytes)}`;
  for (const [purpose, bytes] of uses) {
    const [segment, term] = [element("span"), element("dt", purposeName(purpose))];
    segment.dataset.purpose = term.dataset.purpose = purpose;
    setShare(segment, bytes, Math.max(total, pool.budget_bytes));
    view.querySelector(".bar").append(segment);
    list.append(term, element("dd", formatBytes(bytes)));
  }
  list.append(element("dt", "As the system reports"), element("dd", formatBytes(pool.measured_bytes)));
  return view;
}

function warnings(status) {
  return [
    status.cpu_fallback_cause && `The CPU is serving: ${status.cpu_fallback_cause}`,
    status.is_short_of_memory && "Other processes have taken the memory, so new requests wait.",
    status.stalled_seconds > STALL_SECONDS && `No step has ended for ${formatCount(status.stalled_seconds)} s.`,
  ].filter(Boolean);
}

function show(status) {
  showState("Ready", true);
  setText("model", status.model);
  setText("build", `Outrider ${status.version} on ${status.device}`);
  setNotice("warning", warnings(status).join("\n"));
  showThroughput(status);
  showDrafts(status);
  byId("pools").replaceChildren(...status.pools.map(poolView));
  previous = status;
}

export async function refreshStatus() {
  if (isAsking || needsKey()) return;
  isAsking = true;
  try {
    const response = await call("status", { signal: AbortSignal.timeout(PATIENCE_MS) });
    show(await response.json());
  } catch (error) {
    showState(error.status === 401 ? "Needs a key" : error.message, false);
  }
  isAsking = false;
}

export function setUpStatus() {
  refreshStatus();
  setInterval(() => document.hidden || refreshStatus(), POLL_MS);
}
