"""The app of `redraft serve`, under uvicorn with its own listener."""

import sys

import uvicorn

from redraft import Settings
from redraft.web.server import create_server

uvicorn.run(create_server(Settings()), port=int(sys.argv[-1]), log_level="warning")
