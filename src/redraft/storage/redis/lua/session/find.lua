-- Looks through a part of one index for the ids that start with a prefix, which is a valid name.
-- Arguments: index, cursor, prefix
-- Replies: { the cursor to go on from or '0', ids }

local found, ids = call('ZSCAN', key.index .. args.index, args.cursor, 'MATCH', args.prefix .. '*', 'COUNT', 5000), {}
for i = 1, #found[2], 2 do ids[#ids + 1] = found[2][i] end
return { tostring(found[1]), ids }
