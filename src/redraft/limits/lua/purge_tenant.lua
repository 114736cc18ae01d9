-- Deletes a tenant's sessions, a few hundred at a call, and then the tenant.
-- Arguments: name, force (even if some are still open)
-- Replies: open, or { done or more, how many were deleted }
local lifecycle = require 'lib/lifecycle'
local sessions = require 'lib/sessions'
local tenants = require 'lib/tenants'

local record, members, deleted = key.tenant .. args.name, key.members .. args.name, 0
for _, count in ipairs(call('HMGET', record, 'queued', 'running', 'waiting', 'paused', 'wrapping')) do
  if number(count) > 0 and not args.force then return 'open' end
end
local ids = call('ZRANGE', members, 0, 499)
for _, id in ipairs(ids) do
  local s = sessions.load(id)
  if s and s.tenant == args.name then
    lifecycle.remove(s)
    sessions.announce(id, 'settled')
    deleted = deleted + 1
  elseif not s then
    tenants.unlist({ id })
  end
  call('ZREM', members, id)
end
if #ids > 0 then return { 'more', deleted } end
call('ZREM', key.due, 'l:' .. tenants.spent_line(args.name))
call('DEL', record)
return { 'done', 0 }
