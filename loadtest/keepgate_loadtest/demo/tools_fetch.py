"""Download the tools demo's labelled requests from the repositories that publish them."""

import os
from pathlib import Path

import httpx
from tqdm import tqdm

from keepgate.core.errors import KeepgateError
from keepgate.core.files import write_atomically
from keepgate_models.bundled import model_path
from keepgate_models.toolcaller import ToolCaller
from keepgate_models.toolcaller.home_requests import CLINC_FILE, HWU64_FOLD

GITHUB = "https://raw.githubusercontent.com"
_HWU64 = f"xliuhw/NLU-Evaluation-Data/4356cd6db2c7d8cb21789d6203e57c580a91de44/{HWU64_FOLD}"
_CLINC = "clinc/oos-eval/48a0e1cff8f43dd4d0836ecb4ed5df08733e3d2e/data"


def fetch(folder: Path | None = None, host: str = GITHUB) -> Path:
    """HWU64's test files and CLINC150's out-of-scope queries. Files already there are kept."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = folder or cache / "keepgate" / "home-requests"
    tools = ToolCaller(model_path("home-tools")).tools
    sources = {f"testset/csv/{tool}.csv": _HWU64 for tool in tools if tool}
    # The start of each file, which a proxy's login page would not have.
    starts = dict.fromkeys(sources, b"answerid;") | {CLINC_FILE: b"{"}
    sources[CLINC_FILE] = _CLINC
    missing = [name for name in sources if not (folder / name).exists()]
    try:
        with httpx.Client(timeout=30, follow_redirects=True) as client:
            for name in tqdm(missing, "Downloading", disable=None if missing else True):
                content = client.get(f"{host}/{sources[name]}/{name}").raise_for_status().content
                if not content.startswith(starts[name]):
                    raise ValueError(f"{name} is not what was published")
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                write_atomically(folder / name, content)
    except (httpx.HTTPError, OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise KeepgateError(
            f"cannot download the requests to {folder} ({cause}); try again, or give your own "
            "copy with --data"
        ) from None
    return folder
