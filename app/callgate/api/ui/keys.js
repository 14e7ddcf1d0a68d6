// The dialog that shows what a key holds, and frees it.

const WORKER_LOST = "Its worker was lost before it recorded an outcome.";

const keyPath = (digest) => `v1/keys/${encodeURIComponent(digest)}`;

function keyState(key) {
  if (key.state === "lapsed") return pill("warn", "outcome_unknown");
  return pill(callTone(key), key.error?.kind ?? key.status ?? key.state);
}

function keyContents(key) {
  return [
    facts({
      State: keyState(key),
      Tool: el("code", key.tool),
      Client: key.client,
      Started: dateAndTime(key.claimed_at),
      Ended: dateAndTime(key.ended_at),
      "Expires in": duration(key.expires_in_ms),
    }),
    key.status && outcome(key),
    key.state === "lapsed" && el("pre", WORKER_LOST),
    el("p.quiet", "An HTTP backend was sent this digest as Idempotency-Key. Look for it there to learn what happened."),
  ];
}

/** Shows what `learn` finds out, unless another key was opened meanwhile. */
async function tellOfKey(digest, learn) {
  const { contents, canFree } = await learn().catch((error) => ({ contents: el("p.bad", error.message) }));
  if (digest !== opened().key) return;
  draw(byId("key-contents"), el("h2", "Key"), el("code.digest", digest), contents);
  byId("free").reset();
  byId("free").hidden = !canFree;
  byId("key").showModal();
}

function showKey(digest) {
  byId("free").hidden = true; // it must never act on a key other than the one on show
  if (!digest) return byId("key").close();
  return tellOfKey(digest, async () => {
    const key = await read(keyPath(digest));
    return { contents: keyContents(key), canFree: key.state !== "running" };
  });
}

function freeKey(digest) {
  return tellOfKey(digest, async () => {
    await request(keyPath(digest), { method: "DELETE" });
    return { contents: el("p.good", "Freed. The next call with this key will run.") };
  });
}
