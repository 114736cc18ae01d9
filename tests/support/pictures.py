import base64
import io
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

from PIL import Image


def picture(colour, size=(8, 8), format="PNG"):
    Image.new("RGB", size, colour).save(file := io.BytesIO(), format)
    return file.getvalue()


def pictures_sent(body):
    """The bytes of each picture in a request to an OpenAI-compatible server."""
    parts = [
        part
        for each in body["messages"]
        if isinstance(each.get("content"), list)
        for part in each["content"]
    ]
    return [
        base64.b64decode(part["image_url"]["url"].partition(",")[2])
        for part in parts
        if "image_url" in part
    ]


@contextmanager
def serving(folder):
    """A web server for a folder. `asked` has each path, and a `status` in `errors` is sent once."""

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            return self.send_error(server.errors.pop()) if server.errors else super().do_GET()

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        server.url, server.asked, server.errors = f"http://127.0.0.1:{server.server_port}", [], []
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()
