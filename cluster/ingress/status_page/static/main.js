// Polls /cluster, one request at a time, and hands each answer to the parts of the page.

import { Refusal, request } from "./api.js";
import { byId } from "./dom.js";
import { refreshAges, showFailures } from "./failures.js";
import { showHeader, showLocked, showSilence } from "./header.js";
import { History } from "./history.js";
import { askForKey, dropKey, hasUnprovenKey, noteKeyAccepted, onNewKey } from "./key.js";
import { chosenOf, modelsOf, onChoice, showModels } from "./models.js";
import { showPools } from "./pools.js";
import { showRollout } from "./rollout.js";
import { recall, remember } from "./storage.js";
import { showTraffic } from "./traffic.js";
import { resetTryIt, showTryIt } from "./try_it.js";
import { forgetUsage, refreshUsage } from "./usage.js";

const POLL_MS = 1000;
const HIDDEN_POLL_MS = 5000;
const PATIENCE_MS = 5000;

const main = document.querySelector("main");
let histories = recallPlots(); // by model
let cluster = null;
let lastShown = null;
let round = new AbortController(); // a poll and the rest after it

function take(answer) {
  const now = Date.now();
  const models = modelsOf(answer);
  const failures = answer.failures.map((each) => ({ ...each, localTime: now - each.seconds_ago * 1000 }));
  const earlier = histories;
  histories = new Map();
  for (const model of models) {
    const [name, server] = [model.served_model_name, model.started_at];
    const history = earlier.get(name)?.server === server ? earlier.get(name) : new History({ server });
    history.add(model, now);
    histories.set(name, history);
    model.samples = history.samples;
  }
  cluster = { ...answer, models, failures };
  noteKeyAccepted();
  show();
  refreshUsage();
  lastShown = now;
  main.hidden = false;
  main.classList.remove("stale");
}

function show() {
  // A tenant is told nothing of the load, which is every tenant's.
  for (const id of ["traffic", "replicas", "trouble", "metrics"]) byId(id).hidden = Boolean(cluster.tenant);
  main.classList.toggle("own", Boolean(cluster.tenant));
  showHeader(cluster, chosenOf(cluster.models));
  showRollout(cluster.rollout);
  showFailures(cluster.failures, cluster.replicas);
  showChosen();
}

function showChosen() {
  const model = chosenOf(cluster.models);
  const failures = cluster.failures.filter((each) => !each.model || each.model === model.served_model_name);
  showModels(cluster.models, model);
  showTraffic(model.samples, failures, model.task);
  showPools(model);
  showTryIt(model);
}

function forgetServer() {
  [histories, cluster, lastShown] = [new Map(), null, null];
  remember("plots", null);
  showRollout(null);
  resetTryIt();
  forgetUsage();
}

// Those of every model would not fit the browser's storage.
function rememberPlots() {
  const name = cluster && chosenOf(cluster.models).served_model_name;
  if (name) remember("plots", JSON.stringify([[name, histories.get(name)]]));
}

function recallPlots() {
  const kept = JSON.parse(recall("plots"));
  return new Map(Array.isArray(kept) ? kept.map(([name, history]) => [name, new History(history)]) : []);
}

function lock(complaint = "") {
  forgetServer();
  main.hidden = true;
  showLocked();
  askForKey(complaint);
}

function showTrouble(error) {
  const lost = { TimeoutError: `nothing within ${PATIENCE_MS / 1000} s`, SyntaxError: "what came is not JSON" };
  showSilence(error instanceof Refusal ? error.message : (lost[error.name] ?? "no connection"), lastShown);
  for (const history of histories.values()) history.addGap();
  refreshAges();
  main.classList.add("stale");
}

// Gives the `answer` or an `error`.
async function ask(signal, options) {
  try {
    const response = await request("cluster", AbortSignal.any([signal, AbortSignal.timeout(PATIENCE_MS)]), options);
    return { answer: await response.json() };
  } catch (error) {
    return { error };
  }
}

// A key can be too long for a proxy, or unfit for a header. The server then answers only without it.
async function askWithNewKey(signal) {
  const first = await ask(signal);
  if (!first.error || first.error.status === 401) return first;
  const keyless = await ask(signal, { headers: {} });
  if (keyless.error && keyless.error.status !== 401) return keyless;
  if (keyless.answer && !signal.aborted) dropKey();
  return { ...(await ask(signal)), isUp: true }; // Once more, since it may have just come back.
}

async function poll(signal) {
  const { answer, error, isUp } = await (hasUnprovenKey() ? askWithNewKey : ask)(signal);
  if (signal.aborted) return;
  if (!error) take(answer);
  else if (error.status === 401) lock("The server refused that key.");
  else if (isUp) lock("That key did not reach the server. It may be too long.");
  else showTrouble(error);
}

function rest(signal) {
  return new Promise((resolve) => {
    signal.addEventListener("abort", resolve);
    setTimeout(resolve, signal.aborted ? 0 : document.hidden ? HIDDEN_POLL_MS : POLL_MS);
  });
}

onNewKey(() => round.abort());
onChoice(() => (main.classList.contains("stale") ? showChosen() : show())); // The banner of an outage stays.
byId("forget-key").addEventListener("click", () => {
  round.abort();
  lock();
});
document.addEventListener("visibilitychange", () => document.hidden || round.abort());
addEventListener("pagehide", rememberPlots);

for (; ; round = new AbortController()) {
  // An answer that can't be shown, as from a newer server, must not look like a calm cluster.
  await poll(round.signal).catch((error) => {
    reportError(error);
    showTrouble(new Refusal(0, "this page can't read what it says, and may need a reload"));
  });
  await rest(round.signal);
}
