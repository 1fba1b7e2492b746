"""The options that say how to reach S3, and the boto3 client that they give."""

import os
import re
import threading
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from nbloader.errors import SourceError, did_you_mean
from nbloader.options.spec import LoaderSpec
from nbloader.resources import around_fork
from nbloader.storage.s3.pages import pick_objects

#: Held to import an S3 library or set it up. A child that was forked in the middle of that would hang.
SETTING_UP = threading.Lock()
around_fork(before=SETTING_UP.acquire, after_in_parent=SETTING_UP.release, after_in_child=SETTING_UP.release)

_PLAIN_AWS = re.compile(r"https://s3(\.[a-z0-9-]+)?\.amazonaws\.com(\.cn)?")
_HOST = re.compile(r"[A-Za-z0-9._:-]+")
_REGION = re.compile(r"[A-Za-z0-9-]{1,63}")
MOST_CONNECTIONS = 256


class Client(NamedTuple):
    boto: Any
    endpoint: str | None  # None for Amazon S3's usual ones, which depend on the region
    credentials_from: str | None  # boto3's name for the place


@dataclass(frozen=True)
class Access:
    endpoint: str | None
    region: str | None
    profile: str | None
    anonymous: bool
    read_timeout: float

    @classmethod
    def of(cls, spec: LoaderSpec) -> "Access":
        """The environment's endpoint is taken now, so that a store stays with its server."""
        endpoint = spec.endpoint
        if not endpoint and os.environ.get("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "").lower() != "true":
            endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        if spec.region and not _REGION.fullmatch(spec.region):
            raise SourceError(f"{spec.region!r} is not a region. Write it as us-east-1, or leave it out.")
        endpoint = _checked(endpoint) if endpoint else None
        return cls(endpoint, spec.region, spec.aws_profile, spec.anonymous, spec.read_timeout)

    def new_client(self) -> Client:
        """Looks for credentials anew. It tries nothing twice: the retries are ours."""
        with SETTING_UP:
            import botocore.handlers
            import botocore.session
            from botocore.config import Config
            from botocore.exceptions import ProfileNotFound

            models = _service_models()

        # A silent socket is given up well before the object is, so that there is time to try another.
        silence = max(self.read_timeout / 4, min(self.read_timeout, 10))
        config = Config(
            signature_version=botocore.UNSIGNED if self.anonymous else None,
            retries={"total_max_attempts": 1, "mode": "standard"},
            connect_timeout=min(silence, 5),
            read_timeout=silence,
            max_pool_connections=MOST_CONNECTIONS,
        )
        session = botocore.session.Session(profile=self.profile)
        session.register_component("data_loader", models)
        try:
            client = session.create_client("s3", self.region, endpoint_url=self.endpoint, config=config)
        except ProfileNotFound as error:
            name = error.kwargs["profile"]
            hint = did_you_mean(name, session.available_profiles)
            fix = hint or " Check aws_profile= and AWS_PROFILE against `aws configure list-profiles`."
            raise SourceError(f"There is no AWS profile {name!r}.{fix}") from None
        # boto3's search for an error in an answer of 200 builds a tree of each page, and takes any web page
        # for a passing fault. pick_objects does that job for listings.
        if error_search := getattr(botocore.handlers, "_handle_200_error", None):
            client.meta.events.unregister("before-parse.s3.*", error_search)
        client.meta.events.register("before-parse.s3.*", pick_objects)
        credentials = None if self.anonymous else session.get_credentials()
        endpoint = _checked(client.meta.endpoint_url)
        return Client(
            client, None if _PLAIN_AWS.fullmatch(endpoint) else endpoint, credentials and credentials.method
        )


@cache
def _service_models() -> Any:
    """Reading them is most of the cost of a client, so all sessions share them."""
    from botocore.loaders import create_loader

    return create_loader()


def _checked(endpoint: str) -> str:
    """The endpoint is not repeated, since it may hold a password."""
    try:
        url = urlsplit(endpoint)
        is_url = url.scheme in ("http", "https") and _HOST.fullmatch(url.hostname or "") and url.port != 0
    except ValueError:
        is_url = False
    if not is_url or re.search(r"[@?#\s]|[^\0-\x7f]", endpoint):
        raise SourceError(
            "The S3 endpoint is not a plain URL. Write endpoint= or AWS_ENDPOINT_URL as http://host:port or "
            "https://host, with no password in it."
        )
    return url.geturl().rstrip("/")
