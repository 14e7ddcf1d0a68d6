// Everything that /v1/status tells.

const STORE_DOWN = ["Not known", "The store cannot be reached."];
const BATCH_TONES = { running: "busy", lost: "bad" };

function drawOverview(status, batchId) {
  draw(byId("version"), status.worker.version);
  draw(byId("tiles"), tiles(status));
  draw(byId("batches"), recentBatches(status.batches, batchId));
  draw(byId("backends"), backendsAndTools(status));
}

function tiles({ store, backends, tools, uncertain_writes: uncertain, uncertain_total: total }) {
  const tile = (tone, title, figure, remark) =>
    el(`div.card.tile.${tone}`, el("h2", title), el("strong", figure), clipped("span.quiet", remark));
  const names = (things) => [...new Set(things.map((it) => it.name ?? it.tool))].join(", ");
  const down = backends.filter((backend) => !backend.up);
  const open = tools.filter((tool) => tool.breaker.state === "open");
  const [storeName, reach] = store.type === "redis" ? ["Redis", "shared by all workers"] : ["Embedded", "this process only"];
  return [
    store.problem ? tile("bad", "Store", "Down", store.problem) : tile("good", "Store", storeName, reach),
    tile(down.length ? "bad" : "good", "Backends up", `${backends.length - down.length} of ${backends.length}`,
      down.length ? `down: ${names(down)}` : "none is down"),
    tile(open.length ? "bad" : "good", "Open breakers", open.length, names(open) || `of ${tools.length} tools`),
    tile(total === 0 ? "good" : "warn", "Uncertain writes", total?.toLocaleString() ?? "?",
      uncertain ? names(uncertain) || "nothing to resolve" : "not known"),
  ];
}

const batchTone = (batch) => BATCH_TONES[batch.state] ?? (batch.failed ? "warn" : "good");

function batchCounts({ succeeded, failed, state }) {
  const counts = [(succeeded || !failed) && `${succeeded} ok`, failed && `${failed} failed`, state !== "done" && state];
  return counts.filter(Boolean).join(" · ");
}

function recentBatches(batches, batchId) {
  if (!batches) return notice(...STORE_DOWN);
  if (!batches.length) return notice("None yet", "Batches appear here as they arrive.");
  return batches.map((batch) => {
    const entry = link(`a.${batchTone(batch)}`, { batch: batch.batch_id, call: null },
      el("span.clipped", el("code", batch.batch_id.slice(0, 8)), " ", batch.client),
      el("span.quiet", timeOfDay(batch.opened_at)),
      el("span.quiet", batchCounts(batch)),
      el("span.quiet", batch.state === "done" && duration(batch.duration_ms)));
    return set(entry, { ariaCurrent: batch.batch_id === batchId });
  });
}

function backendsAndTools({ backends, tools }) {
  if (!backends.length) return notice("None", "The configuration names no backend.");
  const groups = backends.map((backend) => [
    el("tr.backend",
      el("td", el("strong", backend.name), " ", el("span.quiet", backend.type)),
      el("td"),
      el("td.wide.bad", clipped("div", backend.problem ?? "")),
      el("td", limitsOf(backend)),
      el("td", backend.up ? pill("good", "up") : pill("bad", "down"))),
    tools.filter((tool) => tool.backend === backend.name).map((tool) =>
      toolRow(tool.name, tool.effect, tool.description, limitsOf(tool), toolState(tool))),
    Object.entries(backend.skipped).map(([name, reason]) => toolRow(name, "", reason, [], pill("warn", "skipped"))),
  ]);
  return table("table", ["Name", "Effect", "Description", "Limits in use", "State"], ...groups);
}

function toolRow(name, effect, description, limits, state) {
  return el("tr.tool",
    el("td", el("code", name)),
    el(effect === "write" ? "td" : "td.quiet", effect),
    el("td.wide", clipped("div.quiet", description)),
    el("td", limits),
    el("td", state));
}

function toolState({ breaker, paused_ms: paused }) {
  const left = (ms) => duration(Math.ceil(ms / 1000) * 1000);
  if (breaker.state === "open") {
    return pill("bad", `breaker open · ${breaker.retry_after_ms ? left(breaker.retry_after_ms) : "probe due"}`);
  }
  return paused ? pill("warn", `paused · ${left(paused)}`) : el("span.quiet", `breaker ${breaker.state}`);
}

function limitsOf({ limits, per }) {
  const perValue = Object.entries(per).map(([field, { max_concurrency: slots, rate_limit: rate }]) =>
    el("div.per.quiet", `${[slots && `${slots} at once`, rate].filter(Boolean).join(", ")} for each ${field}`));
  return [limits.map(meter), perValue];
}

function meter({ setting, allows, capacity, used }) {
  const gauge = withVariables(el("i"), { share: Math.min(1, used / capacity) });
  const text = `${used ?? "?"} of ${allows}${setting === "max_concurrency" ? " at once" : ""}`;
  return el(`span.meter.${used >= capacity ? "warn" : "busy"}`, gauge, text);
}
