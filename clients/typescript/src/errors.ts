/** The base of the errors that concern a whole request. A failed call is none of these: it is a result. */
export class GatewayError extends Error {
  override name = "GatewayError";
}

/** The gateway would not take the request. `detail` names the field and the cause. */
export class RequestRefused extends GatewayError {
  override name = "RequestRefused";

  constructor(
    readonly status: number,
    readonly detail: string,
  ) {
    super(`${status}: ${detail}`);
  }
}

/** No answer could be had in time. Calls may have run, so send the request again under `idempotencyKey`. */
export class GatewayUnreachable extends GatewayError {
  override name = "GatewayUnreachable";

  constructor(
    message: string,
    readonly idempotencyKey?: string,
  ) {
    super(message);
  }
}

/** For a turn's local function to throw: the model is told its message. */
export class ToolError extends Error {
  override name = "ToolError";
  readonly mayHaveRun: boolean;

  constructor(message: string, options: ErrorOptions & { mayHaveRun?: boolean } = {}) {
    super(message, options);
    this.mayHaveRun = options.mayHaveRun ?? false;
  }
}
