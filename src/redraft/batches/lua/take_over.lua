-- Takes over a submit that whoever was applying it has left.
-- Arguments: id, lease
-- Replies: done (none is pending), busy, or { the Submit, the last position that is applied }

local v = call('HMGET', key.batch .. args.id, 'pending', 'applied', 'applying_until')
if not v[1] then return 'done' end
if NOW < number(v[3]) then return 'busy' end
call('HSET', key.batch .. args.id, 'applying_until', whole(NOW + args.lease))
return { v[1], v[2] }
