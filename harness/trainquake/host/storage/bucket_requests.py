"""What an S3 request does, in the words that operations on files have, so that one judge serves both."""

from __future__ import annotations

import re
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

#: A part of a multipart upload, or its beginning or abortion. No name comes or goes.
UPLOAD = "upload"


class S3Request(NamedTuple):
    #: As S3 calls it.
    name: str
    #: Empty for one that concerns no object.
    kind: str
    key: str


def classify(method: str, target: str, is_a_copy: bool, body: bytes) -> S3Request:
    url = urlsplit(target)
    key, query = unquote(url.path.lstrip("/").partition("/")[2]), parse_qs(url.query, keep_blank_values=True)
    if method == "POST" and "delete" in query:
        first = re.search(rb"<Key>(.*?)</Key>", body)
        return S3Request("DeleteObjects", "delete", first[1].decode(errors="replace") if first else "")
    if not key:
        return S3Request("ListObjects", "read" if method == "GET" else "", query.get("prefix", [""])[0])
    if "uploadId" in query or "uploads" in query:
        name, kind = {
            "POST": ("CreateMultipartUpload", UPLOAD)
            if "uploads" in query
            else ("CompleteMultipartUpload", "create"),
            "PUT": ("UploadPart", UPLOAD),
            "DELETE": ("AbortMultipartUpload", UPLOAD),
        }.get(method, ("ListParts", ""))
    elif query.keys() & {"acl", "tagging", "attributes", "retention", "legal-hold"}:
        name, kind = method, ""
    else:
        name, kind = {
            "PUT": ("CopyObject" if is_a_copy else "PutObject", "create"),
            "DELETE": ("DeleteObject", "delete"),
            "GET": ("GetObject", "open"),
            "HEAD": ("HeadObject", "read"),
        }.get(method, (method, ""))
    return S3Request(name, kind, key)
