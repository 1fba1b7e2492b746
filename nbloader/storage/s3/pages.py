"""One page of a listing. boto3 takes ten times as long to parse one, so it is handed an empty body."""

import hashlib
import re
from typing import Any, NamedTuple
from urllib.parse import unquote_plus
from xml.etree import ElementTree

from nbloader.storage.listing import VERSION_BYTES

_DIGEST = re.compile(r'(?:W/)?"?([0-9a-fA-F]{32})(?:-\d+)?"?')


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


def read_page(response_dict: dict[str, Any], customized_response_dict: dict[str, Any], **_: Any) -> None:
    """A handler for boto3's before-parse event. It adds "Page" to the answer, if that is a listing."""
    if response_dict["status_code"] != 200:
        return
    body, response_dict["body"] = response_dict["body"], b"<ListBucketResult/>"
    try:
        root = ElementTree.fromstring(body)
        space, name = root.tag[: root.tag.find("}") + 1], root.tag.rpartition("}")[2]
        if name == "ListBucketResult":
            customized_response_dict["Page"] = _page_in(root, space)
    except (ElementTree.ParseError, ValueError):
        pass


def _page_in(root: ElementTree.Element, space: str) -> ListedPage:
    def column(items: list[ElementTree.Element], name: str) -> list[str]:
        tag = space + name
        return [item.findtext(tag, "") for item in items]

    contents = root.findall(space + "Contents")
    keys, folders = column(contents, "Key"), column(root.findall(space + "CommonPrefixes"), "Prefix")
    if root.findtext(space + "EncodingType") == "url":
        keys, folders = list(map(unquote_plus, keys)), list(map(unquote_plus, folders))
    token = root.findtext(space + "NextContinuationToken") or None
    is_truncated = root.findtext(space + "IsTruncated") == "true"
    if is_truncated and not token:
        raise ValueError("the rest of the listing would be lost")
    sizes, versions = map(int, column(contents, "Size")), map(version_of, column(contents, "ETag"))
    return ListedPage(keys, list(sizes), list(versions), folders, token if is_truncated else None)
