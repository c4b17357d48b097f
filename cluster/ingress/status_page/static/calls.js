// The requests of the try-it box. Each writes its answer into `output`, and returns a line about it.

import { Refusal, events, request } from "./api.js";
import { element } from "./dom.js";
import { amount, counted, duration, joined } from "./format.js";

const NUMBERS_SHOWN = 24;
const LABELS_SHOWN = 5;
const ENDINGS = { stop: "", length: "cut off at the limit", repetition: "cut off for repeating itself" };

const secondsSince = (time) => (performance.now() - time) / 1000;

export async function generate({ model, fields, output, signal }) {
  const { mode, prompt, tokens, temperature } = fields;
  const options = { model, max_tokens: Number(tokens.value), stream: true, stream_options: { include_usage: true } };
  if (temperature.value) options.temperature = Number(temperature.value);
  const messages = [{ role: "user", content: prompt.value }];
  let [remark, response, start] = ["", null, performance.now()];
  if (mode.value === "chat") {
    try {
      response = await request("v1/chat/completions", signal, { body: { ...options, messages } });
    } catch (error) {
      if (!(error instanceof Refusal && /provide a chat template/i.test(error.message))) throw error;
      mode.value = "completion";
      [remark, start] = ["This model has no chat template, so it continued your text", performance.now()];
    }
  }
  response ??= await request("v1/completions", signal, { body: { ...options, prompt: prompt.value } });
  return joined(remark, await stream(response, output, start));
}

async function stream(response, output, start) {
  const [reasoning, text] = [new Text(), new Text()];
  output.append(element("div", "reasoning", reasoning), text);
  let first, finish, tokens;
  for await (const { choices: [choice], usage } of events(response)) {
    tokens = usage?.completion_tokens ?? tokens;
    finish = choice?.finish_reason ?? finish;
    const [thought, said] = [choice?.delta?.reasoning ?? "", choice?.delta?.content ?? choice?.text ?? ""];
    if (!thought && !said) continue;
    first ??= secondsSince(start);
    const follows = output.scrollTop + output.clientHeight > output.scrollHeight - 8;
    reasoning.appendData(thought);
    text.appendData(said);
    if (follows) output.scrollTop = output.scrollHeight;
  }
  if (finish === "abort") throw new Refusal(0, "The server aborted this answer before its end.");
  return joined(
    tokens != null && counted(tokens, "token"),
    first && `first after ${duration(first)}`,
    first && tokens > 1 && `${amount((tokens - 1) / (secondsSince(start) - first))} tokens/s`,
    ENDINGS[finish] ?? `ended with ${finish ? `the reason "${finish}"` : "no reason"}`,
  );
}

export async function embed({ model, fields, output, signal }) {
  const start = performance.now();
  const response = await request("v1/embeddings", signal, { body: { model, input: fields.prompt.value } });
  const { data: [{ embedding }], usage } = await response.json();
  const numbers = embedding.slice(0, NUMBERS_SHOWN).map((value) => value.toFixed(4));
  if (embedding.length > NUMBERS_SHOWN) numbers.push("…");
  output.append(element("code", "", `[${numbers.join(", ")}]`));
  return joined(
    counted(embedding.length, "dimension"),
    `norm ${Math.hypot(...embedding).toFixed(3)}`,
    counted(usage.prompt_tokens, "token"),
    duration(secondsSince(start)),
  );
}

export async function score({ model, fields, output, signal }) {
  const start = performance.now();
  const documents = fields.documents.value.split("\n").filter((line) => line.trim());
  const response = await request("v1/rerank", signal, { body: { model, query: fields.prompt.value, documents } });
  const { results } = await response.json();
  for (const { index, relevance_score: relevance } of results) {
    output.append(element("p", "ranked", element("code", "", relevance.toFixed(4)), documents[index]));
  }
  return joined(counted(results.length, "document"), duration(secondsSince(start)));
}

// The answer names only the likeliest label, so the others go by their numbers.
export async function classify({ model, fields, output, signal }) {
  const start = performance.now();
  const response = await request("classify", signal, { body: { model, input: fields.prompt.value } });
  const { data: [{ label, probs }] } = await response.json();
  const ranked = [...probs.entries()].sort(([, a], [, b]) => b - a).slice(0, LABELS_SHOWN);
  for (const [rank, [index, share]] of ranked.entries()) {
    output.append(element("p", "ranked", element("code", "", share.toFixed(4)), (!rank && label) || `label ${index}`));
  }
  return joined(counted(probs.length, "label"), duration(secondsSince(start)));
}
