-- A limit is a sorted set of tokens, each scored with the time at which its place is free again: the end of its lease
-- for a slot or a resource, the end of its window for a rate. The format's version is in the key's name.
--
-- Beside it, while it is contended, is a hash of the workers that wait for it, each with its number in the queue.
-- Free places go to those workers in that order. Otherwise the worker that frees a place, which hears of it first,
-- would always take it again. The field `offered` says since when a place has been kept for the first of them.

local OFFER_MS = 250 -- a worker that has not come for its place by then is taken to be gone

local function hold(key, token, ms)
  redis.call('ZADD', key, now + ms, token)
  keep_at_least(key, ms)
end

-- Returns the workers that are ahead of this one, the number that it has or would get, `offered`, and whether
-- any worker waits at all.
local function place_in_queue(waiters_key, worker)
  local fields, numbers, last, offered = redis.call('HGETALL', waiters_key), {}, 0, nil
  for i = 1, #fields, 2 do
    if fields[i] == 'offered' then
      offered = tonumber(fields[i + 1])
    else
      numbers[fields[i]] = tonumber(fields[i + 1])
      last = math.max(last, numbers[fields[i]])
    end
  end
  local ahead, own = {}, numbers[worker] or last + 1
  for other, number in pairs(numbers) do
    if number < own then
      ahead[#ahead + 1] = other
    end
  end
  table.sort(ahead, function(one, other) return numbers[one] < numbers[other] end)
  return ahead, own, offered, #fields > 0
end

-- Returns how long this worker must wait at most or, if it need not, nil, the room that it would leave, and
-- whether any worker waits.
local function wait_for_room(key, waiters_key, worker, capacity)
  local left = capacity - redis.call('ZCARD', key)
  local ahead, number, offered, is_contended = place_in_queue(waiters_key, worker)
  local wait_ms
  if left > #ahead then
    return nil, left - #ahead - 1, is_contended
  elseif left <= 0 then
    wait_ms = redis.call('ZRANGE', key, math.abs(left), math.abs(left), 'WITHSCORES')[2] - now
    redis.call('HDEL', waiters_key, 'offered')
  elseif not offered then
    wait_ms = OFFER_MS
    redis.call('HSET', waiters_key, 'offered', now)
    signal(key)
  elseif now < offered + OFFER_MS then
    wait_ms = offered + OFFER_MS - now
  else
    redis.call('HDEL', waiters_key, 'offered', unpack(ahead, 1, left))
    return wait_for_room(key, waiters_key, worker, capacity)
  end
  redis.call('HSET', waiters_key, worker, number)
  keep_at_least(waiters_key, wait_ms + 4 * OFFER_MS)
  return wait_ms
end

local function leave_queue(waiters_key, worker)
  local was_waiting = redis.call('HDEL', waiters_key, worker) == 1
  if was_waiting then
    redis.call('HDEL', waiters_key, 'offered')
  end
  return was_waiting
end

-- All or nothing. Each limit has two keys (itself and its waiters) and two arguments (its capacity, and how long a
-- place is held). Returns 0 and the least room left, or the number of a full limit and the longest wait for it.
function op.limits_take(keys, token, worker, ...)
  local terms, least_room, contended = { ... }, math.huge, {}
  for i = 1, #keys, 2 do
    redis.call('ZREMRANGEBYSCORE', keys[i], '-inf', now)
    if redis.call('ZSCORE', keys[i], token) then -- this command has arrived before
      return { 0, 0 }
    end
    local wait_ms, room, is_contended = wait_for_room(keys[i], keys[i + 1], worker, terms[i])
    if wait_ms then
      return { (i + 1) / 2, wait_ms }
    end
    least_room, contended[i] = math.min(least_room, room), is_contended
  end
  for i = 1, #keys, 2 do
    hold(keys[i], token, terms[i + 1])
    if contended[i] then
      leave_queue(keys[i + 1], worker)
    end
  end
  return { 0, least_room }
end

-- Also where the place has lapsed or Redis never heard of it: the attempt is running all the same.
function op.limits_renew(keys, token, lease_ms)
  for _, key in ipairs(keys) do
    hold(key, token, lease_ms)
  end
  return 1
end

-- Each limit has the same two keys, and its capacity as an argument. Release 0.1.0's workers do not list themselves
-- as waiting, so a limit that was full is signalled in any case.
function op.limits_release(keys, token, ...)
  local capacities = { ... }
  for i = 1, #keys, 2 do
    if redis.call('ZREM', keys[i], token) == 1 then
      local was_full = redis.call('ZCARD', keys[i]) + 1 >= tonumber(capacities[(i + 1) / 2])
      if was_full or redis.call('EXISTS', keys[i + 1]) == 1 then
        signal(keys[i])
      end
    end
  end
  return 1
end

function op.limits_leave(keys, worker)
  if leave_queue(keys[2], worker) and redis.call('EXISTS', keys[2]) == 1 then
    signal(keys[1])
  end
  return 1
end

function op.limits_used(keys)
  return redis.call('ZCOUNT', keys[1], now + 1, '+inf')
end
