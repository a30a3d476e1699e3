// Requests to the review server. URLs are relative, because the page's path contains the token.

export class ConflictError extends Error {}

async function sendRequest(url, options) {
  let response;
  try {
    response = await fetch(url, options);
  } catch {
    throw new Error("the server does not respond. Run `lobule review` again, and open the new URL");
  }
  if (response.ok) return response.json();
  const isJson = response.headers.get("Content-Type") === "application/json";
  const message = isJson ? (await response.json()).error : await response.text();
  throw response.status === 409 ? new ConflictError(message) : new Error(message);
}

export function getJson(name, query = {}) {
  return sendRequest(`api/${name}?${new URLSearchParams(query)}`);
}

export function postJson(name, content) {
  const headers = { "Content-Type": "application/json" };
  return sendRequest(`api/${name}`, { method: "POST", headers, body: JSON.stringify(content) });
}
