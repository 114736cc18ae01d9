-- Runs one command for the process that fills Redis, unless another has taken its turn.
-- Arguments: #words
return call(unpack(args.words))
