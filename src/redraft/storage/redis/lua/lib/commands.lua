-- Follows the prelude in every script: how a command reaches Redis.
local send, send_or_fail, is_full, cannot_save
do
  local redis_pcall, version, probe = redis.pcall, redis.REDIS_VERSION_NUM or 0, nil
  local OOM = 'OOM command not allowed'

  -- Redis 7.2.0 to 7.2.4 spell a round number as 1e+8, which neither they nor Python read as an integer.
  if version >= 0x070200 and version <= 0x070204 and not redis.VALKEY_VERSION then
    local as_it_is = redis_pcall
    function redis_pcall(...)
      local words = { ... }
      for i, word in ipairs(words) do
        if type(word) == 'number' and word % 1 == 0 then words[i] = string.format('%.0f', word) end
      end
      return as_it_is(unpack(words))
    end
  end

  local function says(reply, sign)
    return type(reply) == 'table' and reply.err ~= nil and string.find(tostring(reply.err), sign, 1, true) ~= nil
  end

  -- Gives an error as { err }. A Redis at its `maxmemory` refuses only a script's first write, and
  -- never a deletion. So every script goes on: a paid reply is stored, and a purge can free memory.
  -- The scripts that start work ask `is_full` instead.
  function send(...)
    local reply = redis_pcall(...)
    if type(reply) ~= 'table' or not (reply.err and says(reply, OOM)) then return reply end
    redis_pcall('DEL', NS .. ':nothing')
    return redis_pcall(...)
  end

  function send_or_fail(...)
    local reply = redis_pcall(...)
    if type(reply) ~= 'table' or not reply.err then return reply end
    if says(reply, OOM) then reply = send(...) end
    if type(reply) == 'table' and reply.err then error(reply) end
    return reply
  end

  local function probed()
    probe = probe or redis_pcall('SET', NS .. ':nothing', '', 'XX') or true
    return probe
  end

  -- Whether Redis is at its `maxmemory`, and whether it cannot write to its disk. It tells either
  -- only until the script writes, so the first question must come before that.
  function is_full() return says(probed(), OOM) end
  function cannot_save() return says(probed(), 'MISCONF') end
end
