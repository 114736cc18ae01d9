import json
import re
import signal
import subprocess
import sys
import venv
import zipfile
from importlib.metadata import Distribution, distribution

import httpx2
import pytest
from packaging.requirements import Requirement

from redraft import Client, Settings
from tests.support.basics import ROOT, free_port, program, until
from tests.support.deployment import kill


def link_dependencies(requirements, site, linked, extras=("",)):
    """Puts what the requirements declare into `site`, and nothing that only the dev tools bring."""
    for each in map(Requirement, requirements or ()):
        wanted = not each.marker or any(each.marker.evaluate({"extra": extra}) for extra in extras)
        if wanted and (key := (each.name, *sorted(each.extras))) not in linked:
            linked.add(key)
            found = distribution(each.name)
            for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
                if not (site / top).exists():
                    (site / top).symlink_to(found.locate_file(top))
            link_dependencies(found.requires, site, linked, ("", *each.extras))


def test_the_wheel_runs_on_its_declared_dependencies_beside_a_projects_own_config(
    new_deployment, model
):
    here = new_deployment(None)
    here.run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", ROOT)
    with zipfile.ZipFile(next(here.folder.glob("dist/*.whl"))) as wheel:
        assert {name.split("/")[0].split("-")[0] for name in wheel.namelist()} == {"redraft"}
        assert "redraft/py.typed" in wheel.namelist()
        venv.create(here.folder / "venv", symlinks=True)
        (site,) = here.folder.glob("venv/lib/python3.*/site-packages")
        wheel.extractall(site)
    link_dependencies(Distribution.at(next(site.glob("*.dist-info"))).requires, site, set())
    python = here.folder / "venv/bin/python"
    for package in ("config", "workers"):
        (here.folder / package).mkdir()
        (here.folder / package / "__init__.py").write_text("MINE = True\n")
    del here.env["PYTHONPATH"]
    here.set(model="stand-in", base_url=model.url, app="", database_url="")
    here.run(python, "-m", "redraft", "run", "-", stdin='{"prompt": "Hi"}')
    code = "import config, workers, redraft; " + (
        "print(config.MINE, redraft.Client().list()[0].output, redraft.__file__)"
    )
    assert here.run(python, "-c", code).stdout.startswith(f"True OK {site}")


def test_a_producer_and_the_help_load_no_more_than_they_need():
    def loaded(code):
        script = f"import sys; {code}; print(*{{name.split('.')[0] for name in sys.modules}})"
        return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())

    heavy = {
        "pydantic_graph",
        "pydantic_ai",
        "openai",
        "celery",
        "kombu",
        "fastapi",
        "jsonschema",
        "fakeredis",
    }
    assert loaded("from redraft import Client; Client('redis://localhost')") & heavy == set()
    assert loaded("import redraft.cli.main") & {*heavy, "pydantic", "redis"} == set()


def test_a_missing_extra_gets_the_install_command(fleet):
    hide = "import sys; sys.modules['fastapi'] = None; from redraft.cli.main import main; main()"
    (line,) = fleet.run(sys.executable, "-c", hide, "serve", code=2).stderr.splitlines()
    assert "pip install '.[web]'" in line


TYPED = """
from pydantic import BaseModel
from redraft import App, AsyncClient, Client, Context

class Product(BaseModel):
    name: str

app = App()

@app.job(name="count")
async def count(product: Product, ctx: Context) -> int:
    return await ctx.chat(product.name, output=int)

reveal_type(Client().submit(count, Product(name="x"), key="k").wait().output)
Client().submit(count, "a kettle")
Client().submit("count", "by name, anything goes")

async def main() -> None:
    await AsyncClient().submit(count, 3)
"""


def test_mypy_knows_a_jobs_input_and_output(tmp_path):
    (tmp_path / "user.py").write_text(TYPED)
    # The project's own settings and cache, so that only this file is checked afresh.
    command = [sys.executable, "-m", "mypy", tmp_path / "user.py"]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert re.search(r'user.py:14: note: Revealed type is "(builtins.)?int \| None"', report), (
        report
    )
    assert set(re.findall(r"user.py:(\d+): error", report)) == {"15", "19"}


def test_the_compose_file_is_valid_and_keeps_to_loopback():
    command = [program("docker-compose"), "config", "--format", "json"]
    config = subprocess.check_output(command, cwd=ROOT, env={"REDRAFT_API_TOKEN": "t", "HOME": "."})
    services = json.loads(config)["services"]
    assert services.keys() == {"redis", "postgres", "worker", "flower", "console"}
    assert {port["host_ip"] for each in services.values() for port in each.get("ports", ())} == {
        "127.0.0.1"
    }
    assert all(each["healthcheck"]["test"] and each["restart"] for each in services.values())
    assert int(services["worker"]["stop_grace_period"][:-1]) >= Settings().drain_seconds + 10


@pytest.mark.long
def test_each_compose_service_runs_and_turns_healthy_as_a_local_process(new_deployment):
    here, ports = (
        new_deployment(None),
        {name: free_port() for name in ("REDIS", "POSTGRES", "FLOWER", "CONSOLE")},
    )
    here.set(api_token="open-sesame", data_dir=here.folder, app="")
    up = here.start(
        sys.executable,
        ROOT / "scripts/up.py",
        env={f"{name}_PORT": str(port) for name, port in ports.items()},
    )
    until(lambda: "Up." in here.logs() or up.poll() is not None, 150)
    assert "Up." in here.logs()
    urls = dict(
        re.findall(
            r"REDRAFT_(\w+_URL)=(\S+)", until(lambda: "DATABASE" in (said := here.logs()) and said)
        )
    )
    given = {name.lower(): url for name, url in urls.items()}
    with Client(settings=Settings(**given, namespace=here.namespace)) as client:
        assert client.database().startswith("postgresql:")
        assert client.review(
            "review", "a cat", key="k", input={"contains": "cat"}, timeout=30
        ).passed
    page = httpx2.get(
        f"http://127.0.0.1:{ports['CONSOLE']}/",
        headers={"Authorization": "Bearer open-sesame"},
        trust_env=False,
    )
    assert f":{ports['FLOWER']}" in page.text
    children = up.children(recursive=True)
    up.send_signal(signal.SIGINT)
    assert up.wait(60) == 0
    assert not any(child.is_running() for child in children)


def test_importing_an_app_starts_nothing(new_deployment):
    here = new_deployment(None)
    here.run(sys.executable, "-c", "import workers.app")
    assert not (here.folder / ".redraft").exists()


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("version", "client"), [("5.5", "5."), ("5.6", "6.")])
def test_it_installs_and_runs_beside_an_older_celery(fleet, version, client):
    """It downloads packages. The producer has a fleet with Celery 5.7, and then a worker beside it."""
    venv.create(fleet.folder / "venv", symlinks=True)
    python = fleet.folder / "venv/bin/python"
    pins = [f"celery[redis]~={version}.0", f"kombu~={version}.0", "pytest"]
    subprocess.run(
        [sys.executable, "-m", "pip", "--python", python, "install", "-q", ROOT, *pins], check=True
    )
    code = (
        "import celery, redis, redraft; "
        "result = redraft.Client().review('review', 'a cat', key=input(), input={'contains': 'cat'}); "
        "print(celery.__version__, redis.__version__, result.status)"
    )

    def check(key):
        celery, redis, status = fleet.run(python, "-c", code, stdin=key).stdout.split()
        assert (celery[:3], redis[:2], status) == (version, client, "passed")

    worker = fleet.worker()
    check("first")
    kill(worker)
    fleet.start(python, "-m", "redraft", "worker", env={"REDRAFT_APP": ""})
    check("second")
    (fleet.folder / "test_it.py").write_text(
        "def test_it(redraft): assert redraft.run('generate', {'prompt': 'Hi'}, replies=['Hello.']).passed"
    )
    fleet.run(python, "-m", "pytest", "test_it.py")
