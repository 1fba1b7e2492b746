import pytest

from nbloader.errors import SourceError
from nbloader.storage.opening import normalize_source
from tests.support.stores import store_at


@pytest.mark.parametrize(
    "typed",
    [
        "S3://my.bucket/a b/c",
        "s3a://my.bucket/a b/c/",
        "  s3://my.bucket/a b/c/\n",
        "s3:/my.bucket/a b/c",
        "arn:aws:s3:::my.bucket/a b/c",
        "https://my.bucket.s3.eu-west-1.amazonaws.com/a+b/c/",
        "https://s3.amazonaws.com/my.bucket/a%20b/c?X-Amz-Signature=1",
        "https://eu-west-1.console.aws.amazon.com/s3/buckets/my.bucket?region=eu-west-1&prefix=a+b/c/",
    ],
)
def test_every_spelling_is_one_source(typed):
    assert normalize_source(typed) == "s3://my.bucket/a b/c"


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("s3://", {}, "names no bucket"),
        ("gs://bucket/a", {}, "gs:// sources cannot be read"),
        ("s3://key:hunter2@bucket/a", {}, "cannot hold credentials"),
        ("s3://key:hunter2/more@bucket/a", {}, "cannot hold credentials"),
        ("https://example.com/a?token=hunter2", {}, "not an address of Amazon S3"),
        ("s3://bucket/a", {"endpoint": "127.0.0.1:9"}, "not a plain URL"),
        ("s3://bucket/a", {"endpoint": "http://127.0.0.1:port"}, "not a plain URL"),
        ("s3://bucket/a", {"endpoint": "http://key:hunter2@127.0.0.1:9"}, "not a plain URL"),
        ("s3://bucket/a", {"region": "US East (Ohio)"}, "not a region"),
    ],
)
def test_a_bad_address_is_refused_without_its_secret(source, options, message):
    with pytest.raises(SourceError, match=message) as refusal:
        store_at(source, **options)
    assert "hunter2" not in str(refusal.value)
