/**
 * An agent of the Vercel AI SDK with all of a gateway's tools. Its model is scripted, so it needs no provider.
 * Start `callgate serve --demo`, then run `npm install && npm run example` in clients/typescript.
 */

import { type LanguageModel, ToolLoopAgent } from "ai";
import { MockLanguageModelV4 } from "ai/test";
import { Client } from "callgate-client";
import { withCallgate } from "callgate-client/ai-sdk";

async function build(model: LanguageModel, gate: Client) {
  return new ToolLoopAgent(await withCallgate({ model }, gate));
}

/** Makes three calls in one turn, in the wrong order, and then repeats what it was told of them. */
function scriptedModel(): LanguageModel {
  const calls = Object.entries({
    read_file: { path: "notes.txt" },
    append_file: { path: "notes.txt", text: "Buy milk." },
    create_file: { path: "notes.txt" },
  }).map(([toolName, input]) => ({
    type: "tool-call" as const,
    toolCallId: toolName,
    toolName,
    input: JSON.stringify(input),
  }));
  return new MockLanguageModelV4({
    async doGenerate({ prompt }) {
      const results = prompt.flatMap((message) => (message.role === "tool" ? message.content : []));
      const told = results.flatMap((it) =>
        "output" in it && "value" in it.output ? `${it.toolName}: ${it.output.value}` : [],
      );
      return {
        content: told.length > 0 ? [{ type: "text", text: told.join("\n") }] : calls,
        finishReason: { unified: told.length > 0 ? "stop" : "tool-calls", raw: undefined },
        usage: {
          inputTokens: { total: 0, noCache: 0, cacheRead: 0, cacheWrite: 0 },
          outputTokens: { total: 0, text: 0, reasoning: 0 },
        },
        warnings: [],
      };
    },
  });
}

const agent = await build(scriptedModel(), new Client());
const { text } = await agent.generate({ prompt: "Note that I must buy milk, and read the note back." });
console.log(text);
