"""A container's health check: a URL answers or, without one, a worker on this host is alive."""

import socket
import sys
from urllib.request import ProxyHandler, build_opener

if len(sys.argv) > 1:
    build_opener(ProxyHandler({})).open(sys.argv[1], timeout=5)
else:
    from redraft import Client

    hosts = {worker.name.partition("@")[2] for worker in Client().overview().workers}
    sys.exit(socket.gethostname() not in hosts)
