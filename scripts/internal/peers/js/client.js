// Runs sessions with the official TypeScript client. ../session.go describes the input and the output.
import { json } from "node:stream/consumers";
import { Client, ProtocolError, SSEClientTransport, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";
import { StdioClientTransport } from "@modelcontextprotocol/client/stdio";

/**
 * @typedef {{method: string, params: any}} Request
 * @typedef {{command?: string, args?: string[], env?: Record<string, string>, url: string, type?: string}} Entry
 * @typedef {{entry: Entry, token: string, requests: Request[]}} Session
 */

/** @param {Session} session */
function transport({ entry, token }) {
  if (entry.command) {
    return new StdioClientTransport({ command: entry.command, args: entry.args, env: entry.env, stderr: "ignore" });
  }
  if (entry.type === "sse") return new SSEClientTransport(new URL(entry.url));
  const authProvider = token ? { token: async () => token } : undefined;
  return new StreamableHTTPClientTransport(new URL(entry.url), { authProvider });
}

/** @type {Record<string, (client: Client, params: any) => Promise<unknown>>} */
const methods = {
  "tools/list": (client) => client.listTools(),
  "tools/call": (client, params) => client.callTool(params),
  "prompts/list": (client) => client.listPrompts(),
  "prompts/get": (client, params) => client.getPrompt(params),
  "resources/list": (client) => client.listResources(),
  "resources/templates/list": (client) => client.listResourceTemplates(),
  "resources/read": (client, params) => client.readResource(params),
};

/**
 * @param {Client} client
 * @param {Request} request
 */
async function send(client, { method, params }) {
  try {
    return { result: await methods[method](client, params) };
  } catch (error) {
    if (!(error instanceof ProtocolError)) throw error;
    return { error: { code: error.code, message: error.message, data: error.data } };
  }
}

/** @param {Session} session */
async function run(session) {
  const capabilities = { elicitation: { form: {}, url: {} }, sampling: {} };
  const client = new Client({ name: "peers", version: "1" }, { capabilities });
  client.setRequestHandler("elicitation/create", () => ({ action: "accept", content: { name: "Ada" } }));
  client.setRequestHandler("sampling/createMessage", () => ({
    role: "assistant",
    model: "none",
    content: { type: "text", text: "Hello." },
  }));
  try {
    await client.connect(transport(session));
    const answers = [];
    for (const request of session.requests) answers.push(await send(client, request));
    return { answers };
  } catch (error) {
    return { failure: String(error) };
  } finally {
    await client.close();
  }
}

const plan = /** @type {{parallel: number, sessions: Record<string, Session>}} */ (await json(process.stdin));
const waiting = Object.entries(plan.sessions).values();
/** @type {Record<string, unknown>} */
const outcomes = {};
await Promise.all(
  Array.from({ length: plan.parallel }, async () => {
    for (const [name, session] of waiting) outcomes[name] = await run(session);
  }),
);
console.log(JSON.stringify(outcomes));
