/** Seeing all the calls of a model's response before the SDK acts on the first. */

import type { LanguageModelMiddleware } from "ai";

type Wrapped = Parameters<NonNullable<LanguageModelMiddleware["wrapStream"]>>[0];
type Params = Wrapped["params"];
type StreamPart = Awaited<ReturnType<Wrapped["doStream"]>>["stream"] extends ReadableStream<infer Part> ? Part : never;

/** A call as the provider gave it, with its input as text. */
export type RawCall = Extract<StreamPart, { type: "tool-call" }>;

export interface ModelResponse {
  /** Those that the provider does not run itself. */
  readonly calls: readonly RawCall[];
  /** Whether the SDK will run any call of it. It does not after a token limit, an error or a wrong choice of tool. */
  readonly isRunnable: boolean;
  /** The tools that the model was offered in this step. */
  readonly offered: ReadonlySet<string>;
  readonly signal: AbortSignal | undefined;
}

/**
 * Shows each response to `register`, and puts what that returns in the `providerMetadata` of its calls. The SDK carries
 * this to `toolApproval` and into the conversation. In a stream, the parts with whole calls wait for the response's end.
 */
export function watchResponses(register: (response: ModelResponse) => { key: string }): LanguageModelMiddleware {
  function mark<Part extends { type: string }>(parts: Part[], params: Params, finishReason: string): Part[] {
    const copies = parts.map((part) => (isCall(part) ? { ...part } : part));
    const calls = copies.filter((part) => isCall(part));
    makeIdsUnique(calls);
    const { toolChoice, tools = [], abortSignal: signal } = params;
    const hasObeyed =
      toolChoice?.type === "tool"
        ? calls.some((it) => it.toolName === toolChoice.toolName)
        : toolChoice?.type !== "none";
    const isRunnable = hasObeyed && ["stop", "tool-calls"].includes(finishReason);
    const callgate = register({ calls, isRunnable, offered: new Set(tools.map((tool) => tool.name)), signal });
    for (const call of calls) call.providerMetadata = { ...call.providerMetadata, callgate };
    return copies;
  }

  return {
    async wrapGenerate({ doGenerate, params }) {
      const result = await doGenerate();
      return { ...result, content: mark(result.content, params, result.finishReason.unified) };
    },
    async wrapStream({ doStream, params }) {
      const result = await doStream();
      const held: StreamPart[] = [];
      let hasFailed = false;
      const release = (output: TransformStreamDefaultController<StreamPart>, finishReason: string) => {
        for (const call of mark(held.splice(0), params, hasFailed ? "error" : finishReason)) output.enqueue(call);
      };
      const holdCalls = new TransformStream<StreamPart, StreamPart>({
        transform(part, output) {
          hasFailed ||= part.type === "error";
          if (part.type === "finish") release(output, part.finishReason.unified);
          if (isCall(part)) held.push(part);
          else output.enqueue(part);
        },
        flush: (output) => release(output, "error"),
      });
      return { ...result, stream: result.stream.pipeThrough(holdCalls) };
    },
  };
}

function isCall(part: { type: string }): part is RawCall {
  return part.type === "tool-call" && !(part as RawCall).providerExecuted;
}

/** Some providers give all the calls of a response one id, but the SDK and the gateway tell calls apart by it. */
function makeIdsUnique(calls: RawCall[]): void {
  const seen = new Set<string>();
  for (const [index, call] of calls.entries()) {
    while (seen.has(call.toolCallId)) call.toolCallId += `_${index}`;
    seen.add(call.toolCallId);
  }
}
