-- ARGV holds, for each operation: its name, how many keys and arguments it takes, and those arguments.
-- Once the reply is large the rest is left undone, and the worker sends that again.

local replies, errors = {}, {}
local key_at, arg_at = 1, 2
while arg_at <= #ARGV and served < 8 * 1024 * 1024 do
  local key_end = key_at + tonumber(ARGV[arg_at + 1]) - 1
  local arg_end = arg_at + 2 + tonumber(ARGV[arg_at + 2])
  local ok, reply = pcall(op[ARGV[arg_at]], { unpack(KEYS, key_at, key_end) }, unpack(ARGV, arg_at + 3, arg_end))
  if not ok then
    errors[#errors + 1] = { #replies, type(reply) == 'table' and reply.err or tostring(reply) }
  end
  replies[#replies + 1] = ok and reply or 0
  key_at, arg_at = key_end + 1, arg_end + 1
end
return { replies, errors }
