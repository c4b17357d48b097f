// Tokens by day and tenant, as far as the key may see them.

import { request } from "./api.js";
import { KeyedList, byId, element, setText } from "./dom.js";
import { amount } from "./format.js";

const POLL_MS = 15_000;
const DAY_MS = 86_400_000;
const COLOURS = ["first", "second", "third"]; // for the largest tenants. The others share one.

const section = byId("usage");
const days = new KeyedList(byId("usage-days"), makeDay);
const tenants = new KeyedList(byId("usage-tenants"), makeTenant);
let [due, round] = [0, new AbortController()];

const tokensOf = (row) => row.input_tokens + row.output_tokens;
const sum = (rows, count) => rows.reduce((total, row) => total + count(row), 0);

// It is called after each poll that the server has answered.
export async function refreshUsage() {
  if (Date.now() < due) return;
  due = Date.now() + POLL_MS;
  const signal = AbortSignal.any([round.signal, AbortSignal.timeout(POLL_MS)]);
  const answer = await request("usage", signal).then((response) => response.json()).catch(() => null);
  if (answer?.data && !signal.aborted) show(answer);
}

export function forgetUsage() {
  round.abort();
  [due, round] = [0, new AbortController()];
  section.hidden = true;
  days.update([], String);
  tenants.update([], String);
}

function show({ data, start, end }) {
  section.hidden = !data.length;
  const ranked = [...Map.groupBy(data, (row) => row.tenant)].map(([name, rows]) => ({ name, rows }));
  ranked.sort((a, b) => sum(b.rows, tokensOf) - sum(a.rows, tokensOf));
  const colours = new Map(ranked.map(({ name }, rank) => [name, COLOURS[rank] ?? "rest"]));
  const byDay = Map.groupBy(data, (row) => row.day);
  const top = Math.max(1, ...[...byDay.values()].map((rows) => sum(rows, tokensOf)));
  const bars = [];
  for (let time = Date.parse(start); time <= Date.parse(end); time += DAY_MS) {
    const day = new Date(time).toISOString().slice(0, 10);
    bars.push({ day, top, parts: Map.groupBy(byDay.get(day) ?? [], (row) => colours.get(row.tenant)) });
  }
  days.update(bars, ({ day }) => day);
  tenants.update(ranked.map((each) => ({ ...each, colour: colours.get(each.name) })), ({ name }) => name);
  setText(byId("usage-facts"), `${start} to ${end}, in UTC · at most ${amount(top)} tokens a day`);
}

function makeDay(day) {
  const pieces = new Map([...COLOURS, "rest"].map((colour) => [colour, element("span", colour)]));
  const node = element("div", "day", ...pieces.values());
  function update({ top, parts }) {
    for (const [colour, piece] of pieces) piece.style.height = `${(100 * sum(parts.get(colour) ?? [], tokensOf)) / top}%`;
    node.title = `${day}: ${amount(sum([...parts.values()].flat(), tokensOf))} tokens`;
  }
  return { node, update };
}

function makeTenant(name) {
  const counts = ["requests", "input_tokens", "cached_tokens", "output_tokens"];
  const [swatch, cells] = [element("span"), counts.map(() => element("td"))];
  function update({ rows, colour }) {
    swatch.className = `swatch ${colour}`;
    counts.forEach((count, index) => setText(cells[index], amount(sum(rows, (row) => row[count]))));
  }
  return { node: element("tr", "", element("th", "", swatch, name), ...cells), update };
}
