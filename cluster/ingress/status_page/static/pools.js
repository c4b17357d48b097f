// Each pool's replicas: a map of them all, and rows for those that matter most.

import { KeyedList, byId, element, fromTemplate, isInUse, setText } from "./dom.js";
import { joined, percent } from "./format.js";
import { choose } from "./models.js";
import { ReplicaRow, STATES, progressOf, remarkOn, stagesOf, stateOf } from "./replica.js";

const SMALL_POOL = 8; // which is listed whole, and has no map
const [FEWEST_ROWS, MOST_ROWS] = [4, 12]; // of a larger one, so that the next pool is not pushed out of sight
const TITLES = { both: "Pool", prefill: "Prefill pool", decode: "Decode pool" };
const NAMES = new Intl.Collator("en", { numeric: true });

const byName = (a, b) => NAMES.compare(a.id, b.id);
const byWorry = (a, b) =>
  STATES.indexOf(stateOf(a)) - STATES.indexOf(stateOf(b)) || !remarkOn(a) - !remarkOn(b) || byName(a, b);
const idOf = (replica) => replica.id;

function matches(replica, words) {
  const hosts = stagesOf(replica).flatMap((stage) => stage.hosts.map((host) => host.node));
  const said = [replica.id, replica.role, stateOf(replica), remarkOn(replica), progressOf(replica), ...hosts];
  const text = said.join(" ").toLowerCase();
  return words.every((word) => text.includes(word));
}

function layoutOf({ least, most, tpu, pp, tp, dp, isOld }) {
  if (!pp) return "of a revision that this ingress has yet to load";
  const scale = least === most ? `needs ${least}` : `scales from ${least} to ${most}`;
  return joined(isOld ? "on its way out" : scale, tpu, `pp ${pp}`, `tp ${tp}`, `dp ${dp}`);
}

// In a roll-out, each revision has pools of its own, whose roles need not be those of the others.
function poolsOf({ pools, old_pools: old, revision, replicas }) {
  const groups = [
    ...pools.map((pool) => ({ ...pool, revision: old.length ? revision : null })),
    ...old.map((pool) => ({ ...pool, isOld: true })),
    ...Object.keys(TITLES).map((role) => ({ role })),
  ].map((pool) => ({ pool, replicas: [] }));
  for (const replica of replicas) {
    const fits = ({ pool }) => (replica.isOld ? pool.revision === replica.revision : replica.revision && !pool.isOld);
    const ofRole = groups.filter(({ pool }) => pool.role === replica.role);
    (ofRole.find(fits) ?? ofRole.at(-1)).replicas.push(replica);
  }
  return groups.filter((group, index) => index < pools.length || group.replicas.length);
}

class PoolCard {
  node = fromTemplate("pool");
  rows = new KeyedList(this.#part(".rows"), () => new ReplicaRow());
  #cells = new KeyedList(this.#part(".map"), makeCell);
  #counts = new KeyedList(this.#part(".counts"), makeCount);
  #showsAll = false;

  constructor() {
    this.#part(".more").addEventListener("click", () => {
      this.#showsAll = !this.#showsAll;
      draw();
    });
  }

  update({ pool, replicas, words, revealed }) {
    setText(this.#part("h3"), joined(TITLES[pool.role], pool.revision && `revision ${pool.revision}`));
    setText(this.#part(".layout"), layoutOf(pool));
    const counts = STATES.map((state) => [state, replicas.filter((each) => stateOf(each) === state).length]);
    this.#counts.update(counts.filter(([, count]) => count), ([state]) => state);
    this.#cells.update(replicas.length > SMALL_POOL ? replicas.toSorted(byName) : [], idOf);

    const found = replicas.filter((replica) => matches(replica, words)).sort(byWorry);
    const unwell = found.filter((replica) => replica.state !== "ready" || remarkOn(replica)).length;
    const limit = found.length > SMALL_POOL ? Math.min(Math.max(unwell, FEWEST_ROWS), MOST_ROWS) : SMALL_POOL;
    const isWanted = ({ id }, rank) => this.#showsAll || rank < limit || id === revealed || this.#isHeld(id);
    this.rows.update(found.filter(isWanted), idOf);
    this.#part(".columns").hidden = !found.length;
    setText(this.#part(".empty"), found.length ? "" : replicas.length ? "No replica matches." : "It has no replicas.");
    this.#part(".more").hidden = found.length <= limit;
    setText(this.#part(".more"), this.#showsAll ? "Show fewer" : `Show all ${found.length}`);
  }

  // A row that someone is reading stays, even when its replica has recovered.
  #isHeld(id) {
    const node = this.rows.views.get(id)?.node;
    return Boolean(node) && (node.open || isInUse(node));
  }

  #part(selector) {
    return this.node.querySelector(selector);
  }
}

function makeCount(state) {
  const node = element("span", "state");
  node.dataset.state = state;
  return { node, update: ([, count]) => setText(node, `${count} ${state}`) };
}

// A shortcut for the pointer. A keyboard has the filter, and not 200 tab stops.
function makeCell(id) {
  const node = element("span", "cell");
  node.addEventListener("click", () => reveal(id));
  function update(replica) {
    node.dataset.state = stateOf(replica);
    node.style.setProperty("--kv", replica.kv_usage);
    node.title = joined(id, stateOf(replica), remarkOn(replica) || progressOf(replica) || `KV ${percent(replica.kv_usage)}`);
  }
  return { node, update };
}

const cards = new KeyedList(byId("pools"), () => new PoolCard());
let model = null;

export function showPools(latest) {
  model = latest;
  draw();
}

export function reveal(id, modelName) {
  if (modelName) choose(modelName);
  byId("filter").value = "";
  draw(id);
  for (const card of cards.views.values()) {
    const node = card.rows.views.get(id)?.node;
    if (!node) continue;
    node.open = true;
    node.querySelector("summary").focus();
  }
}

function draw(revealed = null) {
  const words = byId("filter").value.toLowerCase().split(/\s+/);
  const items = poolsOf(model).map((group) => ({ ...group, words, revealed }));
  const keyOf = ({ pool }) => [model.served_model_name, pool.role, pool.isOld ? pool.revision : Boolean(pool.pp)].join();
  cards.update(items, keyOf);
}

byId("filter").addEventListener("input", () => draw());
