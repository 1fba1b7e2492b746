"""One page of a listing.

boto3 takes 70 microseconds for each object in it, and even a bare XML tree takes 15, mostly in the garbage
collector. So the objects are picked out first, and boto3 parses what is left.
"""

import hashlib
import html
import re
from typing import Any, NamedTuple
from urllib.parse import unquote_plus

from nbloader.storage.listing import VERSION_BYTES

_DIGEST = re.compile(r'(?:W/)?"?([0-9a-fA-F]{32})(?:-\d+)?"?')
_KEY, _SIZE, _ETAG = (re.compile(f"<{name}>([^<]*)") for name in ("Key", "Size", "ETag"))


class ListedPage(NamedTuple):
    keys: list[str]  # whole keys, with the prefix
    sizes: list[int]
    versions: list[bytes]
    folders: list[str]
    next_token: str | None


def version_of(etag: str) -> bytes:
    """The digest in an ETag, which is mostly the object's MD5; or a digest of any other ETag."""
    if match := _DIGEST.fullmatch(etag):
        return bytes.fromhex(match[1])
    return hashlib.blake2b(etag.strip('"').encode(), digest_size=VERSION_BYTES).digest()


def pick_objects(
    operation_model: Any, response_dict: dict[str, Any], customized_response_dict: dict[str, Any], **_: Any
) -> None:
    """A handler for boto3's before-parse event. It adds "Columns" to the answer, if that is a listing."""
    if operation_model.name != "ListObjectsV2" or response_dict["status_code"] != 200:
        return
    text = response_dict["body"].decode(errors="replace").replace("&quot;", '"').replace("&#34;", '"')
    if not text.rstrip().endswith("</ListBucketResult>"):
        response_dict["body"] = b"<ListBucketResult/>"
        return
    head, *objects = text.split("<Contents>")
    response_dict["body"] = (head + "".join([each.partition("</Contents>")[2] for each in objects])).encode()
    customized_response_dict["Columns"] = [
        [html.unescape(match[1]) if (match := pattern.search(each)) else "" for each in objects]
        for pattern in (_KEY, _SIZE, _ETAG)
    ]


def page_in(answer: dict[str, Any]) -> ListedPage | None:
    """None if the answer is no listing, or one that cannot be taken to its end."""
    token = answer.get("NextContinuationToken") if answer.get("IsTruncated") else None
    if "Columns" not in answer or (answer.get("IsTruncated") and not token):
        return None
    keys, sizes, etags = answer["Columns"]
    if answer.get("EncodingType") == "url":
        keys = list(map(unquote_plus, keys))
    folders = [each["Prefix"] for each in answer.get("CommonPrefixes", [])]
    return ListedPage(keys, [int(size or 0) for size in sizes], list(map(version_of, etags)), folders, token)
