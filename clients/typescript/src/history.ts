/**
 * What the earlier tries of a request have shown, so that the answer to a resend does not contradict it.
 *
 * The gateway answers each try by itself: `may_have_run: false` means that this try did not run the call. Only the
 * client knows that there were other tries, and one of them may still be running, on a worker that is stalled.
 */

import type { CallError, Result } from "./results.js";

/** The call itself is at fault, so every try refuses it. */
const INVALID_CALL = new Set(["not_found", "schema", "conflict"]);
/** Without an attempt, these can end a call before it has read its key. */
const KEY_NOT_READ = new Set(["timeout", "transient"]);
const EARLIER_TRY = "An earlier try of this request may have run the call.";

/** One sending of a request that may have reached a worker. */
export class Try {
  /** Those that were received, by their calls' indexes. */
  readonly results = new Map<number, Result>();
  /** False for a turn whose upload was cut. Only calls that start early can have run then. */
  wasSentWhole = true;

  /** Whether this try may have run the call that a later try answered with `error`. */
  mayHaveRun(later: Result, error: CallError): boolean {
    const result = this.results.get(later.index);
    if (result) return result.error?.mayHaveRun ?? true;
    return this.wasSentWhole ? !INVALID_CALL.has(error.kind) : KEY_NOT_READ.has(error.kind) && !later.attempts;
  }
}

/** The result to report: an earlier success wins over a failure, and "may have run" over "not run". */
export function reconcile(result: Result, earlier: readonly Try[]): Result {
  const { error } = result;
  if (!error) return result;
  const success = earlier.map((it) => it.results.get(result.index)).find((it) => it?.ok);
  if (success) return success;
  if (error.mayHaveRun || !earlier.some((it) => it.mayHaveRun(result, error))) return result;
  return result.withError({ ...error, message: `${error.message} ${EARLIER_TRY}`, mayHaveRun: true });
}
