-- Cancels a batch's open rows, a few hundred at a call. Workers carry on if the caller goes away.
-- Arguments: id, begin (on the first call)
-- Replies: done, more, missing
--#include batch

local b = read_hash(key.batch .. args.id)
if not b.state then return 'missing' end
if args.begin and (open_rows(b) > 0 or not b.sealed) then
  begin_stop(args.id, 'caller')
elseif b.state ~= 'stopping' then
  return 'done'
end
tend_batch(args.id)
return 'more'
