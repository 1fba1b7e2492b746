"""Why a request failed, what to do next, and what to tell the user.

No message repeats what a server or a library said, since that may hold a key, a token or a signature.
"""

import re
from enum import Enum, auto
from typing import Any

from nbloader.storage.store import LIST_AGAIN


class Kind(Enum):
    PASSING = auto()  # try again
    SLOW_DOWN = auto()  # try again, with fewer requests in flight
    UNREACHABLE = auto()  # try again, though only briefly if the server has never answered
    IDENTITY = auto()  # look for credentials anew, and try once more
    NO_BUCKET = auto()
    FINAL = auto()


class Trouble(Exception):
    def __init__(self, kind: Kind, cause: str, fix: str) -> None:
        super().__init__(kind, cause, fix)
        self.kind, self.cause, self.fix = kind, cause, fix


CHECK_SERVER = "Check the network and the server, then run it again; read_timeout= waits longer."
_RENEW = "Renew them, as with `aws sso login`, and run it again."
_CHECK_KEYS = "Check them with `aws sts get-caller-identity`, or name others with aws_profile=."

CHANGED = (Kind.FINAL, "it has changed since the listing", LIST_AGAIN)
CUT_SHORT = (Kind.PASSING, "the connection broke", CHECK_SERVER)
THROTTLED = (Kind.SLOW_DOWN, "the server keeps asking to slow down", "Run fewer jobs on this prefix at once.")
NOT_S3 = (Kind.UNREACHABLE, "the answer is not S3's", "Check endpoint= and any proxy.")
_EXPIRED = (Kind.IDENTITY, "the AWS credentials have expired and cannot be renewed", _RENEW)
_NOT_ACCEPTED = (Kind.IDENTITY, "the server does not accept the AWS credentials", _CHECK_KEYS)
_WRONG_REGION = (Kind.FINAL, "the bucket is in another region", "Give its region with region=.")

_BY_CODE = {
    "NoSuchBucket": (Kind.NO_BUCKET, "there is no such bucket", "Check its name, and endpoint= if any."),
    "InvalidBucketName": (Kind.NO_BUCKET, "that is not a bucket's name", "Write s3://bucket/prefix."),
    "NoSuchKey": (Kind.FINAL, "it was deleted after the listing", LIST_AGAIN),
    "404": (Kind.FINAL, "the server has nothing at that address", "Check the name, and endpoint= if any."),
    "InvalidRange": CHANGED,
    "InvalidObjectState": (
        Kind.FINAL,
        "it is archived in S3 Glacier or an archive tier",
        "Restore it with `aws s3api restore-object`, or leave it out with include=.",
    ),
    "RequestTimeTooSkewed": (Kind.FINAL, "this machine's clock is wrong", "Set the clock."),
    **dict.fromkeys(("ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired"), _EXPIRED),
    **dict.fromkeys(("InvalidAccessKeyId", "SignatureDoesNotMatch"), _NOT_ACCEPTED),
    **dict.fromkeys(("InvalidToken", "InvalidTokenId", "InvalidClientTokenId"), _NOT_ACCEPTED),
    **dict.fromkeys(("PermanentRedirect", "AuthorizationHeaderMalformed", "InvalidRegion"), _WRONG_REGION),
    **dict.fromkeys(("IllegalLocationConstraintException", "301"), _WRONG_REGION),
    **dict.fromkeys(("RequestTimeout", "IncompleteBody", "BadDigest"), CUT_SHORT),
    **dict.fromkeys(("SlowDown", "Throttling", "ThrottlingException", "KMS.ThrottlingException"), THROTTLED),
}


def diagnose(error: BaseException, permission: str, endpoint: str | None) -> Trouble | None:
    """None for an error that is neither the server's nor the network's."""
    import botocore.exceptions as boto
    from urllib3.exceptions import HTTPError

    if isinstance(error, Trouble):
        return Trouble(*error.args)  # without its frames, which hold the request
    if isinstance(error, boto.ClientError):
        return Trouble(*_refusal(error.response, error.operation_name, permission))
    if isinstance(error, boto.NoCredentialsError | boto.PartialCredentialsError):
        fix = "Run `aws configure`, give aws_profile=, or give anonymous=True for a public bucket."
        return Trouble(Kind.IDENTITY, "no AWS credentials were found", fix)
    if _is_about_credentials(error):
        return Trouble(Kind.IDENTITY, "the AWS credentials cannot be had or renewed", _RENEW)
    server = endpoint or "Amazon S3"
    if isinstance(error, boto.SSLError):
        fix = "Check http or https in endpoint=, and name a private certificate in AWS_CA_BUNDLE."
        return Trouble(Kind.UNREACHABLE, f"there is no trusted TLS connection to {server}", fix)
    if isinstance(error, boto.ConnectionError):
        return Trouble(Kind.UNREACHABLE, f"{server} cannot be reached", "Check the network and endpoint=.")
    if isinstance(error, boto.ReadTimeoutError):
        return Trouble(Kind.PASSING, "the server is silent", CHECK_SERVER)
    if isinstance(error, boto.HTTPClientError | boto.IncompleteReadError | boto.FlexibleChecksumError):
        return Trouble(*CUT_SHORT)
    if isinstance(error, HTTPError | OSError) or type(error).__name__ == "ResponseParserError":
        return Trouble(*CUT_SHORT)
    if isinstance(error, boto.BotoCoreError):
        fix = "Check the source, ~/.aws/config and the AWS_ variables."
        return Trouble(Kind.FINAL, f"boto3 cannot make the request ({type(error).__name__})", fix)
    return None


def _is_about_credentials(error: BaseException) -> bool:
    if type(error).__module__ == "botocore.exceptions":
        return bool(re.search("Credential|Token|SSO|Login|MFA|Metadata", type(error).__name__))
    return isinstance(error, RuntimeError) and "Credentials were refreshed" in str(error)


def _refusal(response: dict[str, Any], operation: str, permission: str) -> tuple[Kind, str, str]:
    status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    code = str(response.get("Error", {}).get("Code") or status)
    said = f"{code} {response.get('Error', {}).get('Message')}".lower()
    if code in _BY_CODE:
        return _BY_CODE[code]
    if status in (429, 503):
        return THROTTLED
    if status == 408 or (status >= 500 and status != 501):
        return Kind.PASSING, f"the server keeps failing with status {status}", CHECK_SERVER
    if operation.startswith(("AssumeRole", "GetRoleCredentials", "CreateToken")):
        return Kind.IDENTITY, "the profile's role cannot be assumed", _CHECK_KEYS
    if re.search(r"\bkms[.: ]", said):
        fix = "Allow kms:Decrypt on that key, and kms:GenerateDataKey to write; check that it is enabled."
        return Kind.FINAL, "its KMS key may not be used", fix
    if status in (401, 403):
        fix = f"Allow {permission} in the IAM and bucket policies, or use another role with aws_profile=."
        return Kind.IDENTITY, "permission is denied", fix
    name = code if re.fullmatch(r"[A-Za-z.]{1,40}", code) else "no code"
    return Kind.FINAL, f"the server refuses with status {status} ({name})", "Check the source and endpoint=."
