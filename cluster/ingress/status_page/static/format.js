// Numbers and conditions, for people.

// From the most worrying down, each with its tone.
export const CONDITIONS = {
  not_serving: ["Not serving", "bad"],
  degraded: ["Degraded", "warn"],
  stopping: ["Stopping", "bad"],
  paused: ["Paused", "warn"],
  updating: ["Updating", "warn"],
  starting: ["Starting", "warn"],
  healthy: ["Healthy", "good"],
  idle: ["Idle", "calm"],
};

const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const amount = (value) => COMPACT.format(value < 1 ? Math.round(value * 100) / 100 : value);

export const percent = (share) => `${Math.round(share * 100)}%`;

export const duration = (seconds) => (seconds < 0.9995 ? `${amount(seconds * 1000)} ms` : `${amount(seconds)} s`);

export const clock = (time) => new Date(time).toLocaleTimeString();

export const counted = (count, one, many = `${one}s`) => `${count} ${count === 1 ? one : many}`;

export const joined = (...parts) => parts.filter(Boolean).join(" · ");

export function ago(time) {
  const seconds = Math.max(Math.floor((Date.now() - time) / 1000), 0);
  if (seconds < 60) return `${seconds} s ago`;
  return seconds < 3600 ? `${Math.floor(seconds / 60)} min ago` : `${Math.floor(seconds / 3600)} h ago`;
}
