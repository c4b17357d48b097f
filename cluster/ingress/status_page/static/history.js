// What the page remembers of a model between polls: a sample for each.

import { Rates } from "./rates.js";
import { isServing } from "./replica.js";

const KEPT_MS = 15 * 60_000;
const MOST_SAMPLES = 1000;

const sum = (values) => values.reduce((total, value) => total + value, 0);
const mean = (total, count) => (count ? total / count : null);

export class History {
  #rates = new Rates();

  // It takes what an earlier visit has left, as JSON gives it.
  constructor({ server, samples = [] } = {}) {
    Object.assign(this, { server, samples });
    this.addGap();
  }

  add(model, time) {
    const { perSecond, queued } = this.#rates.measure(model.ingresses, time);
    const serving = model.replicas.filter(isServing);
    const kv = serving.map((replica) => replica.kv_usage);
    this.#push({
      time,
      requests: perSecond?.requests,
      sequences: perSecond?.sequences,
      output: perSecond?.output_tokens,
      prompt: perSecond?.prompt_tokens,
      firstToken: mean(perSecond?.first_output_seconds, perSecond?.first_outputs),
      laterToken: mean(perSecond?.later_token_seconds, perSecond?.later_tokens),
      running: sum(serving.map((replica) => replica.running)),
      waiting: sum(serving.map((replica) => replica.waiting)),
      queued,
      kvMean: mean(sum(kv), kv.length),
      kvMost: kv.length ? Math.max(...kv) : null,
    });
  }

  // The plots' lines break here. Their time stands still, so that what led up to an outage stays in view.
  addGap() {
    const last = this.samples.at(-1);
    if (last && !last.isGap) this.#push({ time: last.time, isGap: true });
  }

  #push(sample) {
    this.samples.push(sample);
    while (this.samples.length > MOST_SAMPLES || sample.time - this.samples[0].time > KEPT_MS) this.samples.shift();
  }
}
