-- Applies a model's pace: the limits in the settings, and what the fleet has learned
-- (session/pace.py). docs/storage.md explains the fields.

local MEMORY = 600000
-- A call is granted up to this long before its turn.
local BURST = 250
-- If a probe takes longer than this, another may go.
local PROBE_TIME, REVIEW_TIME, MARK_TIME, LOOK_AGAIN = 10000, 250, 2000, 100
-- The time between two wake-ups when a model opens again.
local OPEN_PACE = 0.2
local FIELDS = {
  'cool_until', 'probing', 'down', 'why', 'width', 'gap', 'review_at', 'requests_at', 'tokens_at', 'next_at',
  'sent', 'marked_at', 'marked',
}

local function load(model)
  local values, p = call('HMGET', key.rate .. model, unpack(FIELDS)), { model = model }
  for i = 1, #FIELDS do p[FIELDS[i]] = values[i] end
  return p
end

-- Gives the line to wait in, when to look at it again and why, or nil if the call may go.
-- Each limit on a rate is a clock that a call pushes forward.
local function refusal(p, tokens)
  local line = 'rate:' .. p.model
  local closed = number(p.cool_until) - NOW
  if closed > 0 then
    call('HSET', key.pace, line, OPEN_PACE)
    return line, closed, p.down and 'down' or 'closed'
  end
  local width = math.min(tonumber(args.in_flight or math.huge), tonumber(p.width or math.huge))
  if width < math.huge and number(call('HGET', key.in_flight, p.model)) >= width then
    return 'slot:' .. p.model, nil, 'width'
  end
  local early = math.max(number(p.requests_at), number(p.tokens_at), number(p.next_at)) - NOW - BURST
  if early <= 0 then return nil end
  local span = math.max(number(args.request_pace), number(args.token_pace) * tokens, 0.01)
  call('HSET', key.pace, line, span)
  return line, math.ceil(early), 'rate'
end

-- Counts a call that goes. Gives its number, the time until its turn, and whether the pace is due for a review.
local function admit(p, tokens)
  local rate, sent = key.rate .. p.model, number(p.sent)
  local written, delay, span = { 'sent', sent + 1 }, 0, 0
  local function write(field, value)
    written[#written + 1] = field
    written[#written + 1] = value
  end
  local function push(clock, by)
    write(clock, math.max(NOW, number(p[clock])) + by)
    span = math.max(span, by)
  end
  if args.request_pace then push('requests_at', tonumber(args.request_pace)) end
  if args.token_pace then push('tokens_at', args.token_pace * tokens) end
  if p.gap then
    delay = math.max(0, math.floor(number(p.next_at) - NOW))
    push('next_at', tonumber(p.gap))
  end
  local since_mark = NOW - number(p.marked_at)
  if since_mark > MARK_TIME then
    local was_idle = since_mark > 2 * MARK_TIME
    write('lately', was_idle and NOW .. ' ' .. sent or p.marked_at .. ' ' .. p.marked)
    write('marked_at', NOW)
    write('marked', sent)
  end
  local review = p.review_at and NOW >= tonumber(p.review_at)
  if p.probing then
    write('cool_until', NOW + PROBE_TIME)
  elseif review then
    write('review_at', NOW + REVIEW_TIME)
  end
  call('HSET', rate, unpack(written))
  if since_mark > MARK_TIME or span > MARK_TIME then call('PEXPIRE', rate, MEMORY + math.ceil(span)) end
  return sent + 1, delay, review and 1 or 0
end

-- Notes how a call that `began` then has ended, and gives back the tokens that it did not use.
local function settle(model, spare_tokens)
  local rate = key.rate .. model
  local v = call('HMGET', rate, 'sent', 'answered_from', 'tokens_at')
  if not v[1] then return end
  if args.withdrawn then
    call('HINCRBY', rate, 'sent', -1)
  elseif tonumber(args.calls) > 0 then
    call('HSET', rate, 'answered_at', NOW, 'answered_from', math.max(number(v[2]), number(args.began)))
  end
  if args.token_pace and v[3] then
    call('HINCRBYFLOAT', rate, 'tokens_at', -spare_tokens * args.token_pace)
    if call('EXISTS', key.line .. 'rate:' .. model) == 1 then due_by('l:rate:' .. model, NOW) end
  end
end

-- Gives the time until a model's line should be looked at again, and how many may leave it now.
-- Nil if nothing has been learned that bears on it.
local function room(kind, model)
  local p = load(model)
  if kind == 'slot' then
    if not p.width then return nil end
    return LOOK_AGAIN * 10, math.max(1, p.width - number(call('HGET', key.in_flight, model)))
  end
  if number(p.cool_until) > NOW then return p.cool_until - NOW, 0 end
  if p.probing then return LOOK_AGAIN * 10, 1 end
  if not p.gap then return nil end
  local early = math.max(NOW, number(p.next_at), number(p.requests_at), number(p.tokens_at)) - NOW - BURST
  if early > 0 then return math.ceil(early), 0 end
  return LOOK_AGAIN, math.floor(-early / p.gap) + 1
end

return {
  room = room, load = load, refusal = refusal, admit = admit, settle = settle, MEMORY = MEMORY, OPEN_PACE = OPEN_PACE,
}
