// What this browser remembers: the key or token, drafts, and the last effort chosen. Where the browser refuses to
// store them, they last as long as the tab.

const PREFIX = "deltafin.2."; // the number is the version of what is stored
const FIRST_PREFIX = "deltafin.1.";
const unstored = new Map();

export function recall(name) {
  if (unstored.has(name)) return unstored.get(name);
  try {
    return JSON.parse(localStorage.getItem(PREFIX + name));
  } catch {
    return null;
  }
}

// Null forgets it. Returns whether the browser took it.
export function remember(name, value) {
  try {
    if (value === null) localStorage.removeItem(PREFIX + name);
    else localStorage.setItem(PREFIX + name, JSON.stringify(value));
    unstored.delete(name);
    return true;
  } catch {
    unstored.set(name, value);
    return false;
  }
}

// What follows `start` in each name that begins so.
export const rememberedNames = (start) => after(start, new Set([...storedNames(PREFIX), ...unstored.keys()]));
const after = (start, names) => [...names].flatMap((name) => (name.startsWith(start) ? name.slice(start.length) : []));

export function forgetEverything() {
  unstored.clear();
  for (const prefix of [FIRST_PREFIX, PREFIX]) {
    for (const name of storedNames(prefix)) localStorage.removeItem(prefix + name);
  }
}

export function onChangeElsewhere(listener) {
  addEventListener("storage", ({ key }) => key?.startsWith(PREFIX) && listener(key.slice(PREFIX.length)));
}

function storedNames(prefix) {
  try {
    return after(prefix, Object.keys(localStorage));
  } catch {
    return [];
  }
}

// In version 1 a draft's files were its `pictures`. A tab of that version may still be open and writing, so a name
// that is taken waits for a later visit.
for (const name of storedNames(FIRST_PREFIX).filter((name) => recall(name) === null)) {
  const json = localStorage.getItem(FIRST_PREFIX + name).replace(/([{,])"pictures(Before)?":/g, '$1"files$2":');
  if (remember(name, JSON.parse(json))) localStorage.removeItem(FIRST_PREFIX + name);
}

addEventListener("beforeunload", (event) => {
  if ([...unstored].some(([name, value]) => name.startsWith("draft.") && value)) event.preventDefault();
});
