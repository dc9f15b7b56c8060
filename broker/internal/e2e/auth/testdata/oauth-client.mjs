// Takes the official TypeScript SDK from a bare URL to a tool call, and through a refresh.
// The test plays the user: it opens the URL that this prints.
import { once } from "node:events";
import { createServer } from "node:http";
import { setTimeout as sleep } from "node:timers/promises";
import { UnauthorizedError } from "@modelcontextprotocol/sdk/client/auth.js";
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";

const [endpoint, params] = [new URL(process.argv[2]), JSON.parse(process.argv[3])];
const callback = createServer((_, response) => response.end("Connected")).listen(0, "127.0.0.1");
await once(callback, "listening");
const redirectUrl = `http://localhost:${callback.address().port}/callback`;

const saved = {};
const authProvider = {
  redirectUrl,
  clientMetadata: { client_name: "TypeScript SDK", redirect_uris: [redirectUrl], grant_types: ["authorization_code", "refresh_token"] },
  clientInformation: () => saved.client,
  saveClientInformation: (client) => (saved.client = client),
  tokens: () => saved.tokens,
  saveTokens: (tokens) => (saved.tokens = tokens),
  codeVerifier: () => saved.verifier,
  saveCodeVerifier: (verifier) => (saved.verifier = verifier),
  redirectToAuthorization: (url) => console.log(`open ${url}`),
};
const newTransport = () => new StreamableHTTPClientTransport(endpoint, { authProvider });
const newClient = () => new Client({ name: "test", version: "1" });

const [unauthorized, redirected] = [newTransport(), once(callback, "request")];
const refusal = await newClient().connect(unauthorized).catch((error) => error);
if (!(refusal instanceof UnauthorizedError)) throw new Error(`it should have had to sign in: ${refusal}`);
const [request] = await redirected;
await unauthorized.finishAuth(new URL(request.url, redirectUrl).searchParams.get("code"));

const client = newClient();
await client.connect(newTransport());
const first = saved.tokens.refresh_token;
console.log("before:", (await client.callTool(params)).content[0].text);
await sleep(saved.tokens.expires_in * 1000 + 1);
console.log("after:", (await client.callTool(params)).content[0].text);
console.log("rotated:", saved.tokens.refresh_token !== first);
await client.close();
callback.close();
callback.closeAllConnections();
