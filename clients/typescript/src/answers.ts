/** A call's result as text of a bounded length, and images. The rules are those by which the gateway writes a turn. */

import { isDeepStrictEqual as isEqual } from "node:util";
import { isObject, type JsonObject, parseOrText } from "./json.js";
import type { ContentBlock, Result } from "./results.js";
import { cut, share } from "./truncation.js";

const BINARY_LEFT_OUT = "[binary data left out]";
const MAX_WORD_CHARS = 16;
const IMAGE_TYPES = new Set(["image/png", "image/jpeg", "image/gif", "image/webp"]);
const MAX_IMAGES = 100;
const MAX_IMAGE_BASE64_CHARS = 5_000_000;

/** The binary data of a content block. */
export interface Media {
  readonly mediaType: string;
  readonly base64: string;
}

/** How many characters of results a model is given. */
export interface Room {
  /** For one result. By default 50,000. */
  maxResultChars?: number | undefined;
  /** For all the results of a turn, of which the longest are cut first. By default 400,000. */
  maxTurnChars?: number | undefined;
}

/** What a model is told of one call. The parts are kept apart so that each can be cut in its own way. */
export class Answer {
  readonly images: Media[] = [];
  readonly isError: boolean;
  /** The tool's own cap on the text. */
  readonly cap: number;
  #prose: string;
  /** The JSON of a result that is no string. */
  #json = "";
  /** Links, the text of resources, and a line for each piece of media that is left out. */
  #notes = "";

  /** `takes` says whether the model can be given a piece of media. The text tells of any that it cannot. */
  constructor({ result = null, error, content, maxResultChars }: Result, takes = (_: Media) => false) {
    this.isError = Boolean(error);
    this.cap = maxResultChars ?? Infinity;
    if (error) {
      this.#prose = `Error (${error.kind}${error.mayHaveRun ? ", and the call may have taken effect" : ""}): ${error.message}`;
    } else {
      [this.#prose, this.#json] = proseAndJson(result, content ?? []);
    }
    this.#attach(content ?? [], takes);
  }

  get text(): string {
    return [this.#prose, this.#json, this.#notes].filter(Boolean).join("\n");
  }

  /** Cut `text` to `limit` characters. */
  shorten(limit: number): this {
    if (this.text.length <= limit) return this;
    const sizes = [this.#prose.length, this.#json.length, this.#notes.length];
    const lineBreaks = sizes.filter(Boolean).length - 1;
    const [prose = 0, json = 0, notes = 0] = share(sizes, Math.max(0, limit - lineBreaks));
    [this.#prose, this.#json, this.#notes] = [cut(this.#prose, prose), cut(this.#json, json), cut(this.#notes, notes)];
    return this;
  }

  /** Gemini takes a result as a value, but reads a `$ref` member in it as naming media. That one goes as text. */
  geminiResponse(): JsonObject {
    if (this.isError) return { error: this.text };
    const isText = this.#prose || this.#notes || this.#json.includes('"$ref":');
    return { output: isText ? this.text : parseOrText(this.#json) };
  }

  /** Add the blocks that are not text. */
  #attach(blocks: readonly ContentBlock[], takes: (media: Media) => boolean): void {
    const notes: string[] = [];
    const encoded = new Set<string>();
    for (const block of blocks) {
      const media = mediaOf(block);
      if (media?.base64) encoded.add(media.base64);
      if (!media) notes.push(describe(block));
      else if (!this.isError && takes(media)) this.images.push(media);
      else notes.push(decodeText(media) || `[${block.type} left out: ${media.mediaType}]`);
    }
    this.#notes = notes.filter(Boolean).join("\n");
    if (encoded.size > 0) [this.#prose, this.#json] = [without(encoded, this.#prose), without(encoded, this.#json)];
  }
}

/** Cut each text to its tool's cap and to the room for one, and then the longest ones, evenly, until all fit. */
export function shortenAll(answers: Answer[], { maxResultChars = 50_000, maxTurnChars = 400_000 }: Room): Answer[] {
  const wanted = answers.map((answer) => Math.min(answer.text.length, answer.cap, maxResultChars));
  const limits = share(wanted, maxTurnChars);
  return answers.map((answer, n) => answer.shorten(limits[n] as number));
}

/** A function that accepts the images that providers take, up to their number for one turn. */
export function imageAdmission(): (media: Media) => boolean {
  let count = 0;
  return ({ mediaType, base64 }) =>
    IMAGE_TYPES.has(mediaType) && base64.length > 0 && base64.length <= MAX_IMAGE_BASE64_CHARS && ++count <= MAX_IMAGES;
}

/** Beside a result, the text of its blocks is shown too, unless one only repeats the other. */
function proseAndJson(result: unknown, blocks: readonly ContentBlock[]): [string, string] {
  const texts = blocks.filter((block) => block.type === "text").map((block) => String(block.text ?? ""));
  const prose = texts.join("\n");
  if (typeof result === "string") return [prose && prose !== result ? `${prose}\n${result}` : result, ""];
  if (blocks.length === 0) return ["", JSON.stringify(result)];
  // Servers wrap their content in an object, as `structuredContent` had to be one.
  const members = isObject(result) ? Object.values(result) : undefined;
  const wrappers = texts.length > 0 ? [[blocks], [prose], []] : [[blocks]];
  if (wrappers.some((it) => isEqual(members, it))) return [prose, ""];
  const parsed = texts.map(parseOrText);
  const readings = [prose, parseOrText(prose), texts, parsed];
  const isRepeated = [result, ...(members ?? [])].some((value) => readings.some((it) => isEqual(it, value)));
  return [isRepeated ? "" : texts.filter((_, n) => !isEqual(parsed[n], result)).join("\n"), JSON.stringify(result)];
}

function mediaOf(block: ContentBlock): Media | undefined {
  const [source, base64] = isObject(block.resource) ? [block.resource, block.resource.blob] : [block, block.data];
  if (typeof base64 !== "string") return undefined;
  const mediaType = String(source.mimeType || "unknown type")
    .replace(/;.*/s, "")
    .trim()
    .toLowerCase();
  return { mediaType: mediaType === "image/jpg" ? "image/jpeg" : mediaType, base64 };
}

/** A block without binary data. One of text has been dealt with already. */
function describe(block: ContentBlock): string {
  if (block.type === "text") return "";
  const text = (isObject(block.resource) ? block.resource.text : undefined) ?? block.text;
  if (text !== undefined) return String(text);
  if (block.type !== "resource_link") return `[${block.type} left out: ${block.mimeType || "unknown type"}]`;
  return `[link: ${String(block.uri).replace(/^(data:[^,]*).*/s, `$1,${BINARY_LEFT_OUT}`)}]`;
}

/** A text file that came as a blob. */
function decodeText({ mediaType, base64 }: Media): string {
  return mediaType.startsWith("text/") || mediaType === "application/json"
    ? Buffer.from(base64, "base64").toString()
    : "";
}

/** Replace each copy of these base64 strings. Short words are not even looked up. */
function without(encoded: Set<string>, text: string): string {
  const shortest = [...encoded].reduce((least, it) => Math.min(least, it.length), MAX_WORD_CHARS);
  return text.replace(/[A-Za-z0-9+/]+=*/g, (run) =>
    run.length >= shortest && encoded.has(run) ? BINARY_LEFT_OUT : run,
  );
}
