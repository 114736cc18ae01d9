-- Lists the sessions that wait for a person, those of an audit first, and then the worst.
-- Arguments: job or batch, after (a member), limit
-- Replies: members of the form "rank:order:id"

local inbox = key.inbox .. (args.batch and ':batch:' .. args.batch or args.job and ':job:' .. args.job or '')
local from = args.after and '(' .. args.after or '-'
return call('ZRANGEBYLEX', inbox, from, '+', 'LIMIT', 0, args.limit)
