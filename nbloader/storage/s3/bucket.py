"""All that one process knows about a bucket: clients, region and pace. Its stores share it."""

import os
import threading
import time
from functools import lru_cache
from typing import Any

from nbloader.resources import PerProcess
from nbloader.storage.s3.access import Access, Client
from nbloader.storage.s3.connector import Connector
from nbloader.storage.s3.dispatch import Dispatcher

#: Where the connector finds the same credentials as boto3. Elsewhere it could go on to find another's.
_COMMON_CREDENTIALS = (
    *(None, "env", "shared-credentials-file", "config-file", "custom-process", "container-role", "iam-role"),
    *("assume-role", "assume-role-with-web-identity"),
)
_REGION_SECONDS = 2.0


class Bucket:
    def __init__(self, name: str, access: Access) -> None:
        self.name = name
        self.access = access
        self.connector = Connector(name, self._connector_settings)
        self.dispatcher = Dispatcher(access.read_timeout, on_idle=self.connector.rest)
        self.has_answered = False
        self.has_opaque_etags = False  # as under KMS, where an ETag looks like an MD5 and is none
        self._client: Client | None = None
        self._client_made = 0.0
        self._region: str | None = None
        self._client_lock = threading.Lock()
        self._region_lock = threading.Lock()

    @property
    def client(self) -> Client:
        if client := self._client:
            return client
        with self._client_lock:
            if not self._client:
                self._client, self._client_made = self.access.new_client(), time.monotonic()
            return self._client

    def renew(self, failed_at: float) -> None:
        """Looks for credentials again at the next request, unless that was done since."""
        with self._client_lock:
            if self._client_made < failed_at:
                self._client = None

    def call(self, operation: str, **parameters: Any) -> Any:
        """One request through boto3, which follows a redirection to another region."""
        answer = getattr(self.client.boto, operation)(**parameters)
        self.has_answered |= operation != "list_objects_v2" or "Columns" in answer
        if "Columns" in answer:  # a server that has regions names the bucket's with each listing
            self._region = _region_in(answer) or self.client.boto.meta.region_name
        return answer

    def suits_connector(self) -> bool:
        if not self.connector.is_usable:
            return False
        source = self.client.credentials_from
        if source not in _COMMON_CREDENTIALS:
            self.connector.give_up(f"it does not understand {source} credentials")
            return False
        return bool(source or self.access.anonymous) and self._find_region()

    def _find_region(self) -> bool:
        if self._region:
            return True
        if not self._region_lock.acquire(timeout=_REGION_SECONDS):
            return False
        try:
            if not self._region:
                try:
                    answer = self.call("head_bucket", Bucket=self.name)
                except Exception as error:  # a refusal names the region too
                    answer = getattr(error, "response", None) or {}
                self._region = _region_in(answer) or self.client.boto.meta.region_name
        finally:
            self._region_lock.release()
        return True

    def _connector_settings(self) -> dict[str, Any]:
        endpoint = self.client.endpoint
        return {
            "region": "us-east-1" if self._region in (None, "aws-global") else self._region,
            "endpoint": endpoint,
            "force_path_style": bool(endpoint),
            "profile": self.access.profile,
            "unsigned": self.access.anonymous,
        }


def _region_in(answer: dict[str, Any]) -> str | None:
    return answer.get("ResponseMetadata", {}).get("HTTPHeaders", {}).get("x-amz-bucket-region")


_recent = PerProcess(lambda: lru_cache(16)(lambda name, access, _environment: Bucket(name, access)))


def shared_bucket(name: str, access: Access) -> Bucket:
    """Loading again starts no new threads or connections, unless the AWS_ variables have changed."""
    environment = frozenset(item for item in os.environ.items() if item[0].startswith("AWS_"))
    return _recent.get()(name, access, environment)
