-- Deletes a session and everything of it.
-- Arguments: id, force (even if it is still open), expired (only if its time is over)
-- Replies: ok, missing, open, or as from resting.find
local lifecycle = require 'lib/lifecycle'
local resting = require 'lib/resting'

local s, look_up = resting.find(args.id)
if not s then return look_up or 'missing' end
if args.expired then
  -- A submit that is being applied may be about to take a retired row back.
  local may_return = s.batch and call('HEXISTS', key.batch .. s.batch, 'pending') == 1
  if may_return or not s.kept_until or tonumber(s.kept_until) > NOW then return 'open' end
elseif not args.force and not s.damaged and (not FINAL[s.status] or s.delivery == 'pending') then
  return 'open'
end
lifecycle.purge(s)
return 'ok'
