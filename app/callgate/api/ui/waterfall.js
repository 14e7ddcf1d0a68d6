// A batch's calls on one time axis. Bars are placed by CSS from --from, --to and --span, in milliseconds.

const MAX_TICKS = 6;

/** Round numbers from 0 to at least `ms`. */
function ticksTo(ms) {
  const unit = [3_600_000, 60_000].find((size) => ms > MAX_TICKS * size / 2) ?? 1;
  const least = Math.max(1, ms / unit / MAX_TICKS);
  const power = 10 ** Math.floor(Math.log10(least));
  const step = unit * power * [1, 2, 5, 10].find((factor) => factor * power >= least);
  return Array.from({ length: Math.max(1, Math.ceil(ms / step)) + 1 }, (_, place) => place * step);
}

function waterfall(batch, calls, ticks, chosen) {
  const labels = ticks.slice(0, -1).map((tick) => el("span", tick ? duration(tick) : "0"));
  const axis = el("div.row.axis", el("span", "Id"), el("span", "Tool"), el("span.track", labels), el("span", "Result"));
  const rows = calls.map((call) => {
    const isChosen = call === chosen;
    const row = link("a.row", { batch, call: isChosen ? null : call.index },
      clipped("code", call.id), clipped("code.quiet", call.name), el("span.track", bars(call)), verdict(call));
    return set(row, { ariaCurrent: isChosen });
  });
  return withVariables(el("div.waterfall", axis, rows), { span: ticks.at(-1), steps: ticks.length - 1 });
}

const callTone = ({ status, error }) => (!status ? "busy" : !error ? "good" : error.may_have_run ? "warn" : "bad");

/** Attempts are stored with a call's result, so an open call is one bar that grows with --now. */
function bars(call) {
  if (!call.status) return bar("open.busy", 0, "var(--now)");
  const { attempts_ms: attempts, started_ms: started } = call;
  const end = started + call.duration_ms;
  const last = attempts.length - 1;
  return [
    bar("wait", 0, end),
    attempts.map(([from, to], place) => bar(`attempt.${place < last ? "bad" : callTone(call)}`, from, to)),
    !attempts.length && bar(`mark.${callTone(call)}`, end, end),
  ];
}

const bar = (kind, from, to) => withVariables(el(`i.${kind}`), { from, to });

function verdict(call) {
  const remark = call.replayed ? "replayed" : call.attempts > 0 && duration(call.duration_ms);
  return el("span.verdict", pill(callTone(call), call.error?.kind ?? call.status ?? "open"), el("span.quiet", remark));
}

function legend() {
  const kinds = {
    wait: "waiting", "attempt.good": "ok", "attempt.bad": "failed", "attempt.warn": "failed, may have run",
    "mark.plain": "answered without an attempt", "open.busy": "not answered yet",
  };
  return el("div.legend.quiet", Object.entries(kinds).map(([kind, text]) => el("span", el(`i.${kind}`), text)));
}

function callDetails(call) {
  const times = call.attempts_ms?.map(([from, to]) => duration(to - from));
  return el("div.details",
    facts({
      Call: el("code", call.id),
      "Waited for": call.waited_for == null ? null : el("code", call.waited_for),
      Started: call.status && `at ${duration(call.started_ms)}`,
      Attempts: call.status && (times.join(", ") || "none"),
      "HTTP status": call.error?.http_status,
      "May have run": call.error && (call.error.may_have_run ? "yes" : "no"),
      Key: call.key_digest && link("a", { key: call.key_digest }, el("code", `${call.key_digest.slice(0, 16)}…`)),
    }),
    call.status && outcome(call));
}
