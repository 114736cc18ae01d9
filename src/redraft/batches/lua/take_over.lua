-- Takes over a submit that whoever was applying it has left.
-- Arguments: id, lease
-- Replies: done (none is pending), busy, or { the Submit, the last position that is applied }

local batch = key.batch .. args.id
local pending, applied, applying_until = unpack(call('HMGET', batch, 'pending', 'applied', 'applying_until'))
if not pending then return 'done' end
if NOW < number(applying_until) then return 'busy' end
call('HSET', batch, 'applying_until', whole(NOW + args.lease))
return { pending, applied }
