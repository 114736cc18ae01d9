-- Lists the sessions that wait for a person, worst score first.
-- Arguments: job or batch, after (a member), limit
-- Replies: members of the form "score:order:id"

local inbox = key.inbox .. (args.batch and ':batch:' .. args.batch or args.job and ':job:' .. args.job or '')
local from = args.after and '(' .. args.after or '-'
return call('ZRANGEBYLEX', inbox, from, '+', 'LIMIT', 0, args.limit)
