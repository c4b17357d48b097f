// Which plots there are, the time that they show, and the moment that the reader points at.

import { KeyedList, byId, setText } from "./dom.js";
import { amount, clock, duration, joined, percent } from "./format.js";
import { Plot } from "./plot.js";

const COUNT = { format: amount, least: 4 };
const TIME = { format: duration, least: 0.01 };
const PROMPTS = { title: "Prompts read", series: { prompt: "tokens/s" }, ...COUNT };
const QUEUES = { series: { running: "running", waiting: "waiting", queued: "queued" }, ...COUNT };
const GENERATING = [
  { title: "Output", series: { output: "tokens/s" }, ...COUNT },
  PROMPTS,
  { title: "Time to first token", series: { firstToken: "mean" }, ...TIME },
  { title: "Time between tokens", series: { laterToken: "mean" }, ...TIME },
  { title: "Sequences", ...QUEUES },
  { title: "KV use", series: { kvMean: "mean", kvMost: "fullest" }, format: percent, least: 0.1 },
];
const POOLING = [
  { title: "Inputs", series: { sequences: "a second" }, ...COUNT },
  PROMPTS,
  { title: "Time to result", series: { firstToken: "mean" }, ...TIME },
  { title: "Inputs under way", ...QUEUES },
];

const box = byId("plots");
const plots = new KeyedList(box, (kind) => new Plot(kind));
let shown = null;
let pointer = null; // A mouse has a `share` of the plots' width. A tap or a key picks a `time`, and stays with it.

export function showTraffic(samples, failures, task) {
  shown = { all: samples, failures, kinds: task && task !== "generate" ? POOLING : GENERATING };
  draw();
}

function period() {
  const [end, length] = [shown.all.at(-1).time, byId("span").querySelector(":checked").value * 60_000];
  return { start: end - length, end, length };
}

function draw() {
  const { all, failures, kinds } = shown;
  const { start, end, length } = period();
  // One more than fits, so that the lines reach the left edge.
  const samples = all.slice(Math.max(all.findIndex(({ time }) => time >= start) - 1, 0));
  if (pointer?.time < start) pointer = null;
  const distance = ({ time }) => Math.abs(time - (pointer.time ?? start + pointer.share * length));
  const chosen = pointer && samples.reduce((a, b) => (distance(b) < distance(a) ? b : a));
  const marks = failures.map(({ localTime }) => localTime).filter((time) => time >= start);
  const frame = { samples, start, end, chosen, marks };
  plots.update(kinds.map((kind) => ({ kind, ...frame })), ({ kind }) => kind);
  const { requests } = chosen ?? samples.at(-1);
  const rate = requests != null && `${amount(requests)} requests/s`;
  setText(byId("moment"), joined(rate, chosen && `at ${clock(chosen.time)}`));
}

function pointAt(place) {
  pointer = place;
  if (shown) draw();
}

function pick(time) {
  const { start, end } = period();
  pointAt({ time: Math.min(Math.max(time, start + 1), end) });
}

function follow(event) {
  const area = event.target.closest(".plot")?.querySelector("svg").getBoundingClientRect();
  if (!area) return pointAt(null);
  const share = (event.clientX - area.left) / area.width;
  const { start, length } = period();
  return event.pointerType === "mouse" ? pointAt({ share }) : pick(start + share * length);
}

byId("span").addEventListener("change", () => pointAt(null));
box.addEventListener("pointerdown", follow);
box.addEventListener("pointermove", follow);
// A finger leaves as soon as it is lifted. Its reading stays until a scroll, or a touch somewhere else.
box.addEventListener("pointerleave", (event) => event.pointerType === "mouse" && pointAt(null));
box.addEventListener("pointercancel", () => pointAt(null));
document.addEventListener("pointerdown", (event) => pointer && !box.contains(event.target) && pointAt(null));
box.addEventListener("blur", () => pointAt(null));
box.addEventListener("keydown", (event) => {
  const step = { ArrowLeft: -1 / 60, ArrowRight: 1 / 60 }[event.key];
  if (step) pick((pointer?.time ?? period().end) + step * period().length);
  if (event.key === "Escape") pointAt(null);
});
