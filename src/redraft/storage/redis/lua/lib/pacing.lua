-- Applies a model's pace: the limits in the settings, and what the fleet has learned
-- (limits/pace.py). storage/README.md explains the fields.

local MEMORY = 600000
-- A call is granted up to this long before its turn.
local BURST = 250
-- If a probe takes longer than this, another may go.
local PROBE_TIME, REVIEW_TIME, MARK_TIME, LOOK_AGAIN = 10000, 250, 2000, 100
-- The time between two wake-ups when a model opens again.
local OPEN_PACE = 0.2
-- As in limits/pace.py.
local RECOVERY, DOUBLED_AFTER = 15000, 8400
local FIELDS = {
  'cool_until', 'probing', 'down', 'why', 'width', 'gap', 'review_at', 'requests_at', 'tokens_at', 'next_at',
  'sent', 'marked_at', 'marked', 'answered_from', 'grows_from',
}

local function load(model) return hashes.read(key.rate .. model, FIELDS) end

-- The time between two calls, as `Pace.rate_at` has it. Nil if there is no learned rate any more.
local function gap_of(p)
  local age = math.max(0, NOW - number(p.grows_from))
  if not p.gap or age >= RECOVERY then return nil end
  return p.gap / 2 ^ ((age / DOUBLED_AFTER) ^ 4)
end

-- Gives the line to wait in, when to look at it again, the cause and any message, or nil if the call may go.
-- Each limit on a rate is a clock that a call pushes forward.
local function refusal(model, tokens)
  local p, line = load(model), 'rate:' .. model
  local closed = number(p.cool_until) - NOW
  if closed > 0 then
    call('HSET', key.pace, line, OPEN_PACE)
    return line, closed, p.down and 'down' or 'closed', p.why
  end
  local width = math.min(tonumber(args.in_flight or math.huge), tonumber(p.width or math.huge))
  if width < math.huge and hashes.count(key.in_flight, model, 0) >= width then
    return 'slot:' .. model, nil, 'width'
  end
  local early = math.max(number(p.requests_at), number(p.tokens_at), number(p.next_at)) - NOW - BURST
  if early <= 0 then return nil end
  local span = math.max(number(args.request_pace), number(args.token_pace) * tokens, 0.01)
  call('HSET', key.pace, line, span)
  return line, math.ceil(early), 'rate'
end

-- Counts a call that goes. Gives its number, the time until its turn, and whether the pace is due for a review.
local function admit(model, tokens)
  local rate, p = key.rate .. model, load(model)
  local sent, delay, span = number(p.sent), 0, 0
  local function write(field, value) hashes.set(rate, field, value) end
  write('sent', sent + 1)
  local function push(clock, by)
    write(clock, math.max(NOW, number(p[clock])) + by)
    span = math.max(span, by)
  end
  if args.request_pace then push('requests_at', tonumber(args.request_pace)) end
  if args.token_pace then push('tokens_at', args.token_pace * tokens) end
  local gap = gap_of(p)
  if gap then
    delay = math.max(0, math.floor(number(p.next_at) - NOW))
    push('next_at', gap)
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
  if since_mark > MARK_TIME or span > MARK_TIME then call('PEXPIRE', rate, MEMORY + math.ceil(span)) end
  return sent + 1, delay, review and 1 or 0
end

-- Notes how a call that `began` then has ended, and gives back the tokens that it did not use.
local function settle(model, spare_tokens)
  local rate, p = key.rate .. model, load(model)
  if not p.sent then return end
  if args.withdrawn then
    hashes.add(rate, 'sent', -1)
  elseif tonumber(args.calls) > 0 then
    hashes.set(rate, 'answered_at', NOW)
    hashes.set(rate, 'answered_from', math.max(number(p.answered_from), number(args.began)))
  end
  if args.token_pace and p.tokens_at then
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
    return LOOK_AGAIN * 10, math.max(1, p.width - hashes.count(key.in_flight, model, 0))
  end
  if number(p.cool_until) > NOW then return p.cool_until - NOW, 0 end
  if p.probing then return LOOK_AGAIN * 10, 1 end
  local gap = gap_of(p)
  if not gap then return nil end
  local early = math.max(NOW, number(p.next_at), number(p.requests_at), number(p.tokens_at)) - NOW - BURST
  if early > 0 then return math.ceil(early), 0 end
  return LOOK_AGAIN, math.floor(-early / gap) + 1
end

return {
  room = room, refusal = refusal, admit = admit, settle = settle, MEMORY = MEMORY, OPEN_PACE = OPEN_PACE,
}
