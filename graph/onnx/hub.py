"""Fetch the files that an `hf://` address names."""

from __future__ import annotations

import os
import posixpath
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from trivium.graph.errors import ModelError

SCHEME = "hf://"


@dataclass(frozen=True)
class HubFile:
    """One file in a Hugging Face model repository."""

    repository: str
    file: str
    revision: str | None = None

    @classmethod
    def parse(cls, address: str) -> HubFile:
        """Read `hf://owner/repo[@revision]/file`. With no owner, the file needs `@revision` to be nested."""
        parts = address.removeprefix(SCHEME).split("/")
        if len(parts) < 2 or any(part in ("", ".", "..") for part in parts):
            raise ModelError(f"{address} names no file. Write hf://owner/repository/path/to/model.onnx.")
        length = 1 if len(parts) == 2 or "@" in parts[0] else 2
        repository, _, revision = "/".join(parts[:length]).partition("@")
        return cls(repository, "/".join(parts[length:]), unquote(revision) or None)

    def beside(self, location: str, fetched: Path) -> HubFile:
        """The file at a relative location, from the same commit as this one, which is at `fetched`."""
        snapshot = fetched.parents[self.file.count("/")]
        file = posixpath.normpath(posixpath.join(posixpath.dirname(self.file), location))
        return HubFile(self.repository, file, snapshot.name)

    def fetch(self) -> Path:
        """The file's path in the hub client's cache, downloaded if need be."""
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        try:
            from huggingface_hub import hf_hub_download
        except ImportError as error:
            raise ModelError(
                "hf:// addresses need the model-hub client. Install it with: pip install 'trivium[hub]'"
            ) from error
        try:
            return Path(hf_hub_download(self.repository, self.file, revision=self.revision))
        except Exception as error:  # The client's errors, and its HTTP library's, share no base class.
            cause = " ".join(str(error).split()) or type(error).__name__
            raise ModelError(
                f"cannot fetch {self.file!r} from the repository {self.repository!r}: {cause.rstrip('.')}. "
                "Check the address and the network; for a private model, set HF_TOKEN."
            ) from error
