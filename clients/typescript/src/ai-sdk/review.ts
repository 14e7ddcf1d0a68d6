/** The application's own `toolApproval`. The adapter takes its place, and so must ask it as the SDK would. */

import { asSchema, type ToolApprovalConfiguration, type ToolApprovalStatus, type ToolSet } from "ai";
import type { JsonObject } from "../json.js";

export type Policy = ToolApprovalConfiguration<ToolSet, JsonObject>;
export type Question = Parameters<Extract<Policy, (question: never) => unknown>>[0];
export type Verdict = Exclude<ToolApprovalStatus, string | undefined>;

export async function review(policy: Policy | undefined, question: Question): Promise<Verdict> {
  const status = await (typeof policy === "function" ? policy(question) : askByTool(policy ?? {}, question));
  return typeof status === "object" ? status : { type: status ?? "not-applicable" };
}

async function askByTool(policy: object, question: Question): Promise<ToolApprovalStatus> {
  const { toolCall, messages, runtimeContext, tools, toolsContext } = question;
  const { toolName, toolCallId, input } = toolCall;
  const tool = tools?.[toolName];
  const contextOfTool = async () => {
    const given = (toolsContext as JsonObject)[toolName];
    const checked = tool?.contextSchema && (await asSchema(tool.contextSchema).validate?.(given));
    if (checked && !checked.success) throw checked.error;
    return checked ? checked.value : given;
  };
  const rule = Object.hasOwn(policy, toolName) ? (policy as JsonObject)[toolName] : undefined;
  if (typeof rule === "function") {
    return rule(input, { toolCallId, messages, runtimeContext, toolContext: await contextOfTool() });
  }
  if (rule) return rule as ToolApprovalStatus;
  const needsApproval =
    typeof tool?.needsApproval === "function"
      ? await tool.needsApproval(input, { toolCallId, messages, context: await contextOfTool() })
      : tool?.needsApproval;
  return needsApproval ? "user-approval" : undefined;
}
