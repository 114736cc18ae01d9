-- A tenant's record, and the period of its budget.
local DAY = 86400000
local DAYS_IN_MONTH = { 31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31 }
local PERIOD = { 'period', 'renews', 'epoch', 'created' }

-- `created` tells it from an earlier tenant of this name, whose deferred calls may still come back.
local function open(name)
  local record = key.tenant .. name
  if not hashes.read(record, PERIOD).created then hashes.set(record, 'created', whole(NOW)) end
  return record
end

local function next_month()
  local time, year, month = 0, 1970, 1
  while time <= NOW do
    local is_leap = month == 2 and year % 4 == 0 and (year % 100 ~= 0 or year % 400 == 0)
    time = time + (DAYS_IN_MONTH[month] + (is_leap and 1 or 0)) * DAY
    year, month = year + math.floor(month / 12), month % 12 + 1
  end
  return time
end

-- Sessions that the budget cannot pay for wait in a line of its present epoch. A new budget or a
-- new period starts another epoch, so all of them are woken once, and none twice.
local function spent_line(name)
  return string.format('spent:%s:%.0f', name, number(hashes.read(key.tenant .. name, PERIOD).epoch))
end

local function end_epoch(name)
  local line = spent_line(name)
  hashes.add(key.tenant .. name, 'epoch', 1)
  if call('EXISTS', key.line .. line) == 1 then due_by('l:' .. line, NOW) end
end

-- Starts a new period if the last has ended. Gives the end of the present one, or nil with no budget.
local function renew(name)
  local record = key.tenant .. name
  local t = hashes.read(record, PERIOD)
  local period, renews = t.period, number(t.renews)
  if not period then return nil end
  if NOW < renews then return renews end
  if period == 'month' then
    renews = next_month()
  else
    local span, from = tonumber(period) or DAY, NOW
    if period == 'day' then
      from = 0
    elseif t.renews then
      from = renews
    end
    renews = NOW + span - (NOW - from) % span
  end
  hashes.set(record, 'renews', renews)
  hashes.set(record, 'spent_tokens', 0)
  hashes.set(record, 'spent_cost', 0)
  end_epoch(name)
  return renews
end

return { open = open, spent_line = spent_line, end_epoch = end_epoch, renew = renew }
