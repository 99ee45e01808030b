// Short texts that the browser remembers. If it will not, they last until the page closes.

const unsaved = new Map();
const fullName = (name) => `dsv41-stream:${location.pathname}:${name}`; // one host may mount several

export function preference(name, storage = "localStorage") {
  try {
    return unsaved.get(name) ?? window[storage].getItem(fullName(name)) ?? "";
  } catch {
    return "";
  }
}

export function setPreference(name, text, storage = "localStorage") {
  try {
    window[storage].setItem(fullName(name), text);
    unsaved.delete(name);
  } catch {
    unsaved.set(name, text);
  }
}
