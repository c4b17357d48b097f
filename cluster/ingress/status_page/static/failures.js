// The list of recent failures.

import { KeyedList, byId, fromTemplate, setText } from "./dom.js";
import { ago } from "./format.js";
import { reveal } from "./pools.js";

const list = new KeyedList(byId("failures"), () => {
  const node = fromTemplate("failure");
  const [button, when, why] = node.children;
  function update({ model, replica, localTime, cause, hasRow }) {
    button.onclick = () => reveal(replica, model);
    setText(button, model ? `${model}: ${replica}` : replica);
    button.disabled = !hasRow;
    setText(when, ago(localTime));
    when.title = new Date(localTime).toLocaleString();
    setText(why, cause);
  }
  return { node, update };
});
let shown = [];

export function showFailures(failures, replicas) {
  const ids = new Set(replicas.map(({ id }) => id));
  shown = failures.map((each) => ({ ...each, hasRow: ids.has(each.replica) }));
  refreshAges();
  byId("failures").hidden = !failures.length;
  byId("no-failures").hidden = failures.length > 0;
}

export function refreshAges() {
  list.update(shown, ({ replica, time }) => `${replica} ${time}`);
}
