// The try-it box's form.

import { Refusal } from "./api.js";
import { classify, embed, generate, score } from "./calls.js";
import { byId, element, setText } from "./dom.js";

const TASKS = {
  generate: { call: generate, label: "Prompt" },
  embed: { call: embed, label: "Text to embed" },
  score: { call: score, label: "Query" },
  classify: { call: classify, label: "Text to classify" },
};

const form = byId("try-form");
const [output, note, problem] = [byId("answer"), byId("try-note"), byId("try-error")];
let model = null;
let running = null;

export function showTryIt(latest) {
  if (latest.served_model_name !== model?.served_model_name || latest.started_at !== model.started_at) resetTryIt();
  model = latest;
  byId("try").hidden = !model.task;
  if (!model.task) return; // The ingress has no front end for it.
  setText(byId("prompt-label"), TASKS[model.task].label);
  for (const part of byId("try").querySelectorAll("[data-task]")) {
    part.hidden = part.disabled = part.dataset.task !== model.task; // A disabled field is not required.
  }
  if (running) showWaiting();
}

// An answer mustn't stay under the name of another model.
export function resetTryIt() {
  running?.abort();
  setRunning(null);
  output.replaceChildren();
  setText(note, "");
  setText(problem, "");
}

function showWaiting() {
  setText(note, model.paused === "keep" ? "The server is paused…" : "Answering…");
}

// Stop is a button of its own, so that a second click or Enter never ends what the first began.
function setRunning(controller) {
  running = controller;
  if (document.activeElement === byId("stop")) byId("send").focus();
  byId("stop").hidden = !running;
  byId("send").ariaDisabled = Boolean(running);
}

async function send() {
  resetTryIt();
  const own = new AbortController();
  setRunning(own);
  showWaiting();
  const call = { model: model.served_model_name, fields: form.elements, output, signal: own.signal };
  const { summary, error } = await TASKS[model.task].call(call).then(
    (summary) => ({ summary }),
    (error) => ({ error }),
  );
  if (running !== own) return;
  setRunning(null);
  setText(note, summary ?? (own.signal.aborted ? "Stopped" : ""));
  if (error && output.textContent) output.append(element("span", "unfinished", " [unfinished]"));
  if (error instanceof Refusal) setText(problem, error.message);
  else if (error && !own.signal.aborted) setText(problem, `The request failed: ${error.message}`);
}

byId("stop").addEventListener("click", () => running.abort());
form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (!running) send();
});
form.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
  if (event.key === "Escape") running?.abort();
});
