"""Makes Python programs that use certifi's certificates also trust the sandbox's gateway.

requests and pip read no trust store, and their variables override the file that a program names.
This module adds to certifi's file only, so a program that names another file trusts only that file.
"""
import os
import sys

HERE = os.path.dirname(__file__)
CERTIFI = ("certifi", "pip._vendor.certifi")


def extend(module):
    try:
        import ssl
    except ImportError:
        return

    original = ssl.SSLContext.load_verify_locations

    def load_verify_locations(self, cafile=None, capath=None, cadata=None):
        certifi = sys.modules.get(module)
        if hasattr(certifi, "where") and str(cafile) == certifi.where():
            # A distribution's certifi names the system's store, whose certificates need not be loaded twice.
            extra = "bundle.pem" if str(cafile).endswith("/cacert.pem") else "authority.pem"
            original(self, os.path.join(HERE, extra))
        return original(self, cafile, capath, cadata)

    ssl.SSLContext.load_verify_locations = load_verify_locations


class CertifiWatcher:
    """Finds no module. It waits for certifi, because importing ssl would slow the start of every program."""

    def find_spec(self, name, path=None, target=None):
        if name in CERTIFI:
            extend(name)


if sys.version_info[0] >= 3:
    sys.meta_path.insert(0, CertifiWatcher())
    for name in CERTIFI:
        if name in sys.modules:  # A .pth file has imported it.
            extend(name)
    # This module hides any other of its name. If there is none, Python ignores the error.
    sys.path[:] = [entry for entry in sys.path if entry != HERE]
    del sys.modules["sitecustomize"]
    import sitecustomize
