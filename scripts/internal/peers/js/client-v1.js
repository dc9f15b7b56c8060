// Makes tool calls over HTTP with version 1 of the official TypeScript client. Its input and output are client.js's.
import { json } from "node:stream/consumers";
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";

/** @typedef {{entry: {url: string}, token: string, requests: {params: any}[]}} Session */
const plan = /** @type {{sessions: Record<string, Session>}} */ (await json(process.stdin));

/** @type {Record<string, unknown>} */
const outcomes = {};
for (const [name, { entry, token, requests }] of Object.entries(plan.sessions)) {
  const client = new Client({ name: "peers", version: "1" });
  const requestInit = { headers: { Authorization: `Bearer ${token}` } };
  await client.connect(new StreamableHTTPClientTransport(new URL(entry.url), { requestInit }));
  const answers = [];
  for (const { params } of requests) answers.push({ result: await client.callTool(params) });
  outcomes[name] = { answers };
  await client.close();
}
console.log(JSON.stringify(outcomes));
