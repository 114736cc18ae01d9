#!/bin/sh
# Gets a Redis server if there is none and this machine has a way that needs no password.
# Usage: get-redis.sh VENV
venv=$(cd "$1" && pwd)
has() { command -v "$1" >/dev/null; }

PATH="$PATH:$venv/bin"
if has redis-server || has valkey-server; then exit 0; fi

for conda in micromamba mamba conda; do
  if has $conda && $conda create -q -y -p "$venv/redis" --override-channels -c conda-forge redis-server; then
    ln -sf "$venv"/redis/bin/redis-* "$venv/bin/"
    exit 0
  fi
done
if has brew && brew install redis; then exit 0; fi
if has apt-get && [ "$(id -u)" = 0 ] && apt-get update -qq && apt-get install -y -qq redis-server; then exit 0; fi

echo "Could not get a Redis server. Install redis-server or valkey-server; until then, runs keep nothing." >&2
