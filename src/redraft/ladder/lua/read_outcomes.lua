-- Reads what a learned ladder goes by: the counts of outcomes, and its batch's budget and rows.
-- Arguments: scope, batch, known and since (`total` and `since` as the caller last read them)
-- Replies: { the counts or false if they have hardly changed, the batch's fields }
local MOST_UNSEEN, SHARE_UNSEEN = 200, 0.02
local OF_THE_BATCH = {
  'max_tokens', 'max_cost', 'spent_tokens', 'spent_cost', 'input_tokens', 'output_tokens', 'cost',
  'lost_tokens', 'lost_cost', 'queued', 'running', 'waiting', 'fresh', 'sealed', 'sample',
}

local outcomes = key.outcomes .. args.scope
local v = hashes.read(outcomes, { 'total', 'since' })
local total, since, fields = number(v.total), v.since or '', {}
local unseen = total - number(args.known)
local is_stale = since ~= args.since or unseen > math.min(MOST_UNSEEN, total * SHARE_UNSEEN)
local b = args.batch and hashes.read(key.batch .. args.batch, OF_THE_BATCH) or {}
for _, name in ipairs(OF_THE_BATCH) do
  if b[name] then fields[#fields + 1], fields[#fields + 2] = name, b[name] end
end
return { is_stale and call('HGETALL', outcomes), fields }
