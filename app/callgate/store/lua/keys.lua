-- An idempotency key is a hash:
--   v, args (a digest of the arguments), tool, client, claimed (when)
--   owner, lease (when it ends)      while it is claimed
--   ended, result, error, content    once it holds an outcome
--   waiting                          someone wants a signal when it changes
--   bar:<token>                      that token may neither claim nor record
-- keys[2], given for writes, lists the keys whose fate is open or uncertain, by when they became or will become so.

local BAR_MS = 60 * 60 * 1000 -- far longer than a command can linger in the network
local MAX_UNCERTAIN = 1000

-- What a call finds: nothing if it may run, and then also the owner whose lapsed claim it would take over.
local function look(key, args, repeatable, token)
  local held = redis.call('HMGET', key, 'v', 'args', 'owner', 'lease', 'ended', 'bar:' .. token)
  check_version(held[1])
  if held[6] then
    return { 'barred' }
  elseif not held[2] then
    return nil
  elseif held[2] ~= args then
    return { 'conflict' }
  elseif held[5] then
    local outcome = redis.call('HMGET', key, 'result', 'error', 'content')
    served = served + #outcome[1] + #outcome[3]
    return { 'outcome', unpack(outcome) }
  elseif held[3] == token then
    return { 'mine' }
  elseif tonumber(held[4]) > now then
    redis.call('HSET', key, 'waiting', 1)
    return { 'claimed', held[4] - now }
  elseif repeatable ~= '1' then
    return { 'lapsed' }
  end
  return nil, held[3]
end

function op.key_read(keys, args, repeatable, token)
  return look(keys[1], args, repeatable, token) or { 'free' }
end

function op.key_claim(keys, args, repeatable, token, lease_ms, keep_ms, tool, client, announce)
  local found, former = look(keys[1], args, repeatable, token)
  if found then
    return found
  end
  redis.call('HSET', keys[1], 'v', VERSION, 'args', args, 'tool', tool, 'client', client, 'claimed', now,
    'owner', token, 'lease', now + lease_ms)
  redis.call('PEXPIRE', keys[1], keep_ms)
  if former then
    redis.call('HSET', keys[1], 'bar:' .. former, 1)
  end
  if keys[2] then
    redis.call('ZADD', keys[2], now + lease_ms, keys[1])
    keep_at_least(keys[2], keep_ms)
  end
  if announce == '1' then -- duplicates that queue for a limit need not go on doing so
    signal(keys[1])
  end
  return { former and 'taken_over' or 'mine' }
end

function op.key_renew(keys, token, lease_ms, keep_ms)
  if redis.call('HGET', keys[1], 'owner') ~= token then
    return 0
  end
  redis.call('HSET', keys[1], 'lease', now + lease_ms)
  redis.call('PEXPIRE', keys[1], keep_ms)
  if keys[2] then
    redis.call('ZADD', keys[2], now + lease_ms, keys[1])
    keep_at_least(keys[2], keep_ms)
  end
  return 1
end

-- A free key takes the outcome too: the claim may have been lost with Redis's data, or made while it was down.
function op.key_record(keys, token, keep_ms, args, tool, client, result, failure, content)
  local held = redis.call('HMGET', keys[1], 'v', 'args', 'owner', 'waiting', 'bar:' .. token)
  check_version(held[1])
  if held[5] or (held[2] and held[3] ~= token) then
    return 0
  end
  redis.call('HSET', keys[1], 'ended', now, 'result', result, 'error', failure, 'content', content)
  if held[2] then
    redis.call('HDEL', keys[1], 'owner', 'lease', 'waiting')
  else
    redis.call('HSET', keys[1], 'v', VERSION, 'args', args, 'tool', tool, 'client', client, 'claimed', now)
  end
  redis.call('PEXPIRE', keys[1], keep_ms)
  if keys[2] and failure == '' then
    redis.call('ZREM', keys[2], keys[1])
  elseif keys[2] then
    redis.call('ZADD', keys[2], now, keys[1])
    redis.call('ZREMRANGEBYRANK', keys[2], 0, -MAX_UNCERTAIN - 1)
    keep_at_least(keys[2], keep_ms)
  end
  if held[4] then
    signal(keys[1])
  end
  return 1
end

-- Bars stay, for the commands that they wait for.
local function free_key(keys)
  local waiting = redis.call('HGET', keys[1], 'waiting')
  redis.call('HDEL', keys[1], 'args', 'tool', 'client', 'claimed', 'owner', 'lease', 'waiting',
    'ended', 'result', 'error', 'content')
  if redis.call('HLEN', keys[1]) == 1 then
    redis.call('DEL', keys[1])
  end
  if keys[2] then
    redis.call('ZREM', keys[2], keys[1])
  end
  if waiting then
    signal(keys[1])
  end
end

-- With `bar`, the claim's own reply never came, so it may reach Redis even after this.
function op.key_release(keys, token, bar)
  local held = redis.call('HMGET', keys[1], 'v', 'owner')
  check_version(held[1])
  if bar == '1' then
    redis.call('HSET', keys[1], 'v', VERSION, 'bar:' .. token, 1)
    if not held[1] then
      redis.call('PEXPIRE', keys[1], BAR_MS)
    end
  end
  if held[2] == token then
    free_key(keys)
  end
  return 1
end

function op.key_keep(keys, keep_ms)
  if redis.call('HEXISTS', keys[1], 'ended') == 1 then
    keep_at_least(keys[1], keep_ms)
  end
  return 1
end

-- For admins: state, tool, client, claimed, ended, error, time to live and, if asked for, result.
local function describe_key(key, with_result)
  local held = redis.call('HMGET', key, 'v', 'args', 'lease', 'tool', 'client', 'claimed', 'ended', 'error')
  check_version(held[1])
  if not held[2] then
    return nil
  end
  local state = held[7] and 'ended' or tonumber(held[3]) > now and 'running' or 'lapsed'
  local result = with_result and redis.call('HGET', key, 'result')
  return { state, held[4], held[5], held[6], held[7], held[8], redis.call('PTTL', key), result }
end

function op.key_inspect(keys, with_result)
  local found = describe_key(keys[1], with_result == '1')
  if not found and redis.call('ZSCORE', keys[2], keys[1]) then
    redis.call('ZREM', keys[2], keys[1])
  end
  return found
end

function op.key_free(keys)
  local found = describe_key(keys[1], false)
  if found and found[1] ~= 'running' then
    free_key(keys)
  end
  return found and found[1]
end

function op.key_uncertain(keys, count)
  return redis.call('ZREVRANGEBYSCORE', keys[1], now, '-inf', 'WITHSCORES', 'LIMIT', 0, count)
end
