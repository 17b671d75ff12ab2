"""Download Moonshot's two pinned files into K3_CODE_DIR, so that the tests of its layer class run.

They come from where setup would take them. A file is kept only if it has its pinned hash.
"""

import hashlib
import sys

import requests
from urllib3.util import Retry

from deltafin.install.manifest import Manifest
from deltafin.install.remote import source_address
from deltafin.model.moonshot import PINNED_SHA256
from deltafin.settings import Settings

TIMEOUT_S = 60
RETRY = Retry(total=5, backoff_factor=4, status_forcelist=(429, 500, 502, 503, 504))


def main() -> None:
    settings = Settings.from_env()
    if settings.code_dir is None:
        sys.exit("K3_CODE_DIR is not set; set it to the folder that the files should go to.")
    settings.code_dir.mkdir(parents=True, exist_ok=True)
    session = requests.Session()
    session.mount("https://", requests.adapters.HTTPAdapter(max_retries=RETRY))
    for name, pinned in PINNED_SHA256.items():
        url = source_address(settings, Manifest()).url(name)
        try:
            response = session.get(url, timeout=TIMEOUT_S)
            response.raise_for_status()
        except requests.RequestException as error:
            sys.exit(f"Cannot download {url} ({error}); run this again later.")
        if hashlib.sha256(response.content).hexdigest() != pinned:
            sys.exit(f"{url} does not have the pinned hash; check the revision against model/moonshot.py.")
        (settings.code_dir / name).write_bytes(response.content)


if __name__ == "__main__":
    main()
