"""Writes the lab's image as an archive that Docker and containerd both load. There is no registry to ask."""

import hashlib
import io
import json
import platform
import shutil
import sys
import tarfile
from pathlib import Path

NAME = "lab.invalid/empty:1"


def archive(files: dict[str, bytes | str | None]) -> bytes:
    """Bytes make a file, text a link and None a folder."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.mode = 0o1777 if name == "tmp" else 0o755
            if isinstance(content, bytes):
                entry.size = len(content)
            elif isinstance(content, str):
                entry.type, entry.linkname = tarfile.SYMTYPE, content
            else:
                entry.type = tarfile.DIRTYPE
            tar.addfile(entry, io.BytesIO(content) if isinstance(content, bytes) else None)
    return buffer.getvalue()


def main(path: str, *variables: str) -> None:
    layer = archive(
        {
            **dict.fromkeys(("etc", "root", "tmp", "usr")),
            **{folder: f"usr/{folder}" for folder in ("bin", "lib", "lib64", "sbin")},
            "busybox": Path(shutil.which("busybox") or "").read_bytes(),
            "etc/passwd": b"root:x:0:0::/root:/bin/sh\n",
            "etc/group": b"root:x:0:\n",
        }
    )
    config = {
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "os": "linux",
        # It also serves as the sandbox of each pod, which has only to wait, and to end when told.
        "config": {
            "Env": ["PATH=/usr/bin", *variables],
            "Entrypoint": ["/busybox", "sh", "-c", "trap exit TERM; /busybox sleep 999999 & wait"],
        },
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [NAME], "Layers": ["layer.tar"]}]
    documents = {"config.json": json.dumps(config).encode(), "manifest.json": json.dumps(manifest).encode()}
    Path(path).write_bytes(archive({"layer.tar": layer, **documents}))


if __name__ == "__main__":
    main(*sys.argv[1:])
