"""Makes Python programs that use certifi's certificates also trust the sandbox's gateway.

requests and pip read no trust store, and their variables override the file that a program names.
This module adds to certifi's file only, so a program that names another file trusts only that file.

It takes the place of the empty urllib/__init__.py, which no variable or option keeps a client from importing.
A Python that is installed later finds it on PYTHONPATH, as sitecustomize.
"""

import os
import sys

FILES = "{FilesPath}"
CERTIFI = ("certifi", "pip._vendor.certifi")


def extend(module: str) -> None:
    try:
        import ssl
    except ImportError:
        return

    original = ssl.SSLContext.load_verify_locations

    def load_verify_locations(
        self: ssl.SSLContext, cafile: "str | None" = None, capath: "str | None" = None, cadata: "str | None" = None
    ) -> None:
        where = getattr(sys.modules.get(module), "where", None)
        if where and str(cafile) == where():
            # A distribution's certifi names the system's store, whose certificates need not be loaded twice.
            extra = "bundle.pem" if str(cafile).endswith("/cacert.pem") else "authority.pem"
            original(self, os.path.join(FILES, extra))
        original(self, cafile, capath, cadata)

    ssl.SSLContext.load_verify_locations = load_verify_locations  # type: ignore[method-assign, assignment]


class CertifiWatcher:
    """Finds no module. It waits for certifi, because importing ssl would slow the start of every program."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name in CERTIFI:
            extend(name)


if os.path.isdir(FILES) and not any(type(finder).__name__ == "CertifiWatcher" for finder in sys.meta_path):
    sys.meta_path.insert(0, CertifiWatcher())
    for name in CERTIFI:
        if name in sys.modules:
            extend(name)

if __name__ == "sitecustomize":
    # This module hides any other of its name. If there is none, Python ignores the error.
    sys.path[:] = [entry for entry in sys.path if entry != FILES]
    del sys.modules[__name__]
    __import__(__name__)
