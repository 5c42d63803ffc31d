"""Reads as much of HTTP/1 as a repeated run needs.

The tracer imports this file by itself, so it must import nothing of gpud's.
"""

from __future__ import annotations

import os
import re

#: The method and the path. A long line may have been cut.
REQUEST = re.compile(rb"([A-Z]{3,16}) ([^\s?]+)(\S* HTTP/1\.|\S{2000})")
END_OF_HEAD = b"\r\n\r\n"
#: These run no code of their users', so a download from them has no effect.
_FILE_HOSTS = re.compile(
    rb"([\w.-]+\.)?(s3((\.dualstack)?[.-][a-z]{2}-[a-z-]+\d)?\.amazonaws\.com|storage\.googleapis\.com"
    rb"|blob\.core\.windows\.net|hf\.co)|(cdn-lfs[\w-]*\.)?huggingface\.co"
    rb"|raw\.githubusercontent\.com|download\.pytorch\.org"
)
#: Hugging Face's Hub takes this question about files as a POST.
_ABOUT_FILES = re.compile(rb"/api/(models|datasets)/.*/paths-info/")
#: What the Hub's library reads from a mirror, whose host may also serve other things.
_OF_THE_HUB = re.compile(rb"/api/(models|datasets|resolve-cache)/|/resolve/")
#: Headers that differ each time, or once the first answer is in a cache, and ask for nothing else.
_VARYING = re.compile(
    rb"([\w-]*(date|request-id|invocation-id|trace[\w-]*)|baggage|user-agent|amz-sdk-request"
    rb"|if-none-match|if-modified-since):|authorization: AWS4-",
    re.IGNORECASE,
)


def header(message: bytes, name: bytes) -> bytes:
    """In lower case, and empty if there is none."""
    head = message.partition(END_OF_HEAD)[0].lower()
    return head.partition(b"\r\n%s:" % name)[2].partition(b"\r\n")[0].strip()


def length_of_body(message: bytes) -> int | None:
    return int(length) if (length := header(message, b"content-length")).isdigit() else None


def is_download(request: bytes) -> bool:
    """Whether it only reads from a host that is known to serve nothing but files."""
    found, host = REQUEST.match(request), header(request, b"host")
    if not found or not (found[1] in (b"GET", b"HEAD") or _is_about_files(found)):
        return False
    mirror = os.fsencode(os.environ.get("HF_ENDPOINT", "")).lower().partition(b"//")[2]
    is_mirror = host and host == mirror.partition(b"/")[0] and _OF_THE_HUB.search(found[2])
    return bool(is_mirror or _FILE_HOSTS.fullmatch(host.removesuffix(b":443")))


def _is_about_files(request: re.Match[bytes]) -> bool:
    return request[1] == b"POST" and bool(_ABOUT_FILES.search(request[2]))


def essence(request: bytes) -> bytes | None:
    """What is the same whenever this is asked. None until the whole request is there."""
    head, end, body = request.partition(END_OF_HEAD)
    if not end or len(body) < (length_of_body(head) or 0):
        return None
    return b"\r\n".join(e for e in head.split(b"\r\n") if not _VARYING.match(e)) + end + body


def is_whole(request: bytes, answer: bytes) -> bool:
    """Whether the answer shows that nothing more of it is to come."""
    if (end := answer.find(END_OF_HEAD)) < 0:
        return False
    head = answer[:end]
    if request.startswith(b"HEAD ") or head[9:12] in (b"204", b"304"):
        return True
    if b"chunked" in header(head, b"transfer-encoding"):
        return answer.endswith(b"\r\n0" + END_OF_HEAD)
    return length_of_body(head) == len(answer) - end - len(END_OF_HEAD)
