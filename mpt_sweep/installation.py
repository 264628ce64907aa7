"""Where this copy of mpt-sweep keeps its configs, and which version of the code it is."""

import hashlib
from functools import cache
from pathlib import Path

PACKAGE_DIR = Path(__file__).parent
# A wheel carries conf/ inside the package; a checkout has it alongside.
CONF_DIR = PACKAGE_DIR / "conf" if (PACKAGE_DIR / "conf").is_dir() else PACKAGE_DIR.parent / "conf"

_DECIDES_RESULTS = (
    "losses.py",
    "streams.py",
    "device_images.py",
    "specs/evaluations.py",
    "specs/measurements.py",
    "models/**/*.py",
    "training/**/*.py",
    "evaluation/**/*.py",
)


@cache
def code_version() -> str:
    """The release, and a hash of the source that trains and measures, as in 0.2.0+3fa9c1d2."""
    from importlib.metadata import version

    content = hashlib.sha256()
    for pattern in _DECIDES_RESULTS:
        for path in sorted(PACKAGE_DIR.glob(pattern)):
            content.update(path.read_bytes())
    return f"{version('mpt-sweep')}+{content.hexdigest()[:8]}"
