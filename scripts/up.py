"""Runs the services of docker-compose.yml as local processes, on loopback, until Ctrl-C.

Each gets its own command, variables and health check from that file, with the container's paths
and ports swapped for local ones.
"""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import yaml
from dotenv import dotenv_values

ROOT = Path(__file__).resolve().parent.parent
START_SECONDS = 120


class Stack:
    def __init__(self) -> None:
        given = {name: value for name, value in dotenv_values(ROOT / ".env").items() if value}
        self.env = given | dict(os.environ)
        self.env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{self.env['PATH']}"
        for folder in sorted(
            Path("/usr/lib/postgresql").glob("*/bin"), reverse=True
        ):  # as on Debian
            self.env["PATH"] += f"{os.pathsep}{folder}"
        self.services: dict[str, Any] = yaml.safe_load((ROOT / "docker-compose.yml").read_text())[
            "services"
        ]
        published = [
            self.expand(port) for each in self.services.values() for port in each.get("ports", ())
        ]
        self.ports = {port.split(":")[2]: port.split(":")[1] for port in published}
        self.data = ROOT / self.env.get("REDRAFT_DATA_DIR", ".redraft") / "up"
        self.running: dict[str, subprocess.Popen[bytes]] = {}

    def expand(self, text: str) -> str:
        """Compose's ${NAME:-default}. On loopback nothing is required, so ${NAME:?...} may be empty."""
        return re.sub(
            r"\$\{(\w+):([-?])([^}]*)\}",
            lambda m: self.env.get(m[1]) or (m[3] if m[2] == "-" else ""),
            text,
        )

    def local(self, text: str) -> str:
        if text.startswith("http") and "${" in text:  # it names a published port already
            return self.expand(text)
        text = re.sub(r"(?<!-)\b\d{4}\b", lambda port: self.ports.get(port[0], port[0]), text)
        text = text.replace("0.0.0.0", "127.0.0.1").replace("//redis:", "//127.0.0.1:")
        text = self.expand(text.replace("@postgres:", "@127.0.0.1:"))
        return {"/data": str(self.data), "no": "yes"}.get(text, text.replace("/app/", f"{ROOT}/"))

    def postgres(self, env: dict[str, str]) -> tuple[list[str], list[str]]:
        """Does what Postgres's image does at a first start. Gives what goes before and after its command."""
        folder = self.data / "postgres"
        folder.mkdir(mode=0o700, exist_ok=True)
        command: list[str] = []
        if os.getuid() == 0:  # which Postgres refuses to run as
            command = ["unshare", "--user", "--map-user=1000"]
        if not (folder / "PG_VERSION").exists():
            login = ["-U", env["POSTGRES_USER"], "-A", "scram-sha-256", "--pwfile", "/dev/stdin"]
            initdb = [*command, "initdb", "-D", str(folder), "-E", "UTF8", *login]
            password = env["POSTGRES_PASSWORD"].encode()
            subprocess.run(initdb, env=env, input=password, stdout=subprocess.DEVNULL, check=True)
        return command, ["-D", str(folder), "-h", "127.0.0.1", "-k", ""]

    def start(self, name: str) -> None:
        service = self.services[name]
        env = self.env | {
            key: self.local(value) for key, value in service.get("environment", {}).items()
        }
        command, check = (
            [*map(self.local, words)]
            for words in (service["command"], service["healthcheck"]["test"][1:])
        )
        if name == "postgres":
            before, after = self.postgres(env)
            command = [*before, *command, *after]
        process = self.running[name] = subprocess.Popen(command, env=env, cwd=ROOT, process_group=0)
        deadline = time.monotonic() + START_SECONDS
        while subprocess.run(check, env=env, cwd=ROOT, capture_output=True).returncode:
            if process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"The {name} service did not start.")
            time.sleep(0.3)

    def watch(self) -> None:
        while True:
            for name, process in self.running.items():
                if process.poll() is not None:
                    sys.exit(
                        f"The {name} service ended. If its port is taken, set {name.upper()}_PORT."
                    )
            time.sleep(0.3)

    def stop(self) -> None:
        for process in reversed(self.running.values()):
            process.terminate()
            process.wait()


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    stack = Stack()
    stack.data.mkdir(parents=True, exist_ok=True)
    try:
        for name in stack.services:
            stack.start(name)
        redis, _, flower, console = stack.ports.values()
        print(
            f"Up. Console http://127.0.0.1:{console}  Flower http://127.0.0.1:{flower}", flush=True
        )
        database = stack.local(stack.services["worker"]["environment"]["REDRAFT_DATABASE_URL"])
        print(f"For producers: export REDRAFT_REDIS_URL=redis://127.0.0.1:{redis}/0", end=" ")
        print(
            f"REDRAFT_DATABASE_URL={re.sub('//redraft:(?!redraft@).*@', '//redraft:PASSWORD@', database)}",
            flush=True,
        )
        stack.watch()
    except KeyboardInterrupt:
        pass
    except FileNotFoundError as error:
        sys.exit(f"{error.filename} is not installed.")
    finally:
        stack.stop()


if __name__ == "__main__":
    main()
