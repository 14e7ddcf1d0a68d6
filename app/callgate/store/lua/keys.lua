-- An idempotency key is a hash:
--   v, args (a digest of the arguments), tool, client, claimed (when)
--   owner (a token), lease (when it ends)   while it is claimed
--   ended, result, error, content           once it holds an outcome
--   doubt                                   with an error: `claimed`, a space, and the token of the call that stored it
--   waiting                                 someone wants a signal when it changes
--   bar:<token>                             that token is revoked: it may neither claim nor record
-- keys[2], given for writes, lists the keys whose outcome is open or uncertain, by when they became or will become so.
--
-- Release 0.1.0 frees a key by deleting the fields that it knows, which leaves `doubt` behind. That is why `doubt`
-- repeats `claimed`: it counts only with the claim that it was written under.

local KEY_FORMAT = '1'
local REVOKED_MS = 60 * 60 * 1000 -- far longer than a command can linger in the network
local LARGE_BYTES = 32 * 1024 -- a larger outcome is sent only to a worker that has made room for it
local MAX_UNCERTAIN = 1000

-- What a call finds: nothing if it may run, and then also the owner whose lapsed claim it would take over.
-- A call whose arguments are not known gives '' for them, and matches any.
local function look(key, args, repeatable, token, any_size)
  local format, stored_args, owner, lease, ended, is_revoked =
    fields_of(key, 'v', 'args', 'owner', 'lease', 'ended', 'bar:' .. token)
  check_format(format, KEY_FORMAT)
  if is_revoked then
    return { 'barred' }
  elseif not stored_args then
    return nil
  elseif stored_args ~= args and args ~= '' then
    return { 'conflict' }
  elseif ended then
    local size = redis.call('HSTRLEN', key, 'result') + redis.call('HSTRLEN', key, 'content')
    if size > LARGE_BYTES and any_size ~= '1' then
      return { 'large', size }
    end
    local result, failure, content = fields_of(key, 'result', 'error', 'content')
    served = served + #result + #content
    return { 'outcome', result, failure, content }
  elseif owner == token then
    return { 'mine' }
  elseif tonumber(lease) > now then
    redis.call('HSET', key, 'waiting', 1)
    return { 'claimed', lease - now }
  elseif repeatable ~= '1' then
    return { 'lapsed' }
  end
  return nil, owner
end

function op.key_read(keys, args, repeatable, token, any_size)
  return look(keys[1], args, repeatable, token, any_size) or { 'free' }
end

-- Lists a write as uncertain from `since`, which for a running one is the end of its lease.
local function list_as_uncertain(keys, since, keep_ms)
  if keys[2] then
    redis.call('ZADD', keys[2], since, keys[1])
    keep_at_least(keys[2], keep_ms)
  end
end

local function unlist(keys)
  if keys[2] then
    redis.call('ZREM', keys[2], keys[1])
  end
end

function op.key_claim(keys, args, repeatable, token, lease_ms, keep_ms, tool, client, announce)
  local found, former_owner = look(keys[1], args, repeatable, token)
  if found then
    return found
  end
  redis.call('HSET', keys[1], 'v', KEY_FORMAT, 'args', args, 'tool', tool, 'client', client, 'claimed', now,
    'owner', token, 'lease', now + lease_ms)
  redis.call('PEXPIRE', keys[1], keep_ms)
  if former_owner then
    redis.call('HSET', keys[1], 'bar:' .. former_owner, 1)
  end
  list_as_uncertain(keys, now + lease_ms, keep_ms)
  if announce == '1' then -- duplicates that are queued for a limit can stop waiting for it
    signal(keys[1])
  end
  return { former_owner and 'taken_over' or 'mine' }
end

function op.key_renew(keys, token, lease_ms, keep_ms)
  if redis.call('HGET', keys[1], 'owner') ~= token then
    return 0
  end
  redis.call('HSET', keys[1], 'lease', now + lease_ms)
  redis.call('PEXPIRE', keys[1], keep_ms)
  list_as_uncertain(keys, now + lease_ms, keep_ms)
  return 1
end

local function store_outcome(keys, result, failure, content, is_awaited)
  redis.call('HSET', keys[1], 'ended', now, 'result', result, 'error', failure, 'content', content)
  redis.call('HDEL', keys[1], 'owner', 'lease', 'waiting', 'doubt')
  if is_awaited then
    signal(keys[1])
  end
end

-- A free key takes the outcome too: the claim may have been lost with Redis's data, or made while Redis was down.
function op.key_record(keys, token, keep_ms, args, tool, client, result, failure, content)
  local format, claimed, owner, is_awaited, is_revoked =
    fields_of(keys[1], 'v', 'claimed', 'owner', 'waiting', 'bar:' .. token)
  check_format(format, KEY_FORMAT)
  if is_revoked or (claimed and owner ~= token) then
    return 0
  end
  store_outcome(keys, result, failure, content, is_awaited)
  if not claimed then
    redis.call('HSET', keys[1], 'v', KEY_FORMAT, 'args', args, 'tool', tool, 'client', client, 'claimed', now)
  end
  redis.call('PEXPIRE', keys[1], keep_ms)
  if failure == '' then
    unlist(keys)
  elseif keys[2] then
    redis.call('HSET', keys[1], 'doubt', redis.call('HGET', keys[1], 'claimed') .. ' ' .. token)
    list_as_uncertain(keys, now, keep_ms)
    redis.call('ZREMRANGEBYRANK', keys[2], 0, -MAX_UNCERTAIN - 1)
  end
  return 1
end

-- Revoked tokens are kept: their commands may still be on the way to Redis.
local function free_key(keys)
  local is_awaited = redis.call('HGET', keys[1], 'waiting')
  redis.call('HDEL', keys[1], 'args', 'tool', 'client', 'claimed', 'owner', 'lease', 'waiting',
    'ended', 'result', 'error', 'content', 'doubt')
  if redis.call('HLEN', keys[1]) == 1 then
    redis.call('DEL', keys[1])
  end
  unlist(keys)
  if is_awaited then
    signal(keys[1])
  end
end

-- With `revoke`, the claim's own reply never came, so that claim may reach Redis even after this.
function op.key_release(keys, token, revoke)
  local format, owner = fields_of(keys[1], 'v', 'owner')
  check_format(format, KEY_FORMAT)
  if revoke == '1' then
    redis.call('HSET', keys[1], 'v', KEY_FORMAT, 'bar:' .. token, 1)
    if not format then
      redis.call('PEXPIRE', keys[1], REVOKED_MS)
    end
  end
  if owner == token then
    free_key(keys)
  end
  return 1
end

-- Whether the key is uncertain because of this token's attempt, and whether someone waits for it to change.
-- A late answer can overtake the record of its own timeout, and then still finds its claim.
local function holds_doubt_of(key, token)
  local format, claimed, owner, doubt, is_awaited = fields_of(key, 'v', 'claimed', 'owner', 'doubt', 'waiting')
  check_format(format, KEY_FORMAT)
  return claimed and (owner == token or doubt == claimed .. ' ' .. token), is_awaited
end

function op.key_late_success(keys, token, keep_ms, result, content)
  local is_ours, is_awaited = holds_doubt_of(keys[1], token)
  if not is_ours then
    return 0
  end
  store_outcome(keys, result, '', content, is_awaited)
  redis.call('PEXPIRE', keys[1], keep_ms)
  unlist(keys)
  return 1
end

-- The token is revoked, or a late copy of its timeout's record would make the free key uncertain again.
function op.key_late_refusal(keys, token)
  if not holds_doubt_of(keys[1], token) then
    return 0
  end
  redis.call('HSET', keys[1], 'bar:' .. token, 1)
  free_key(keys)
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
  local format, lease, tool, client, claimed, ended, failure =
    fields_of(key, 'v', 'lease', 'tool', 'client', 'claimed', 'ended', 'error')
  check_format(format, KEY_FORMAT)
  if not claimed then
    return nil
  end
  local state = ended and 'ended' or tonumber(lease) > now and 'running' or 'lapsed'
  local result = with_result and redis.call('HGET', key, 'result')
  return { state, tool, client, claimed, ended, failure, redis.call('PTTL', key), result }, state
end

function op.key_inspect(keys, with_result)
  local found = describe_key(keys[1], with_result == '1')
  if not found and redis.call('ZSCORE', keys[2], keys[1]) then -- it has expired
    unlist(keys)
  end
  return found
end

function op.key_free(keys)
  local _, state = describe_key(keys[1], false)
  if state and state ~= 'running' then
    free_key(keys)
  end
  return state
end

function op.key_uncertain(keys, count)
  return redis.call('ZREVRANGEBYSCORE', keys[1], now, '-inf', 'WITHSCORES', 'LIMIT', 0, count)
end

-- Returns the claims of one shard that have lapsed since the last sweep by any worker. keys[1] is the shard's list of
-- uncertain writes and keys[2] the time of that sweep. A lease always ends in the future, so none is missed.
function op.key_sweep(keys)
  local lapsed = {}
  local listed = redis.call('ZRANGEBYSCORE', keys[1], '(' .. (redis.call('GET', keys[2]) or 0), now)
  for _, key in ipairs(listed) do
    local owner, tool, client = fields_of(key, 'owner', 'tool', 'client')
    if owner then
      lapsed[#lapsed + 1] = { key, tool, client }
    end
  end
  if #listed > 0 then
    redis.call('SET', keys[2], now, 'PX', math.max(redis.call('PTTL', keys[1]), 1))
  end
  return lapsed
end
