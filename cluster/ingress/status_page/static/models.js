// The table of a server's models, and the choice of the one that the rest of the page shows.

import { KeyedList, byId, element, fromTemplate, setText } from "./dom.js";
import { CONDITIONS, amount, joined } from "./format.js";
import { recall, remember } from "./storage.js";

const WORRIES = Object.keys(CONDITIONS);

const rows = new KeyedList(byId("model-rows"), makeRow);
const counts = new KeyedList(byId("model-counts"), () => {
  const node = element("span", "state");
  return { node, update: ([condition, count]) => showCondition(node, condition, `${count} ${wordsFor(condition)}`) };
});
let [wanted, listener] = [recall("model"), null];

const nameOf = (model) => model.served_model_name;
const wordsFor = (condition) => CONDITIONS[condition][0].toLowerCase();

// Each has its own replicas, in the shape that /cluster has for a server with one.
export function modelsOf(cluster) {
  const models = "model" in cluster ? [cluster] : cluster.models;
  const isOwn = (replica, model) => model === cluster || replica.model === nameOf(model);
  return models.map((model) => {
    const replicas = cluster.replicas.filter((replica) => isOwn(replica, model));
    for (const replica of replicas) {
      replica.isOld = model.old_pools.some(({ revision }) => revision === replica.revision);
      replica.isBehind = replica.state === "ready" && !replica.isOld && replica.weights_version < model.weights_version;
    }
    return { ...model, replicas };
  });
}

export const chosenOf = (models) => models.find((model) => nameOf(model) === wanted) ?? models[0];

export function onChoice(callback) {
  listener = callback;
}

export function choose(name) {
  remember("model", (wanted = name));
  listener();
}

export function showModels(models, chosen) {
  byId("models").hidden = models.length < 2;
  if (models.length < 2) return rows.update([], nameOf);
  const words = byId("model-filter").value.toLowerCase().split(/\s+/);
  const found = models.filter((model) => matches(model, words));
  found.sort((a, b) => worry(a) - worry(b));
  rows.update(found.map((model) => ({ ...model, isChosen: model === chosen })), nameOf);
  byId("no-models").hidden = found.length > 0;
  const tally = WORRIES.map((kind) => [kind, models.filter(({ condition }) => condition === kind).length]);
  counts.update(tally.filter(([, count]) => count), ([condition]) => condition);
  if (byId("chosen").textContent !== nameOf(chosen)) scrollToRow(rows.views.get(nameOf(chosen))?.node);
  setText(byId("chosen"), nameOf(chosen));
  setText(byId("chosen-facts"), joined(
    chosen.model !== nameOf(chosen) && chosen.model,
    chosen.revision && `revision ${chosen.revision}`,
    chosen.weights_version && `weights version ${chosen.weights_version}`,
  ));
}

// Models keep the config's order while they come and go with their load.
const worry = ({ condition }) => Math.min(WORRIES.indexOf(condition), WORRIES.indexOf("starting"));

// Within the table alone. It waits for a frame, since the page may still be hidden.
function scrollToRow(row) {
  requestAnimationFrame(() => {
    if (!row?.isConnected) return;
    const [own, table] = [row, row.parentNode].map((node) => node.getBoundingClientRect());
    row.parentNode.scrollTop += Math.min(own.top - table.top, 0) + Math.max(own.bottom - table.bottom, 0);
  });
}

function matches(model, words) {
  const text = [nameOf(model), model.model, model.task, wordsFor(model.condition)].join(" ").toLowerCase();
  return words.every((word) => text.includes(word));
}

function showCondition(node, condition, text) {
  node.dataset.tone = CONDITIONS[condition][1];
  setText(node, text);
}

function makeRow(name) {
  const node = fromTemplate("model");
  const [radio, part] = [node.querySelector("input"), (kind) => node.querySelector(`.${kind}`)];
  setText(part("text"), name);
  radio.addEventListener("change", () => choose(name));
  function update(model) {
    const { running, requests } = model.samples.findLast(({ isGap }) => !isGap);
    radio.checked = model.isChosen;
    showCondition(part("state"), model.condition, wordsFor(model.condition));
    setText(part("task"), model.task ?? "");
    setText(part("ready"), model.ready_replicas);
    setText(part("running"), running);
    setText(part("rate"), requests == null ? "–" : amount(requests));
  }
  return { node, update };
}

byId("model-filter").addEventListener("input", () => listener());
