// The batch on show. Its outline names its calls, of which a turn may yet get more; its events bring their results.

const OUTLINE_MS = 1000;

class BatchView {
  #left = new AbortController();
  #results = new Map();
  #outline;
  #problem;
  #done;
  #arrived;
  #drawnSpan;
  #frame;

  constructor(id) {
    this.id = id;
    this.#keepOutline();
    this.#follow();
  }

  close() {
    this.#left.abort();
    cancelAnimationFrame(this.#frame);
  }

  redraw() {
    this.#drawnSpan = null;
    cancelAnimationFrame(this.#frame);
    if (!this.#left.signal.aborted) this.#frame = requestAnimationFrame(() => this.#animate());
  }

  #keepOutline() {
    return this.#until(() => this.#done && this.#outline, async () => {
      this.#outline = await read(`v1/status/batches/${encodeURIComponent(this.id)}`);
      this.#arrived ??= performance.now() - this.#outline.duration_ms;
    });
  }

  #follow() {
    const headers = {};
    return this.#until(() => this.#done, async () => {
      const path = `v1/batches/${encodeURIComponent(this.id)}/events`;
      for await (const { event, id, data } of eventsOf(await request(path, { headers, signal: this.#left.signal }))) {
        const fields = data && parse(data);
        if (id) headers["Last-Event-ID"] = id;
        if (event === "result") this.#results.set(fields.index, fields);
        if (event === "done") this.#done = fields;
        this.redraw();
      }
    });
  }

  /** Outlasts a lost connection or a restarted worker, but not a refusal. */
  async #until(isOver, step) {
    while (!isOver() && !this.#left.signal.aborted) {
      try {
        await step();
        this.#problem = null;
      } catch (error) {
        this.#problem = error;
      }
      this.redraw();
      if (this.#problem?.status < 500) return;
      await pause(OUTLINE_MS);
    }
  }

  #animate() {
    const place = byId("batch");
    if (!this.#outline) return this.#problem && draw(place, notice("Cannot show this batch", this.#problem.message));
    const isLive = !this.#done && this.#outline.state === "running" && !this.#problem;
    const now = this.#done?.duration_ms ?? (isLive ? performance.now() - this.#arrived : this.#outline.duration_ms);
    const ticks = ticksTo(now);
    place.style.setProperty("--now", now);
    if (ticks.at(-1) !== this.#drawnSpan) draw(place, this.#contents(ticks));
    this.#drawnSpan = ticks.at(-1);
    if (isLive) this.#frame = requestAnimationFrame(() => this.#animate());
  }

  #contents(ticks) {
    const known = new Map([...this.#outline.calls.map((call) => [call.index, call]), ...this.#results]);
    const calls = [...known.values()].sort((one, other) => one.index - other.index);
    const chosen = known.get(Number(opened().call));
    const done = this.#done;
    const state = done?.error?.kind === "outcome_unknown" ? "lost" : done ? "done" : this.#outline.state;
    const batch = { ...this.#outline, ...done, state };
    const about = [batch.client, dateAndTime(batch.opened_at), done && duration(done.duration_ms)];
    return [
      el("div.heading",
        el("h2", "Batch ", el("code", this.id)),
        el("span.quiet", about.filter(Boolean).join(" · ")),
        pill(batchTone(batch), batchCounts(batch))),
      el("p.bad", done?.error?.message ?? (!done && this.#problem?.message)),
      waterfall(this.id, calls, ticks, chosen),
      chosen ? callDetails(chosen) : legend(),
    ];
  }
}
