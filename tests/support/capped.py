import json
import subprocess
import sys

_PROGRAM = """
import json, resource, sys
import redraft
resource.setrlimit(resource.RLIMIT_AS, (int(sys.argv[2]) << 20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
try:
    print(json.dumps(eval(sys.argv[1])))
except ValueError as error:
    print(json.dumps(str(error)))
"""


def run_capped(expression, megabytes=2000):
    """The value of an expression, or its refusal, in a process with a cap on memory and CPU time."""
    command = [sys.executable, "-c", _PROGRAM, expression, str(megabytes)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)
