-- Settles the reservation of a call that has ended, and wakes those that waited for its room.
-- Arguments: reservation, model, calls, input_tokens, output_tokens, cost, overruns, unpriced_calls,
--   unknown (keep all of it), beyond_reservation, began, withdrawn (it was never sent), token_pace,
--   kind (of a whole reply whose length is to be noted), prompt and about (for the history)
local budgets = require 'lib/budgets'
local holds = require 'lib/holds'
local pacing = require 'lib/pacing'
local waiting_lines = require 'lib/waiting_lines'

local FADING = 0.99

local function settle(s)
  local lines, spare = holds.release(s, args.reservation, args)
  if not lines then return end
  if s.batch and args.beyond_reservation then budgets.pause_if_passed(s.batch) end
  if args.kind and s.batch then budgets.note_reply(key.batch .. s.batch, args.kind, args.model, FADING) end
  if args.kind and s.tenant then budgets.note_reply(key.tenant .. s.tenant, args.kind, args.model, FADING) end
  pacing.settle(args.model, spare)
  for _, line in ipairs(waiting_lines.with_sessions(lines)) do
    -- A call mostly costs far less than its reservation, so it makes room for more than one other.
    waiting_lines.wake(line, string.sub(line, 1, 5) == 'slot:' and 1 or 2)
  end
end

return { settle = settle }
