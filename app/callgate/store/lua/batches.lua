-- A batch is a hash:
--   v, client, opened (when it arrived), lease (when its worker's ends)
--   calls              one line of JSON for each call
--   count, 0, 1, 2…    its events, by id; ok and failed count the results among them
--   ended              when `done` was stored
--   sealed, cancel, watched (a reader wants a signal for each change)

local PAGE_BYTES = 256 * 1024
local PAGE_EVENTS = 500

-- Stores those of the events, numbered from `first`, that come after the `count` stored ones. Returns the new count.
local function store_events(key, fields, held, first, events, ttl_ms, running_ms)
  local count, ok, failed, ended = tonumber(held[2]) or 0, tonumber(held[3]) or 0, tonumber(held[4]) or 0, false
  for i = count - first + 1, #events do
    local verdict = string.match(events[i], '^result %d+ (%d)')
    ok, failed = ok + (verdict == '1' and 1 or 0), failed + (verdict == '0' and 1 or 0)
    ended = string.sub(events[i], 1, 4) == 'done'
    fields[#fields + 1] = count
    fields[#fields + 1] = events[i]
    count = count + 1
  end
  if ended then
    fields[#fields + 1] = 'ended'
    fields[#fields + 1] = now
  end
  redis.call('HSET', key, 'count', count, 'ok', ok, 'failed', failed, unpack(fields))
  redis.call('PEXPIRE', key, ended and ttl_ms or ttl_ms + running_ms)
  if held[5] then
    signal(key)
  end
  return count
end

local function read_batch(key, ...)
  local held = redis.call('HMGET', key, 'v', 'count', 'ok', 'failed', 'watched', 'ended', ...)
  check_version(held[1])
  return held
end

-- The owner's one operation: it opens the batch, adds calls and events, and renews the lease.
-- Returns the batch's state and how many events it has. `behind` means that Redis has lost some of what it had.
function op.batch_append(keys, client, age_ms, lease_ms, ttl_ms, calls_at, calls, first, ...)
  local key, held = keys[1], read_batch(keys[1], 'sealed', 'cancel', 'calls_size')
  local count, calls_size = tonumber(held[2]) or 0, tonumber(held[9]) or 0
  calls_at = tonumber(calls_at)
  if held[6] then
    return { held[7] and 'sealed' or 'ok', count }
  elseif tonumber(first) > count or calls_at > calls_size then
    return { 'behind', count }
  end
  local fields = { 'lease', now + lease_ms }
  if not held[1] then
    fields = { 'lease', now + lease_ms, 'v', VERSION, 'client', client, 'opened', now - age_ms }
  end
  if calls_at + #calls > calls_size then
    local known = calls_at > 0 and string.sub(redis.call('HGET', key, 'calls'), 1, calls_at) or ''
    fields = { 'calls', known .. calls, 'calls_size', calls_at + #calls, unpack(fields) }
  end
  return { held[8] and 'cancelled' or 'ok', store_events(key, fields, held, first, { ... }, ttl_ms, 4 * lease_ms) }
end

-- Returns the batch's head, a page of events from `first` (none if that is negative) and, if asked for, its calls.
function op.batch_read(keys, first, watch, with_calls)
  local key, held = keys[1], read_batch(keys[1], 'client', 'opened', 'lease', 'sealed')
  if not held[1] then
    return nil
  end
  if watch == '1' and not held[5] and not held[6] then
    redis.call('HSET', key, 'watched', 1)
  end
  local events, size = {}, 0
  first = tonumber(first)
  while first >= 0 and first + #events < tonumber(held[2]) and size < PAGE_BYTES and #events < PAGE_EVENTS do
    events[#events + 1] = redis.call('HGET', key, first + #events)
    size = size + #events[#events]
  end
  served = served + size
  local head = { now, held[8], held[9], held[6] or 0, held[2], held[3], held[4], held[10] or 0 }
  return { held[7], head, events, with_calls == '1' and redis.call('HGET', key, 'calls') or '' }
end

-- A reader ends a dead worker's batch, unless the worker has shown a sign of life since the reader saw `lease`.
-- `entries` are the closing events, each behind its length, since there may be too many for separate arguments.
function op.batch_seal(keys, lease, ttl_ms, entries)
  local key, held = keys[1], read_batch(keys[1], 'lease')
  if held[6] or held[7] ~= lease then
    return 0
  end
  local at = 1
  while at <= #entries do
    local _, last, size = string.find(entries, '^(%d+) ', at)
    at = last + size + 1
    store_events(key, { 'sealed', 1 }, held, held[2], { string.sub(entries, last + 1, at - 1) }, ttl_ms, 0)
    held = read_batch(key)
  end
  signal('owner:' .. key)
  return 1
end

function op.batch_cancel(keys)
  local held = read_batch(keys[1])
  if held[1] and not held[6] then
    redis.call('HSET', keys[1], 'cancel', 1)
    signal('owner:' .. keys[1])
  end
  return 1
end

-- The newest batches of all workers: a sorted set of ids. The arguments give each one's age and id.
function op.recent_add(keys, size, ttl_ms, ...)
  local batches = { ... }
  for i = 1, #batches, 2 do
    redis.call('ZADD', keys[1], now - batches[i], batches[i + 1])
  end
  redis.call('ZREMRANGEBYRANK', keys[1], 0, -size - 1)
  keep_at_least(keys[1], ttl_ms)
  return 1
end

function op.recent_read(keys)
  return redis.call('ZREVRANGE', keys[1], 0, -1)
end
