/** A turn's key, and what a stored conversation says of the turn that it was paused in. */

import { createHash, randomUUID } from "node:crypto";
import type { ModelMessage, ToolCallPart } from "ai";
import type { TurnCall } from "./turn.js";

type Part = Exclude<ModelMessage["content"], string>[number];

/**
 * The key for the turn that follows `messages`. Without a scope it is random. With one, it is made of the turn's place
 * in the conversation. The last key and the last question tell turns apart even if old messages are dropped.
 */
export function nextKey(scope: string | undefined, messages: readonly ModelMessage[]): string {
  if (scope === undefined) return randomUUID();
  const turnCount = messages.filter((message) => message.role === "assistant").length;
  const lastKey = messages.flatMap(partsOf).filter(isCall).map(keyOf).findLast(Boolean);
  const question = messages.findLast((message) => message.role === "user");
  const words = question && partsOf(question).map((part) => (part.type === "text" ? part.text : part.type));
  return digest([scope, turnCount, lastKey, words]);
}

/** Whether the conversation ends with a response to the approval request of a call that has no result yet. */
export function isResumed(callId: string, messages: readonly ModelMessage[]): boolean {
  const last = messages.at(-1);
  if (last?.role !== "tool") return false;
  if (last.content.some((part) => part.type === "tool-result" && part.toolCallId === callId)) return false;
  const answered = new Set(last.content.flatMap((it) => (it.type === "tool-approval-response" ? it.approvalId : [])));
  return messages
    .flatMap(partsOf)
    .some((it) => it.type === "tool-approval-request" && it.toolCallId === callId && answered.has(it.approvalId));
}

/** The last turn of a conversation that ends with answers to requests for approval. No call is `allowed` yet. */
export function pausedTurn(
  messages: readonly ModelMessage[],
  isGatewayTool: (name: string) => boolean,
): { key: string; calls: TurnCall[] } {
  const start = messages.findLastIndex((message) => partsOf(message).some(isCall));
  const parts = messages.slice(start).flatMap(partsOf);
  const calls = parts.filter(isCall).filter((call) => isGatewayTool(call.toolName));
  const outputs = new Map(parts.flatMap((it) => (it.type === "tool-result" ? [[it.toolCallId, it.output.type]] : [])));
  const requests = parts.filter((part) => part.type === "tool-approval-request");
  const answered = new Set(parts.flatMap((part) => (part.type === "tool-approval-response" ? part.approvalId : [])));
  const open = requests.find((request) => !answered.has(request.approvalId) && !outputs.has(request.toolCallId));
  if (open) throw new Error(`No call was run, as the approval request of the call ${open.toolCallId} has no response.`);
  return {
    // If the application has dropped the key, the SDK's own ids are at least the same each time that it resumes.
    key: calls.map(keyOf).find(Boolean) ?? digest(requests.map((request) => request.approvalId)),
    calls: calls.map(({ toolCallId: id, toolName: name, input }) => {
      const hasSucceeded = ["text", "json", "content"].includes(outputs.get(id) ?? "");
      return { id, name, input, state: hasSucceeded ? "succeeded" : "blocked" };
    }),
  };
}

function partsOf({ content }: ModelMessage): Part[] {
  return typeof content === "string" ? [{ type: "text", text: content }] : content;
}

function isCall(part: Part): part is ToolCallPart {
  return part.type === "tool-call";
}

function keyOf(call: ToolCallPart): string | undefined {
  return call.providerOptions?.callgate?.key?.toString();
}

function digest(value: unknown): string {
  return createHash("sha256").update(JSON.stringify(value)).digest("hex");
}
