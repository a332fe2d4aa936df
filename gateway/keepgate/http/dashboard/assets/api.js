// Calls to the gateway that served this page, wherever a proxy has mounted it.

const PATIENCE_MS = 15_000;

export class Refused extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export async function call(path, method = "GET", body = undefined) {
  // Not the document's own URL: that may hold a key, and fetch refuses such a URL.
  const response = await fetch(new URL(path, location.origin + location.pathname), {
    method,
    body,
    headers: body ? { "content-type": "application/json" } : {},
    signal: AbortSignal.timeout(PATIENCE_MS),
  });
  if (response.ok) return response.json();
  const reply = await response.json().catch(() => ({}));
  throw new Refused(response.status, reply.error ?? `the reply was HTTP ${response.status}`);
}

export const cause = (error) =>
  error instanceof Refused ? error.message : "the gateway did not answer";
