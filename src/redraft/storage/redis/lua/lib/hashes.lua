-- Follows lib/commands.lua in every script: `call` and `try` send a command, and `hashes` saves most of
-- those on counters. The rows in one script all count in the same few hashes, so what `hashes`
-- is told stays in memory until the script ends, or another command names that hash as its first key.
local call, try
local hashes = {}
do
  local open = {}

  local function opened(name)
    local hash = open[name]
    if not hash then
      hash = { values = {}, added = {}, changed = {} }
      open[name] = hash
    end
    return hash
  end

  local function fetch(ask, name, hash, fields)
    local found, values, added = ask('HMGET', name, unpack(fields)), hash.values, hash.added
    if found.err then return false end
    for i = 1, #fields do
      local field = fields[i]
      if added[field] then
        values[field], hash.changed[field], added[field] = number(found[i]) + added[field], true, nil
      elseif values[field] == nil then
        values[field] = found[i]
      end
    end
    return true
  end

  local function write(name)
    local hash, unread, words, n = open[name], {}, {}, 0
    open[name] = nil
    for field in pairs(hash.added) do unread[#unread + 1] = field end
    -- A key that was overwritten with another type has no counts to keep.
    if #unread > 0 and not fetch(send, name, hash, unread) then return end
    for field in pairs(hash.changed) do
      local value = hash.values[field]
      if type(value) == 'number' and value % 1 == 0 then value = string.format('%.0f', value) end
      words[n + 1], words[n + 2], n = field, value, n + 2
    end
    if n > 0 then send_or_fail('HSET', name, unpack(words)) end
  end

  function call(command, name, ...)
    if open[name] then write(name) end
    return send_or_fail(command, name, ...)
  end

  -- As `call`, but gives an error as { err }.
  function try(command, name, ...)
    if open[name] then write(name) end
    return send(command, name, ...)
  end

  -- A table with at least these fields, each false if it is absent. It is good until the next `call`.
  function hashes.read(name, fields)
    local hash = opened(name)
    local values = hash.values
    for i = 1, #fields do
      if values[fields[i]] == nil then
        fetch(send_or_fail, name, hash, fields)
        break
      end
    end
    return values
  end

  function hashes.set(name, field, value)
    local hash = opened(name)
    hash.values[field], hash.changed[field], hash.added[field] = value, true, nil
  end

  function hashes.add(name, field, amount)
    if amount == 0 then return end
    local hash = open[name] or opened(name)
    local value = hash.values[field]
    if value == nil then
      hash.added[field] = (hash.added[field] or 0) + amount
    else
      hash.values[field], hash.changed[field] = number(value) + amount, true
    end
  end

  -- As `add`, and gives the new count.
  function hashes.count(name, field, amount)
    local values = hashes.read(name, { field })
    hashes.add(name, field, amount)
    return number(values[field])
  end

  -- Ends a script: writes what is left, and gives `reply`.
  function hashes.close(reply)
    for name in pairs(open) do write(name) end
    return reply
  end
end

local function read_hash(name)
  local flat, fields = call('HGETALL', name), {}
  for i = 1, #flat, 2 do fields[flat[i]] = flat[i + 1] end
  return fields
end
