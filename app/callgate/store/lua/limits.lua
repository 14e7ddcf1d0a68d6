-- A limit is a sorted set of tokens, each scored with the time at which its place is free again: the end of its lease
-- for a slot or a resource, the end of its window for a rate. The format's version is in the key's name.

local function hold(key, token, ms)
  redis.call('ZADD', key, now + ms, token)
  keep_at_least(key, ms)
end

-- All or nothing. For each key the arguments give a capacity and how long a place is held.
-- Returns 0 and the least room left, or the number of a full limit and the time until it has room at the latest.
function op.limits_take(keys, token, ...)
  local terms, room = { ... }, math.huge
  for i, key in ipairs(keys) do
    redis.call('ZREMRANGEBYSCORE', key, '-inf', now)
    local left = terms[2 * i - 1] - redis.call('ZCARD', key)
    if left <= 0 and not redis.call('ZSCORE', key, token) then
      local blocking = math.abs(left)
      return { i, redis.call('ZRANGE', key, blocking, blocking, 'WITHSCORES')[2] - now }
    end
    room = math.min(room, left - 1)
  end
  for i, key in ipairs(keys) do
    hold(key, token, terms[2 * i])
  end
  return { 0, room }
end

-- Also where the place has lapsed or Redis never heard of it: the attempt is running all the same.
function op.limits_renew(keys, token, lease_ms)
  for _, key in ipairs(keys) do
    hold(key, token, lease_ms)
  end
  return 1
end

-- For each key the arguments give its capacity. Nobody can be waiting for a limit that was not full.
function op.limits_release(keys, token, ...)
  local capacities = { ... }
  for i, key in ipairs(keys) do
    if redis.call('ZREM', key, token) == 1 and redis.call('ZCARD', key) + 1 >= tonumber(capacities[i]) then
      signal(key)
    end
  end
  return 1
end

function op.limits_used(keys)
  return redis.call('ZCOUNT', keys[1], now + 1, '+inf')
end
