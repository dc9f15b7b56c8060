// A small stdio server on the official TypeScript SDK 2, for clients of either era.
import { McpServer } from "@modelcontextprotocol/server";
import { serveStdio } from "@modelcontextprotocol/server/stdio";
import { z } from "zod";

serveStdio(() => {
  const server = new McpServer({ name: "small", version: "1" });
  server.registerTool(
    "add",
    {
      description: "Add two whole numbers.",
      inputSchema: z.object({ a: z.int(), b: z.int() }),
      outputSchema: z.object({ sum: z.int() }),
    },
    ({ a, b }) => ({ content: [{ type: "text", text: String(a + b) }], structuredContent: { sum: a + b } }),
  );
  server.registerTool(
    "contact",
    { description: "Return an address, whose schema has a pattern.", outputSchema: z.object({ email: z.email() }) },
    () => ({ content: [], structuredContent: { email: "test@example.com" } }),
  );
  server.registerTool("picture", { description: "Return an image." }, () => ({
    content: [{ type: "image", data: "R0lGODlh", mimeType: "image/gif" }],
  }));
  server.registerTool("fail", { description: "Always fail." }, () => {
    throw new Error("out of paper");
  });
  server.registerPrompt("greet", { argsSchema: z.object({ name: z.string() }) }, ({ name }) => ({
    messages: [{ role: "user", content: { type: "text", text: `Greet ${name}.` } }],
  }));
  server.registerResource("note", "note://first", { mimeType: "text/plain" }, (uri) => ({
    contents: [{ uri: uri.href, text: "A note." }],
  }));
  return server;
});
