"""The requests that are not reads."""

from typing import Any

from nbloader.errors import NbloaderError, ReadError, SourceError
from nbloader.storage.s3.bucket import Bucket
from nbloader.storage.s3.pages import ListedPage, page_in, version_of
from nbloader.storage.s3.request import Request
from nbloader.storage.s3.troubles import NOT_S3, Kind, Trouble
from nbloader.storage.store import ReadStats


class NoSuchBucket(SourceError):
    pass


class Call(Request[Any]):
    """A boto3 operation whose answer has no body to stream."""

    failure: type[NbloaderError] = SourceError
    least_patience = 3.0

    def __init__(self, bucket: Bucket, url: str, stats: ReadStats, operation: str, **parameters: Any) -> None:
        super().__init__(bucket, url, stats)
        self._operation = operation
        self._parameters = {"Bucket": bucket.name, **parameters} if bucket.name else parameters

    def attempt(self) -> Any:
        return self.bucket.call(self._operation, **self._parameters)

    def error_for(self, trouble: Trouble) -> NbloaderError:
        return NoSuchBucket() if trouble.kind is Kind.NO_BUCKET else super().error_for(trouble)


class ListPage(Call):
    verb = "listed"
    permission = "s3:ListBucket"

    def __init__(self, bucket: Bucket, url: str, stats: ReadStats, **parameters: Any) -> None:
        given = {name: value for name, value in parameters.items() if value}
        super().__init__(bucket, url, stats, "list_objects_v2", **given)

    def attempt(self) -> ListedPage:
        if (page := page_in(super().attempt())) is None:
            raise Trouble(*NOT_S3)
        return page


class ListBuckets(Call):
    verb = "listed"
    permission = "s3:ListAllMyBuckets"


class Put(Call):
    """An upload shows no progress and may rightly take long, so only its socket's timeout bounds it."""

    verb = "written"
    permission = "s3:PutObject"
    failure = ReadError
    may_be_hedged = False


class Delete(Call):
    verb = "deleted"
    permission = "s3:DeleteObject"
    failure = ReadError
    may_be_hedged = False  # a late twin could delete what was written since


class Stat(Call):
    """An object's size and version, or None. It asks for the object, since a refused HEAD gives no reason."""

    def __init__(self, bucket: Bucket, url: str, stats: ReadStats, key: str) -> None:
        super().__init__(bucket, url, stats, "get_object", Key=key)

    def attempt(self) -> tuple[int, bytes] | None:
        try:
            answer = super().attempt()
        except self.bucket.client.boto.exceptions.ClientError as error:
            if error.response["Error"].get("Code") == "NoSuchKey":
                return None
            raise
        answer["Body"].close()
        return answer["ContentLength"], version_of(answer.get("ETag", ""))


class FindEndpoint(Request[str]):
    """Asks no server. Empty for Amazon S3."""

    verb = "listed"
    failure = SourceError

    def attempt(self) -> str:
        return self.bucket.client.endpoint or ""
