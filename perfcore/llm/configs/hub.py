"""A model's config.json from the Hugging Face Hub, or a file beside it, and never a local path."""

import re
import time
from typing import TYPE_CHECKING

from perfcore.errors import InputError, PerfcoreError, first_line, quoted
from perfcore.llm.configs.text import MAX_BYTES, parse

if TYPE_CHECKING:
    import httpx2

TIMEOUT_S = 15.0
CONFIG = "config.json"

_PART = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,95}"
_NAME = re.compile(rf"({_PART}/{_PART})(?:@({_PART}))?")
_LINK = re.compile(
    rf"(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)/({_PART}/{_PART})"
    rf"(?:/(?:tree|blob|resolve|raw)/({_PART})(?:/config\.json)?)?/?(?:\?\S*)?"
)


def parse_name(text: str) -> tuple[str, str | None] | None:
    """The repository and revision in `owner/name`, `owner/name@revision` or a model page's link."""
    match = _LINK.fullmatch(text.strip()) or _NAME.fullmatch(text.strip())
    return (match[1], match[2]) if match and ".." not in match[0] else None


class MissingFileError(InputError):
    """The repository is there, and lacks the file."""


def _refusal(
    repository: str, status: int, file: str, code: str | None, anonymous: bool
) -> PerfcoreError:
    if anonymous and code == "GatedRepo":
        return InputError(f"{repository} is gated; give its config.json instead")
    if code == "GatedRepo":
        return InputError(
            f"{repository} is gated: accept its licence on the Hub and set HF_TOKEN, "
            "or give its config.json instead"
        )
    if code == "EntryNotFound" or (status == 404 and not code and file != CONFIG):
        return MissingFileError(f"{repository} has no {file}")
    if code == "RevisionNotFound":
        return InputError(f"{repository} has no such revision")
    if anonymous and status in (401, 403, 404):
        return InputError(f"the Hub has no public model {repository}")
    if status in (401, 403, 404):
        return InputError(
            f"the Hub has no model {repository}, or it is private and needs a valid HF_TOKEN"
        )
    return PerfcoreError(f"the Hub answered with status {status} for {repository}; try again later")


def _client() -> "httpx2.Client":
    """Our own, because each major version of huggingface_hub uses another HTTP library."""
    import httpx2

    variables = "ALL_PROXY, HTTPS_PROXY or HTTP_PROXY"
    try:
        return httpx2.Client(follow_redirects=True, timeout=TIMEOUT_S)
    except ImportError:
        raise PerfcoreError(
            f"the SOCKS proxy in {variables} needs `pip install socksio`; "
            "or give the config.json instead"
        ) from None
    except (ValueError, httpx2.InvalidURL):  # their messages may quote the proxy's password
        raise PerfcoreError(
            f"{variables} must be an http://, https:// or socks5:// address, and NO_PROXY a list "
            "of hosts; or give the config.json instead"
        ) from None


def fetch_config(name: str, file: str = CONFIG, *, anonymous: bool = False) -> bytes:
    """Streamed rather than cached, so that a huge or endless file can be dropped part-way.

    A page must be `anonymous`: this machine's token would show its private models to any viewer.
    """
    if (parsed := parse_name(name)) is None:
        raise InputError(f"a Hub name looks like openai-community/gpt2, got {quoted(name)}")
    repository, revision = parsed

    import httpx2  # these take a fraction of a second, which only this lookup should pay
    from huggingface_hub import constants, errors, get_token, hf_hub_url

    if constants.HF_HUB_OFFLINE:
        raise PerfcoreError(f"cannot fetch {repository} while HF_HUB_OFFLINE is set")
    deadline_s, data = time.monotonic() + TIMEOUT_S, bytearray()
    try:
        url = hf_hub_url(repository, file, revision=revision)
        # The library's own headers carry telemetry, and cost a second request.
        headers = {"User-Agent": "perfcore", "Accept-Encoding": "identity"}
        if not (anonymous or constants.HF_HUB_DISABLE_IMPLICIT_TOKEN) and (token := get_token()):
            headers["Authorization"] = f"Bearer {token}"
        with _client() as client, client.stream("GET", url, headers=headers) as response:
            if response.status_code != 200:
                code = response.headers.get("X-Error-Code")
                raise _refusal(repository, response.status_code, file, code, anonymous)
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) > MAX_BYTES:
                    raise InputError(f"{repository}'s {file} is over {MAX_BYTES // 10**6} MB")
                if time.monotonic() > deadline_s:
                    raise httpx2.ReadTimeout("the download is too slow")
    except errors.HFValidationError:
        raise InputError(f"{quoted(name)} is not a valid Hub name") from None
    except httpx2.TimeoutException:
        raise PerfcoreError(f"the Hub did not send {repository} within {TIMEOUT_S:g} s") from None
    except (httpx2.LocalProtocolError, UnicodeError):  # their messages would quote the token
        raise PerfcoreError("cannot send a request to the Hub; check HF_TOKEN") from None
    except PerfcoreError:
        raise
    except Exception as error:  # httpx2 lets through those of ssl and socksio
        raise PerfcoreError(
            f"cannot reach the Hub ({first_line(error, 100)}); give the config.json instead"
        ) from None
    try:
        parse(bytes(data))
    except InputError as error:  # such as the page of a captive portal, which must not be cached
        raise PerfcoreError(f"the Hub's answer for {repository} is unusable: {error}") from None
    return bytes(data)
