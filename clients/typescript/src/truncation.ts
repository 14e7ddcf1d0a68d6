/** Cutting a text to a length, saying what was left out. JSON is cut by its structure, so that it stays valid. */

import { parseOrText } from "./json.js";

/** Room for a notice of what was left out, and for the brackets or quotes around it. */
const MIN_VALUE_CHARS = 64;

/** `text` in at most `limit` characters. */
export function cut(text: string, limit: number): string {
  if (text.length <= limit) return text;
  const value = /^\s*[[{]/.test(text) ? parseOrText(text) : text;
  try {
    const written = isContainer(value) && new Writer().fit(value, limit);
    if (written) return written;
  } catch (error) {
    if (!(error instanceof RangeError)) throw error; // it is nested too deeply, and is cut as text
  }
  const whole = `\n[cut: the result has ${text.length} characters]`;
  const notice = whole.length > limit ? "…".slice(0, limit) : whole;
  return start(text, limit - notice.length) + notice;
}

/** Divide `total` evenly. What a small size does not need goes to the larger ones. */
export function share(sizes: readonly number[], total: number): number[] {
  const shares = [...sizes];
  let left = total;
  for (const [done, [index, size]] of [...sizes.entries()].sort((a, b) => a[1] - b[1]).entries()) {
    const given = Math.min(size, Math.floor(left / (sizes.length - done)));
    shares[index] = given;
    left -= given;
  }
  return shares;
}

/** Writes one parsed document as JSON, within a number of characters. */
class Writer {
  /** A length that an array or object has proved to exceed. This spares each level above it a try. */
  readonly #longerThan = new Map<object, number>();

  /** The JSON of as much of `value` as fits, or nothing if not even a notice does. */
  fit(value: unknown, room: number): string | undefined {
    const written = this.#whole(value, room) ?? this.#part(value, room);
    return [written, '"[cut]"'].find((it) => it.length <= room);
  }

  #part(value: unknown, room: number): string {
    if (!isContainer(value)) return fitString(String(value), room);
    if (Array.isArray(value)) return this.#firstEntries(value, room);
    return this.#everyMember(value, room) ?? this.#firstEntries(value, room);
  }

  /** Cut the longest values and keep every name, so that a total or a cursor after a long list survives. */
  #everyMember(object: object, room: number): string | undefined {
    const members = [...entries(object)];
    const left = room - members.reduce((used, [label]) => used + label.length + 1, 1);
    if (left < 0) return undefined;
    const sizes = members.map(([, value]) => this.#whole(value, left)?.length ?? left + 1);
    const shares = share(sizes, left);
    if (shares.some((given, n) => given < Math.min(sizes[n] as number, MIN_VALUE_CHARS))) return undefined;
    return `{${members.map(([label, value], n) => label + this.fit(value, shares[n] as number)).join(",")}}`;
  }

  /** Keep whole entries from the start, and end with a notice that counts the others. */
  #firstEntries(container: object, room: number): string {
    const isList = Array.isArray(container);
    const count = isList ? container.length : Object.keys(container).length;
    const notice = (leftOut: number) =>
      isList ? `"[cut: ${leftOut} of ${count} items left out]"` : `"[cut]":"${leftOut} of ${count} members left out"`;
    const kept: string[] = [];
    let left = room - notice(count).length - 2;
    for (const [label, value] of entries(container)) {
      const space = left - label.length - 1;
      // An entry is cut only if leaving it out would waste most of the room.
      const isWorthCutting = space >= Math.max(Math.floor(room / 2), MIN_VALUE_CHARS);
      const written = isWorthCutting ? this.fit(value, space) : this.#whole(value, space);
      if (written === undefined) break;
      kept.push(label + written);
      left = space - written.length;
    }
    if (kept.length < count) kept.push(notice(count - kept.length));
    return enclose(container, kept);
  }

  /** The JSON of `value`, or nothing as soon as it proves longer than `room`. */
  #whole(value: unknown, room: number): string | undefined {
    if (!isContainer(value)) {
      const written = JSON.stringify(value);
      return written.length <= room ? written : undefined;
    }
    if (room <= (this.#longerThan.get(value) ?? 1)) return undefined;
    const kept: string[] = [];
    let left = room - 1;
    for (const [label, member] of entries(value)) {
      left -= label.length + 1;
      const written = this.#whole(member, left);
      if (written === undefined) {
        this.#longerThan.set(value, room);
        return undefined;
      }
      kept.push(label + written);
      left -= written.length;
    }
    return enclose(value, kept);
  }
}

function fitString(text: string, room: number): string {
  for (let kept = start(text, room); ; ) {
    const written = JSON.stringify(`${kept}[cut: ${text.length - kept.length} of ${text.length} characters left out]`);
    if (written.length <= room || !kept) return written;
    kept = start(text, Math.floor((kept.length * room) / written.length) - 1); // escapes make the JSON longer
  }
}

/** The first characters, without half of a surrogate pair, which providers refuse. */
function start(text: string, length: number): string {
  return text.slice(0, Math.max(0, length)).replace(/[\uD800-\uDBFF]$/, "");
}

function isContainer(value: unknown): value is object {
  return typeof value === "object" && value !== null;
}

/** Each value, after the text that goes before it: a member's name, or nothing for an item. */
function* entries(container: object): Generator<[string, unknown]> {
  if (Array.isArray(container)) for (const item of container) yield ["", item];
  else for (const [name, value] of Object.entries(container)) yield [`${JSON.stringify(name)}:`, value];
}

function enclose(container: object, written: string[]): string {
  return Array.isArray(container) ? `[${written.join(",")}]` : `{${written.join(",")}}`;
}
