// The top of the page: what is served, and how the server says that it is doing.

import { KeyedList, byId, element, setText } from "./dom.js";
import { CONDITIONS, clock, counted, joined } from "./format.js";
import { choose } from "./models.js";
import { reveal } from "./pools.js";
import { stateOf } from "./replica.js";

const keyOf = ({ model, replica, text }) => `${model} ${replica ?? text}`;

const reasons = new KeyedList(byId("banner"), () => {
  const [name, button, words] = [element("button", "link"), element("button", "link id"), element("span")];
  const colon = new Text();
  let shown;
  name.addEventListener("click", () => choose(shown.model));
  button.addEventListener("click", () => reveal(shown.replica, shown.model));
  function update(reason) {
    const { model, replica, text } = (shown = reason);
    [name.hidden, button.hidden] = [!model, !replica];
    setText(name, model ?? "");
    setText(colon, model ? ": " : "");
    setText(button, replica ?? "");
    setText(words, replica ? ` ${text}` : text);
  }
  return { node: element("p", "", name, colon, button, words), update };
});

function show(health, tone, why) {
  setText(byId("health"), health);
  reasons.update(why, keyOf);
  byId("banner").hidden = !why.length;
  byId("health").dataset.tone = tone;
  byId("banner").dataset.tone = tone === "good" ? "calm" : tone; // A healthy server may have an idle model.
  document.title = joined(health, byId("model").textContent);
}

// The server names only a few of its models, so the reasons of the chosen one are added.
export function showHeader(cluster, chosen) {
  const isSum = cluster.models.length > 1;
  const ready = cluster.replicas.filter((replica) => stateOf(replica) === "ready");
  setText(byId("model"), isSum ? `${cluster.models.length} models` : cluster.served_model_name);
  setText(byId("facts"), cluster.tenant ? `tenant ${cluster.tenant}` : joined(
    cluster.model !== cluster.served_model_name && cluster.model,
    `${counted(ready.length, "replica")} ready`,
    counted(cluster.ingresses.length, "ingress", "ingresses"),
    cluster.weights_version && `weights version ${cluster.weights_version}`,
  ));
  const why = isSum ? [...cluster.reasons, ...chosen.reasons] : cluster.reasons.map((each) => ({ ...each, model: null }));
  show(...CONDITIONS[cluster.condition], why);
}

export function showSilence(why, lastAnswer) {
  const age = lastAnswer ? ` What you see is from ${clock(lastAnswer)}.` : "";
  show("No answer", "bad", [{ text: `The server is not answering (${why}).${age} This page keeps trying.` }]);
}

// The server that asks for a key may not be the one that was shown.
export function showLocked() {
  setText(byId("model"), "Podline");
  setText(byId("facts"), "");
  show("Key needed", "", []);
}
