// Calls to the server. URLs are relative, so that the page works under a proxy's prefix.

const KEY = "quantd-key";
const LINK_SECONDS = 600;

export class Problem extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

export const hasKey = () => sessionStorage.getItem(KEY) !== null;

export function setKey(key) {
  if (key) sessionStorage.setItem(KEY, key);
  else sessionStorage.removeItem(KEY);
}

/** `body` is a form, a piece of a file, or else a value to send as JSON. */
export async function call(method, path, body) {
  const headers = hasKey() ? { Authorization: `Bearer ${sessionStorage.getItem(KEY)}` } : {};
  if (body && !(body instanceof FormData || body instanceof Blob)) {
    body = JSON.stringify(body);
    headers["Content-Type"] = "application/json";
  }
  const answer = await fetch(path, { method, headers, body }).catch(() => {
    throw new Problem(503, "The server cannot be reached.");
  });
  const json = await answer.json().catch(() => null);
  if (!answer.ok) throw new Problem(answer.status, json?.detail ?? `The server answered ${answer.status}.`);
  return json;
}

/**
 * Lets the browser itself follow a link, as a download larger than memory needs. A link can carry no
 * header, so the key goes in a short-lived cookie for that one path, good only for reading.
 */
export function authorize(url) {
  if (!hasKey()) return;
  const { pathname, protocol } = new URL(url, location.href);
  const limits = `path=${pathname}; max-age=${LINK_SECONDS}; samesite=strict${protocol === "https:" ? "; secure" : ""}`;
  document.cookie = `quantd_key=${sessionStorage.getItem(KEY)}; ${limits}`;
}
