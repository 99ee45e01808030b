// Keeps conversations in IndexedDB. docs/internals/formats.md describes a record.

export const VERSION = 1;
const TABLE = "conversations";

const result = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

let database;

async function table(mode) {
  if (!database) {
    const request = indexedDB.open("dsv41-stream");
    request.onupgradeneeded = () => request.result.createObjectStore(TABLE, { keyPath: "id" });
    database = result(request);
  }
  return (await database).transaction(TABLE, mode).objectStore(TABLE);
}

const committed = ({ transaction }) =>
  new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error); // a full disk shows only here
  });

/** Tells other tabs the id of each record that changed. */
export const tabs = new BroadcastChannel("dsv41-stream");

// `crypto.randomUUID` is missing over plain HTTP.
export const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

export const readAll = async () => result((await table("readonly")).getAll());

export const read = async (id) => result((await table("readonly")).get(id));

/** Write a record. If another tab has changed it meanwhile, this one gets a new id: both are kept. */
export async function write(chat) {
  const records = await table("readwrite");
  const stored = await result(records.get(chat.id));
  const id = stored && stored.revision !== chat.revision ? newId() : chat.id;
  const revision = chat.revision + 1;
  records.put({ ...chat, id, revision });
  await committed(records);
  Object.assign(chat, { id, revision });
  tabs.postMessage(id);
}

export async function remove(id) {
  const records = await table("readwrite");
  records.delete(id);
  await committed(records);
  tabs.postMessage(id);
}
