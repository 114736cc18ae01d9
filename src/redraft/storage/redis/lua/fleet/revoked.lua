-- Says whether a sign-in to the console has been ended, after ending it if `keep` is given.
-- Arguments: sign_in_id, keep (for how long to remember that)
-- Replies: 1 or 0

if args.keep then call('SET', key.signed_out .. args.sign_in_id, 1, 'PX', args.keep) end
return call('EXISTS', key.signed_out .. args.sign_in_id)
