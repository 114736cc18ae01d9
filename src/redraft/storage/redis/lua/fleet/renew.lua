-- Extends leases.
-- Arguments: lease, #leases (id, token, id, token, ...)
-- Replies: the tokens that hold no lease

local lost = {}
for i = 1, #args.leases, 2 do
  local id, token = args.leases[i], args.leases[i + 1]
  if try('HGET', key.session .. id, 'token') == token then
    call('ZADD', key.due, NOW + args.lease, id)
  elseif call('GET', key.posting .. id) == token then
    call('PEXPIRE', key.posting .. id, args.lease)
  else
    lost[#lost + 1] = token
  end
end
return lost
