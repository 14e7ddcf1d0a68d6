/** What a provider's SDK gives, as the body of a turn. A stream is recorded, so that it can be sent again. */

import { isObject } from "./json.js";

/** Members that the SDKs add to what the provider sent. */
const ADDED_MEMBERS = ["$metadata", "sdkHttpResponse", "automaticFunctionCallingHistory", "snapshot"];

type Events = AsyncIterable<unknown> | Iterable<unknown>;
type OnEvent = (event: never) => unknown;

/** The body of a turn. It reads the provider's stream once, and can give the body again for each try. */
export class Upload {
  isComplete = false;
  /** What the provider's stream, or `onEvent`, threw. */
  fault: { readonly thrown: unknown } | undefined;
  readonly #lines: string[] = [];
  readonly #events: AsyncIterator<unknown> | Iterator<unknown> | undefined;
  readonly #onEvent: OnEvent | undefined;
  /** The read that is under way. A try that is cut off leaves it to the next. */
  #reading: Promise<void> | undefined;
  #endRead = () => {};

  constructor(source: object, onEvent?: OnEvent) {
    this.#onEvent = onEvent;
    const stream = isObject(source) && isEvents(source.stream) ? source.stream : source; // as the AWS SDK wraps it
    if (isEvents(stream)) {
      this.#events = Symbol.asyncIterator in stream ? stream[Symbol.asyncIterator]() : stream[Symbol.iterator]();
    } else {
      this.#record(source);
      this.isComplete = true;
    }
  }

  get contentType(): string {
    return this.#events ? "application/x-ndjson" : "application/json";
  }

  /** The body for one try. */
  body(): string | AsyncIterable<Uint8Array> {
    return this.isComplete ? this.#lines.join("") : this.#stream();
  }

  /** End the body with an error event. One that merely ended would be a finished turn, whose writes run. */
  abort(thrown: unknown): void {
    if (this.isComplete) return;
    this.fault = { thrown };
    this.close();
  }

  /** Stop reading the provider's stream. */
  close(): void {
    if (this.isComplete) return;
    this.#record({ error: { message: "the stream was broken off in the client" } });
    this.isComplete = true;
    this.#endRead();
    (async () => this.#events?.return?.())().catch(() => {}); // not awaited: it queues behind a read that may hang
  }

  async *#stream(): AsyncGenerator<Uint8Array> {
    for (let sent = 0; sent < this.#lines.length || !this.isComplete; ) {
      const unsent = this.#lines.slice(sent);
      sent += unsent.length;
      if (unsent.length > 0) yield Buffer.from(unsent.join(""));
      else await this.#readShared();
    }
  }

  #readShared(): Promise<void> {
    this.#reading ??= new Promise<void>((resolve) => {
      this.#endRead = resolve;
      this.#readEvent().then(resolve, (thrown) => this.abort(thrown));
    }).then(() => {
      this.#reading = undefined;
    });
    return this.#reading;
  }

  async #readEvent(): Promise<void> {
    const next = await this.#events?.next();
    if (next && !next.done && !this.isComplete) await this.#onEvent?.(next.value as never);
    if (this.isComplete) return;
    if (next && !next.done) this.#record(next.value);
    else this.isComplete = true;
  }

  #record(event: unknown): void {
    if (!isObject(event) || event instanceof Uint8Array || event instanceof Promise || event instanceof Response) {
      const kind = event?.constructor?.name ?? event;
      throw new TypeError(`A turn is a provider's parsed response, or its stream of parsed events, not ${kind}`);
    }
    const members = Object.entries(event).filter(([name]) => !ADDED_MEMBERS.includes(name));
    this.#lines.push(`${JSON.stringify(Object.fromEntries(members), bytesAsBase64)}\n`);
  }
}

function isEvents(value: unknown): value is Events {
  return typeof value === "object" && value !== null && (Symbol.asyncIterator in value || Symbol.iterator in value);
}

/** Reads the member from its holder, since `toJSON` has already turned a `Buffer` into an object. */
function bytesAsBase64(this: Record<string, unknown>, name: string, value: unknown): unknown {
  const original = this[name];
  return original instanceof Uint8Array ? Buffer.from(original).toString("base64") : value;
}
