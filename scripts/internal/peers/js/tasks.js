// Checks the tasks of revision 2025-11-25 with the official TypeScript client, whose version 1 has them.
// ../tasks.go describes the input. It exits with an error if anything is not as expected.
import assert from "node:assert/strict";
import { json } from "node:stream/consumers";
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";
import { CallToolResultSchema, ElicitRequestSchema, ErrorCode } from "@modelcontextprotocol/sdk/types.js";

/** @typedef {{url: string, token: string, otherToken: string, names?: Record<string, string>}} Plan */
const plan = /** @type {Plan} */ (await json(process.stdin));

/** @param {string} tool */
const listed = (tool) => plan.names?.[tool] ?? tool;

/** @param {string} token */
async function connect(token) {
  const client = new Client({ name: "peers", version: "1" }, { capabilities: { elicitation: { form: {} } } });
  client.setRequestHandler(ElicitRequestSchema, () => ({
    action: "accept",
    content: { name: "Ada", interpretation: "snake" },
  }));
  const requestInit = { headers: { Authorization: `Bearer ${token}` } };
  await client.connect(new StreamableHTTPClientTransport(new URL(plan.url), { requestInit }));
  return client;
}

const client = await connect(plan.token);
const other = await connect(plan.otherToken);
const { tasks } = client.experimental;

/**
 * Calls a tool as the client does by itself once it has listed the tools.
 * @param {string} tool
 * @param {Record<string, unknown>} args
 */
const stream = (tool, args) => tasks.callToolStream({ name: listed(tool), arguments: args });

/**
 * Follows a call, which must be a task, to its result.
 * @param {string} tool
 * @param {Record<string, unknown>} args
 */
async function runAsTask(tool, args) {
  let id = "";
  for await (const message of stream(tool, args)) {
    if (message.type === "error") throw message.error;
    if (message.type === "taskCreated") id = message.task.taskId;
    if (message.type === "result") {
      assert.ok(id, `${tool} did not run as a task`);
      return { id, text: JSON.stringify(message.result.content) };
    }
  }
  throw new Error(`${tool} had no result`);
}

async function everyToolCanBeATask() {
  const { tools } = await client.listTools();
  assert.ok(tools.some((tool) => tool.name === listed("simulate-research-query")));
  for (const tool of tools) assert.equal(tool.execution?.taskSupport, "optional", tool.name);
}

async function aPlainToolRunsAsItsCallersOwnTask() {
  const { id, text } = await runAsTask("echo", { message: "hello" });
  assert.match(text, /Echo: hello/);
  assert.equal((await tasks.getTask(id)).status, "completed");
  assert.equal(JSON.stringify((await tasks.getTaskResult(id, CallToolResultSchema)).content), text);
  assert.ok((await tasks.listTasks()).tasks.some((task) => task.taskId === id));

  const others = other.experimental.tasks;
  assert.deepEqual((await others.listTasks()).tasks, []);
  await assert.rejects(others.getTask(id), { code: ErrorCode.InvalidParams });
  await assert.rejects(others.getTaskResult(id, CallToolResultSchema), { code: ErrorCode.InvalidParams });
}

async function aPlainToolAsksInsideATask() {
  assert.match((await runAsTask("trigger-elicitation-request", {})).text, /Ada/);
}

async function aTaskIsCancelled() {
  const { value: created } = await stream("trigger-long-running-operation", { duration: 600, steps: 600 }).next();
  assert.ok(created?.type === "taskCreated");
  const id = created.task.taskId;
  await assert.rejects(other.experimental.tasks.cancelTask(id), { code: ErrorCode.InvalidParams });
  assert.equal((await tasks.getTask(id)).status, "working");
  assert.equal((await tasks.cancelTask(id)).status, "cancelled");
  assert.equal((await tasks.getTask(id)).status, "cancelled");
  await assert.rejects(tasks.cancelTask(id), { code: ErrorCode.InvalidParams });
}

const research = { topic: "python", ambiguous: true };

async function aServersOwnTaskAsksInsideATask() {
  assert.match((await runAsTask("simulate-research-query", research)).text, /Research Report: python \(snake\)/);
}

async function aServersOwnTaskIsAlsoAPlainCall() {
  /** @type {unknown[]} */
  const progress = [];
  const call = { name: listed("simulate-research-query"), arguments: research };
  const result = await client.callTool(call, undefined, { onprogress: ({ message }) => progress.push(message) });
  assert.match(JSON.stringify(result.content), /Research Report: python \(snake\)/);
  assert.match(progress.join(), /Gathering sources|Analyzing content|interpretation|Generating report/);
}

await everyToolCanBeATask();
await aPlainToolRunsAsItsCallersOwnTask();
await aPlainToolAsksInsideATask();
await Promise.all([aTaskIsCancelled(), aServersOwnTaskAsksInsideATask(), aServersOwnTaskIsAlsoAPlainCall()]);
await Promise.all([client.close(), other.close()]);
