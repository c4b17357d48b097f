// The latest roll-out: what it changes, how far it is, and why it was undone or refused.

import { KeyedList, byId, element, setText } from "./dom.js";

const panel = byId("rollout");
const changes = new KeyedList(byId("rollout-changes"), (line) => ({ node: element("li", "", line), update() {} }));
let news = null;

export function showRollout(rollout) {
  panel.hidden = !rollout?.summary;
  if (panel.hidden) return;
  const { summary, state, progress, cause, refused } = rollout;
  const tone = cause || refused ? "bad" : state === "done" ? "good" : "warn";
  // It opens for news, and otherwise stays as its reader has left it.
  const latest = [summary, cause, refused].join();
  if (latest !== news) [news, panel.open] = [latest, tone !== "good"];
  panel.dataset.tone = tone;
  setText(byId("rollout-summary"), summary);
  setText(byId("rollout-progress"), progress);
  setText(byId("rollout-cause"), cause ?? "");
  setText(byId("rollout-refused"), refused ? `A later config was refused: ${refused}` : "");
  changes.update(rollout.changes, (line) => line);
}
