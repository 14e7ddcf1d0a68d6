-- The files of this folder are joined into one script, so that one trip can carry many operations.
-- Each `op` is one transition: it takes its keys as a table, then its arguments.
-- Any of them may arrive twice or late, and must then do no harm. Each key that one writes must expire.

local VERSION = '1'
local CHANNEL = ARGV[1]
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local served = 0 -- bytes of results in the reply so far
local op = {}

local function check_version(version)
  if version and version ~= VERSION then
    error('a record has format ' .. version .. ', which this release cannot read')
  end
end

-- A user that may not publish loses only the signal: waiters also look again when a lease ends.
local function signal(topic)
  redis.pcall('PUBLISH', CHANNEL, topic)
end

local function keep_at_least(key, ms)
  if redis.call('PTTL', key) < tonumber(ms) then
    redis.call('PEXPIRE', key, ms)
  end
end

-- A write, because a Redis that is full or read-only still answers reads.
function op.probe(keys)
  redis.call('SET', keys[1], VERSION, 'PX', 1000)
  return 1
end
