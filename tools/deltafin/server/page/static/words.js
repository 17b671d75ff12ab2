// How states, amounts and times are said.

// The lengths are guesses. Those of "low" and "max" are the doctor's too.
const EFFORTS = {
  none: { words: "None skips thinking: quickest, but K3's quality this way is unknown.", tokens: 150 },
  low: { words: "Low thinks briefly, so the answer comes sooner.", tokens: 300 },
  high: { words: "High thinks longer, and takes several times as long as Low.", tokens: 1000 },
  max: { words: "Max thinks the longest, and can take hours.", tokens: 2000 },
};
const STATES = {
  waiting: "Waiting",
  working: "Answering",
  completed: "Done",
  incomplete: "Cut off",
  cancelled: "Stopped",
  failed: "Failed",
  missing: "Answer deleted",
  draft: "Not sent",
};
const ENDINGS = {
  incomplete: "The answer was cut off, by the end of the context or by the server's limit on a reply.",
  cancelled: "Stopped.",
  missing: "This answer was deleted through the API.",
};
const WORTH_SAYING_S = 30;

export const isWorking = (status) => status === "waiting" || status === "working";
export const stateName = (status) => STATES[status];
export const ending = (turn) => (turn.status === "failed" ? `The answer failed. ${turn.error}` : ENDINGS[turn.status]);

const number = (amount) => Math.round(amount).toLocaleString("en");
const count = (amount, noun) => `${number(amount)} ${noun}${amount === 1 ? "" : "s"}`;
const size = ({ width, height }) => `${width}×${height}`;
const joined = (...parts) => parts.filter(Boolean).join(" · ");

export function duration(seconds) {
  if (seconds < 90) return `${Math.max(1, Math.round(seconds))} s`;
  const minutes = Math.round(seconds / 60);
  if (minutes < 60) return `${minutes} min`;
  const hours = `${number(Math.floor(minutes / 60))} h`;
  return minutes % 60 && minutes < 600 ? `${hours} ${minutes % 60} min` : hours;
}

function speed(tokenS) {
  return tokenS >= 0.5 ? `${tokenS.toFixed(1)} s a token` : `${(1 / tokenS).toFixed(1)} tokens a second`;
}

export function when(epochS) {
  const date = new Date(epochS * 1000);
  const isToday = date.toDateString() === new Date().toDateString();
  return isToday
    ? date.toLocaleTimeString([], { timeStyle: "short" })
    : date.toLocaleDateString([], { dateStyle: "medium" });
}

export function effortCost(effort, model) {
  const { words, tokens } = EFFORTS[effort];
  if (model?.toy) return "More effort means more thinking and a longer wait. The toy is quick at any.";
  const seconds = tokens * (model?.token_s ?? 0);
  return seconds < WORTH_SAYING_S ? words : `${words} ${count(tokens, "token")} take about ${duration(seconds)} here.`;
}

export const tooLarge = (name, mostBytes) =>
  `${name} is over the limit of ${number(mostBytes / 1e6)} MB for a file; add a smaller one.`;

export const shrinking = (picture) => (picture.shrunk ? `Shrunk from ${size(picture)} to ${size(picture.shrunk)}` : "");

export function documentFacts({ tokens, document: { pages, pictures } }) {
  const scanned = pictures ? ` (${number(pictures)} as ${pictures === 1 ? "a picture" : "pictures"})` : "";
  return joined(pages && count(pages, "page") + scanned, count(tokens, "token"));
}

export function searchOutcome({ results, more }) {
  if (more) return `The newest ${count(results.length, "result")}. Add a word to find others.`;
  return results.length ? count(results.length, "result") : "Nothing was found.";
}

// Empty for a short text that will hardly wait.
export function expectedWait({ new_tokens, rereads, seconds, is_long, files }) {
  if (!is_long && !rereads && !files.length && (seconds ?? 0) < WORTH_SAYING_S) return "";
  const fileTokens = files.reduce((sum, { tokens }) => sum + tokens, 0);
  const kind = files.length > 1 ? "files" : files[0]?.document ? "document" : "picture";
  const share = files.length ? ` (${number(fileTokens)} for the ${kind})` : "";
  const notices = files.map(({ document }) => (document?.notice ? ` ${document.notice}` : "")).join("");
  const reason = rereads ? ", since the effort or system prompt changed" : "";
  const wait =
    seconds === null
      ? ". The wait is unknown until this model has been timed."
      : `: about ${duration(seconds)} until the answer starts.`;
  return `${count(new_tokens, "token")} to read${share}${reason}${wait}${willShrink(files)}${notices}`;
}

function willShrink(files) {
  const shrunk = files.filter((file) => file.shrunk);
  if (!shrunk.length) return "";
  const limits = [...new Set(shrunk.map((picture) => picture.shrunk.limit))].join(" and ");
  if (shrunk.length > 1) return ` ${shrunk.length} pictures will be shrunk to fit ${limits}.`;
  return ` ${shrunk[0].name} will be shrunk to ${size(shrunk[0].shrunk)} to fit ${limits}.`;
}

// For an answer that is being written: {headline, detail}, and while there is a bar, its `task` and the `share` done.
export function describeProgress(turn, progress, model) {
  const left = progress.wait_seconds ? `about ${duration(progress.wait_seconds)} until the answer starts` : "";
  const soFar = `asked ${duration(progress.seconds)} ago`;
  if (!model.ready) return { headline: "Waiting for the model to load", detail: joined("It goes on by itself", soFar) };
  if (progress.problem) return { headline: "Held up", detail: progress.problem };
  if (progress.place) return { headline: `Number ${progress.place} in the queue`, detail: joined(left, soFar) };
  if (!progress.layers) return { headline: "Starting", detail: joined(left, soFar) };
  if (progress.phase === "picture") {
    const which = progress.pictures > 1 ? `picture ${progress.picture} of ${progress.pictures}` : "the picture";
    return underWay(`Looking at ${which}`, progress.layer / progress.layers, joined(left, soFar));
  }
  const layer = `layer ${progress.layer} of ${progress.layers}`;
  if (progress.phase === "decode") {
    const rate = progress.seconds_per_token && speed(progress.seconds_per_token);
    return {
      headline: turn.content ? "Writing" : "Thinking",
      detail: joined(count(turn.tokens, "token"), rate, soFar),
    };
  }
  if (progress.prompt_done === progress.prompt_tokens) {
    return { headline: "Picking up where it stopped", detail: joined(layer, soFar) };
  }
  const inPass = Math.min(progress.pass_tokens, progress.prompt_tokens - progress.prompt_done);
  const reused = Math.min(turn.cached_tokens, progress.prompt_done);
  const fresh = progress.prompt_tokens - reused;
  const share = (progress.prompt_done - reused + (inPass * progress.layer) / progress.layers) / fresh;
  const detail = joined(count(fresh, reused ? "new token" : "token"), layer, left);
  return underWay("Reading the prompt", share, detail);
}

function underWay(task, share, detail) {
  return { headline: `${task}, ${Math.floor(share * 100)}%`, detail, task, share };
}

export function figures(turn) {
  return joined(
    turn.tokens && count(turn.tokens, "token"),
    turn.status === "completed" && `done after ${duration(turn.seconds)}`,
  );
}
