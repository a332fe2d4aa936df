"""What a signed bundle says, and the little that it may say."""

import hashlib
import re
from collections.abc import Callable
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from keepgate.candidates.history import Values
from keepgate.candidates.signing import is_signed_by
from keepgate.core.errors import RequestError
from keepgate_models.text import decode_text

FORMAT = 1
MAX_BUNDLE_BYTES = 2**29
MAX_MANIFEST_BYTES = 2**22
PART_BYTES = 2**20
"""Files are stored and fetched in parts of this size."""

_FILE_KEYS = ("edge.model", "edge.head", "edge.labels_file", "edge.catalog", "calibrator")
_EDGE = (
    *("version", "scores", "labels", "output", "confidence_output", "features", "allow_missing"),
    *("image", "text", "embedding", "boxes", "cutoff"),
)
_POLICY = ("low", "high", "high_by_class", "raw_ceiling", "min_margin")
CARRIED = frozenset(
    [*_FILE_KEYS, *(f"edge.{key}" for key in _EDGE), *(f"policy.{key}" for key in _POLICY)]
)
"""A key is the device's own until it is listed here. None of these names code or an address."""
_FILE_NAME = re.compile(r"[a-z_]+-[0-9a-f]{12}(\.[a-z]{1,5})?")

Digest = Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]


class File(Struct, frozen=True):
    digest: Digest
    size: Annotated[int, Meta(ge=0)]

    @classmethod
    def of(cls, content: bytes) -> "File":
        return cls(hashlib.sha256(content).hexdigest(), len(content))

    @property
    def parts(self) -> range:
        return range(-(-self.size // PART_BYTES))


class _Header(Struct, frozen=True):
    format: int


class Manifest(_Header, frozen=True):
    cascade: str
    task: str
    values: Values
    """All of `CARRIED` that the set has. A device drops those that are not here."""
    files: dict[str, File]

    def check(self) -> None:
        if strangers := sorted(self.values.keys() - CARRIED):
            raise RequestError(f"a bundle may not set {strangers[0]!r:.70}")
        if sum(each.size for each in self.files.values()) > MAX_BUNDLE_BYTES:
            raise RequestError(f"a bundle's files may take {MAX_BUNDLE_BYTES // 2**20} MiB in all")
        named: list[Any] = []
        with_files(self.values, lambda key, name: named.append(name))
        for name in (*named, *self.files):
            if not (isinstance(name, str) and name in self.files and _FILE_NAME.fullmatch(name)):
                raise RequestError(f"the bundle names {name!r:.70}, which is not a file of its own")

    def check_file(self, name: str, content: bytes) -> None:
        if File.of(content) != self.files[name]:
            raise RequestError(f"{name} is not the file that was signed")
        if name == self.values.get("calibrator") and _names_plugin(content):
            raise RequestError(
                "the calibrator is a plug-in, and a bundle may not name code; "
                "tune again with a built-in calibrator"
            )


def with_files(values: Values, change: Callable[[str, Any], Any]) -> Values:
    """The values, with each file's name passed through `change`, after its key."""
    changed = values | {key: change(key, values[key]) for key in _FILE_KEYS if key in values}
    if isinstance(text := values.get("edge.text"), dict):
        tokenizer = change("edge.text.tokenizer", text.get("tokenizer"))
        changed["edge.text"] = text | {"tokenizer": tokenizer}
    return changed


def _names_plugin(calibrator: bytes) -> bool:
    """Loading one would already import it."""
    try:
        left = [msgspec.json.decode(decode_text(calibrator))]
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise RequestError("the bundle's calibrator is not JSON") from None
    while left:
        if isinstance(value := left.pop(), dict):
            if value.get("kind") == "plugin":
                return True
            left += value.values()
        elif isinstance(value, list):
            left += value
    return False


class Signed(Struct, frozen=True):
    manifest: bytes
    signature: bytes
    signer: str
    """The public key. A device goes by its own copy, and never by this."""

    @property
    def name(self) -> str:
        """The same set has the same name, whenever and by whomever it is signed."""
        return hashlib.sha256(self.manifest).hexdigest()[:12]

    def open(self, public: str) -> Manifest:
        if not is_signed_by(public, self.manifest, self.signature):
            raise RequestError("the bundle's signature is not by the expected key")
        try:
            if msgspec.json.decode(self.manifest, type=_Header).format > FORMAT:
                raise RequestError("a newer keepgate made this bundle; upgrade keepgate")
            manifest = msgspec.json.decode(self.manifest, type=Manifest)
        except (msgspec.DecodeError, RecursionError) as error:
            raise RequestError(f"the bundle's manifest cannot be read ({error!s:.200})") from None
        manifest.check()
        return manifest
