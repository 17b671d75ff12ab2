// How states, amounts and times are said.

// The lengths are guesses. Those of "low" and "max" are the doctor's too.
const EFFORTS = {
  none: { words: "None skips thinking: quickest, but K3's quality this way is unknown.", tokens: 150 },
  low: { words: "Low thinks briefly, so the answer comes sooner.", tokens: 300 },
  high: { words: "High thinks longer, and takes several times as long as Low.", tokens: 1000 },
  max: { words: "Max thinks the longest, and can take hours.", tokens: 2000 },
};
const STATES = {
  queued: "Waiting",
  in_progress: "Answering",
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

export const isWorking = (status) => status === "queued" || status === "in_progress";
export const stateName = (status) => STATES[status];
export const ending = (turn) => (turn.status === "failed" ? `The answer failed. ${turn.error}` : ENDINGS[turn.status]);

const number = (amount) => Math.round(amount).toLocaleString("en");
const count = (amount, noun) => `${number(amount)} ${noun}${amount === 1 ? "" : "s"}`;
const size = ({ width, height }) => `${width}×${height}`;
const joined = (...parts) => parts.filter(Boolean).join(" · ");
const untilStart = (seconds) => `about ${duration(seconds)} until the answer starts`;

function duration(seconds) {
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
  return date.toLocaleString([], isToday ? { timeStyle: "short" } : { dateStyle: "medium" });
}

export function describeTrouble(model, failure) {
  if (failure?.status === 401) return "";
  if (failure?.isPassing) return "The connection to the server is lost. Your text is safe, and this page keeps trying.";
  if (failure) return failure.message;
  if (!model) return "";
  if (!model.ready) return `The model is still loading (${model.stage}). You can write your message meanwhile.`;
  return model.in_memory ? "The server runs with K3_STATE_GB=0, so conversations are lost when it stops." : "";
}

export function welcome({ toy }) {
  if (toy)
    return "It runs on the same engine and lets you try this page, but it knows only a few things, such as these.";
  const later = "The server goes on with it after you close this tab, and you can read it here later.";
  return `An answer takes minutes to hours. ${later}`;
}

export function tabTitle(conversations, openId) {
  const open = conversations.find(({ id }) => id === openId);
  if (open && isWorking(open.status)) return `${stateName(open.status)}… ${open.title}`;
  if (open?.unread) return `${open.status === "failed" ? "✗" : "✓"} ${stateName(open.status)}: ${open.title}`;
  const unread = conversations.filter((conversation) => conversation.unread).length;
  return `${unread ? `(${unread}) ` : ""}${open ? `${open.title} · ` : ""}Deltafin`;
}

export function temperatureHelp({ greedy, toy }) {
  if (greedy) return "The server was started with --greedy, so it always takes the likeliest token.";
  const usual = toy ? "0 for the toy" : "1, which Moonshot recommends, with a top-p of 0.95";
  return `From 0, the same answer every time, to 2. Left empty it is ${usual}.`;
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
  const unknown = ". The wait is unknown until this model has been timed.";
  const wait = seconds === null ? unknown : `: ${untilStart(seconds)}.`;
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
  const left = progress.wait_seconds ? untilStart(progress.wait_seconds) : "";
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
    const detail = joined(count(turn.tokens, "token"), rate, soFar);
    return { headline: turn.content ? "Writing" : "Thinking", detail };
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

export function figures({ tokens, status, seconds }) {
  return joined(tokens && count(tokens, "token"), status === "completed" && `done after ${duration(seconds)}`);
}
