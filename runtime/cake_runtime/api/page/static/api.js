// A client of the API of a master or a gateway. Paths are relative, so that the page also works under a proxy's prefix.

const STATUS_TIMEOUT_MS = 5000;

/** `code` is the API's, or "unreachable" if no whole answer came. */
export class ApiError extends Error {
  constructor(message, code, status) {
    super(message);
    Object.assign(this, { code, status });
  }
}

export async function checkKey(key) {
  await request("v1/models", key);
}

/** With a model's name, a gateway answers as that model's master would. */
export async function status(model) {
  const path = model ? `status?${new URLSearchParams({ model })}` : "status";
  const response = await request(path, "", { signal: AbortSignal.timeout(STATUS_TIMEOUT_MS) });
  return response.json();
}

/** Yields the chunks of a streamed reply. A stream that ends early throws. */
export async function* complete(parameters, key, signal) {
  const stream_options = { include_usage: true, continuous_usage_stats: true };
  const body = JSON.stringify({ ...parameters, stream: true, stream_options });
  const response = await request("v1/chat/completions", key, { method: "POST", body, signal });
  for await (const line of linesOf(response)) {
    if (line === "data: [DONE]") return;
    if (!line.startsWith("data: ")) continue;
    const chunk = JSON.parse(line.slice("data: ".length));
    if (chunk.error) throw new ApiError(chunk.error.message, chunk.error.code);
    yield chunk;
  }
  throw new ApiError("the connection was lost before the reply ended", "unreachable");
}

async function request(path, key, options = {}) {
  // The Authorization header is left to the browser, for the login of --ui-auth or of a proxy.
  // X-Cake-Page has a wrong key refused with 403, because a 401 would make the browser forget that login.
  const headers = { "Content-Type": "application/json", "X-Cake-Page": "1", ...(key && { "X-Api-Key": asBytes(key) }) };
  // fetch rejects a URL that contains credentials, as the page's own URL may.
  const url = new URL(path, location.origin + location.pathname);
  const response = await fetch(url, { ...options, headers }).catch(() => {
    throw new ApiError("the server does not answer", "unreachable");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // A proxy's error is not JSON.
  const message = body?.error?.message ?? `the server answered with status ${response.status}`;
  throw new ApiError(message, body?.error?.code, response.status);
}

// A header value is a byte string, which the server decodes as UTF-8.
const asBytes = (text) => String.fromCharCode(...new TextEncoder().encode(text));

async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let pending = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = (pending + value).split("\n");
    pending = lines.pop();
    yield* lines;
  }
}
