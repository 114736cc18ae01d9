-- The order of a batch's rows. A row's score is its submit's epoch and its position in that input,
-- so each submit moves every row to the end. For an hour, `former` remembers where it was: a reader
-- that is halfway through goes on in the order in which it began, and sees each row once.
local MEMORY = 3600000

local function place(batch, id, score, listed)
  local old = listed and call('ZSCORE', key.rows .. batch, id)
  if old then
    call('ZADD', key.former .. batch, old, string.format('%.0f %s', score, id))
    call('PEXPIRE', key.former .. batch, MEMORY)
  end
  call('ZADD', key.rows .. batch, string.format('%.0f', score), id)
end

-- Up to `limit` rows as { id, score }, of those that stood after `after` and up to `last`.
local function page(batch, after, last, limit)
  local found = {}
  local flat = call('ZRANGEBYSCORE', key.rows .. batch, '(' .. after, last, 'WITHSCORES', 'LIMIT', 0, limit)
  for i = 1, #flat, 2 do found[#found + 1] = { flat[i], flat[i + 1] } end
  local from, wanted = after, #found + limit
  repeat
    flat = call('ZRANGEBYSCORE', key.former .. batch, '(' .. from, last, 'WITHSCORES', 'LIMIT', 0, limit)
    for i = 1, #flat, 2 do
      local moved_to, id = string.match(flat[i], '^(%d+) (.*)$')
      if tonumber(moved_to) > tonumber(last) then found[#found + 1] = { id, flat[i + 1] } end
    end
    from = flat[#flat]
  until #flat == 0 or #found >= wanted
  table.sort(found, function(a, b) return tonumber(a[2]) < tonumber(b[2]) end)
  return { unpack(found, 1, math.min(limit, #found)) }
end

return { place = place, page = page }
