"""Odd answers, and what must come of each."""

import gzip
import random
import zlib
from dataclasses import dataclass

from tests.backends.http.servers import ok

LIMIT = 100_000
LOST, MALFORMED, TOO_LARGE = "ConnectionLost", "MalformedResponse", "ResponseTooLarge"


@dataclass(frozen=True)
class Answer:
    data: bytes
    expected: tuple[int, bytes] | str
    """The status and the body, or the name of the error."""
    reusable: bool = False
    closes: bool = False
    """The server closes the connection after these bytes."""
    method: str = "POST"
    unlike_aiohttp: str = ""
    """Why aiohttp is no reference for this one."""


def head(*lines, status=b"HTTP/1.1 200 OK"):
    return b"\r\n".join([status, *lines, b"", b""])


def chunks(*pieces, end=b"0\r\n\r\n"):
    return b"".join(b"%x\r\n%b\r\n" % (len(piece), piece) for piece in pieces) + end


def good(data, body=b"hi", status=200, **options):
    return Answer(data, (status, body), **{"reusable": True} | options)


def last(data, body=b"hi", status=200, **options):
    """A good answer after which the connection must not be used."""
    return Answer(data, (status, body), **options)


LENGTH, CHUNKED, GZIP = b"Content-Length: 2", b"Transfer-Encoding: chunked", b"Content-Encoding: gzip"
DEFLATE, HI, ZIPPED = b"Content-Encoding: deflate", ok(b"hi"), gzip.compress(b"hi", mtime=0)
NOISE = random.Random(1).randbytes(LIMIT)
NOT_FOUND = b"HTTP/1.1 404 Not Found"
SURPLUS = "it fails a whole answer for the bytes that follow it"

ANSWERS = {
    "plain": good(HI),
    "empty": good(ok(b""), b""),
    "no reason phrase": good(head(LENGTH, status=b"HTTP/1.1 200") + b"hi"),
    "reason in Latin-1": good(head(LENGTH, status=b"HTTP/1.1 200 Gr\xfc\xdfe") + b"hi"),
    "unknown status": good(head(LENGTH, status=b"HTTP/1.1 799 Odd") + b"hi", status=799),
    "bare line feeds": good(b"HTTP/1.1 200 OK\nContent-Length: 2\n\nhi"),
    "blank lines first": good(b"\r\n\r\n" + HI),
    "odd case and spacing": good(head(b"cOnTeNt-LeNgTh:   2  ", b"X-Empty:", b"X-Tab:\ta") + b"hi"),
    "folded header": good(head(b"X-Long: a", b" b", LENGTH) + b"hi"),
    "header that is not UTF-8": good(ok(b"hi", b"X-Name: \xff\xfe\x01")),
    "header of 60 kB": good(ok(b"hi", b"Content-Security-Policy: " + b"a" * 60_000)),
    "repeated headers": good(ok(b"hi", *[b"Set-Cookie: a=b"] * 100)),
    "offer to upgrade": good(ok(b"hi", b"Upgrade: h2", b"Connection: Upgrade, Keep-Alive")),
    "body that looks like an answer": good(ok(HI), HI),
    "body at the limit": good(ok(NOISE), NOISE),
    "connection close": last(ok(b"hi", b"Connection: close"), closes=True),
    "HTTP/1.0": last(head(LENGTH, status=b"HTTP/1.0 200 OK") + b"hi", closes=True),
    "HTTP/1.0 with keep-alive": good(head(LENGTH, b"Connection: keep-alive", status=b"HTTP/1.0 200 OK") + b"hi"),
    # Bodies that end with the connection
    "until close": last(head() + b"hi", closes=True),
    "nothing until close": last(head(), b"", closes=True),
    "identity until close": last(head(b"Transfer-Encoding: identity") + b"hi", closes=True),
    "gzip until close": last(head(GZIP) + ZIPPED, closes=True),
    # Chunks
    "chunked": good(head(CHUNKED) + chunks(b"h", b"i")),
    "no chunks": good(head(CHUNKED) + chunks(), b""),
    "chunked in capitals": good(head(CHUNKED.upper()) + b"0A\r\n0123456789\r\n000\r\n\r\n", b"0123456789"),
    "chunk extensions": good(head(CHUNKED) + b'2;a=b;c="d"\r\nhi\r\n0;e\r\n\r\n'),
    "space after a chunk's size": good(head(CHUNKED) + b"2 \r\nhi\r\n0\r\n\r\n"),
    "many tiny chunks": good(head(CHUNKED) + chunks(*[b"a"] * 50_000), b"a" * 50_000),
    "trailers": good(head(CHUNKED) + chunks(b"hi", end=b"0\r\nX-Sum: 1\r\nX-More: 2\r\n\r\n")),
    "trailer that claims an encoding": good(head(CHUNKED) + chunks(b"hi", end=b"0\r\n" + GZIP + b"\r\n\r\n")),
    # No body
    "204": good(head(status=b"HTTP/1.1 204 No Content"), b"", 204),
    "204 with length 0": good(head(b"Content-Length: 0", status=b"HTTP/1.1 204 No Content"), b"", 204),
    "204 with a length": last(head(LENGTH, status=b"HTTP/1.1 204 No Content"), b"", 204),
    "204 with a body": last(head(LENGTH, status=b"HTTP/1.1 204 No Content") + b"hi", b"", 204, unlike_aiohttp=SURPLUS),
    "204 that claims chunks": last(head(CHUNKED, status=b"HTTP/1.1 204 No Content"), b"", 204),
    "304": good(head(status=b"HTTP/1.1 304 Not Modified"), b"", 304),
    "304 with a length": last(head(LENGTH, GZIP, status=b"HTTP/1.1 304 Not Modified"), b"", 304),
    "HEAD": good(head(b"Content-Length: 999999999", GZIP), b"", method="HEAD"),
    "HEAD with chunks announced": last(head(CHUNKED), b"", method="HEAD"),
    "HEAD with half a last chunk": last(head(CHUNKED) + b"0\r", b"", method="HEAD", unlike_aiohttp=SURPLUS),
    "HEAD with length 0": good(head(b"Content-Length: 0"), b"", method="HEAD"),
    "HEAD with a body": last(HI, b"", method="HEAD", unlike_aiohttp=SURPLUS),
    # Interim answers
    "100": good(head(status=b"HTTP/1.1 100 Continue") + HI),
    "102 and 103": good(head(status=b"HTTP/1.1 102 Processing") + head(GZIP, status=b"HTTP/1.1 103 Hints") + HI),
    "unknown 1xx": good(head(status=b"HTTP/1.1 150 Odd") + HI),
    "100 before HEAD": good(head(status=b"HTTP/1.1 100 Continue") + head(LENGTH), b"", method="HEAD"),
    "101": last(head(b"Upgrade: x", b"Connection: upgrade", status=b"HTTP/1.1 101 Go"), b"", 101, closes=True),
    "only 100": Answer(head(status=b"HTTP/1.1 100 Continue"), LOST, closes=True),
    # Compression
    "gzip": good(ok(ZIPPED, GZIP)),
    "gzip in capitals": good(ok(ZIPPED, GZIP.upper())),
    "gzip in chunks": good(head(CHUNKED, GZIP) + chunks(ZIPPED[:1], ZIPPED[1:])),
    "gzip of two members": good(ok(ZIPPED * 2, GZIP), b"hihi"),
    "gzip without a body": good(ok(b"", GZIP), b""),
    "gzip that grows past the limit": good(ok(gzip.compress(NOISE), GZIP), NOISE),
    "deflate": good(ok(zlib.compress(b"hi"), DEFLATE)),
    "raw deflate": good(ok(zlib.compress(b"hi", wbits=-15), DEFLATE)),
    "a charset as encoding": good(ok(b"hi", b"Content-Encoding: UTF-8")),
    "gzip that is not": Answer(ok(b"hi", GZIP), MALFORMED),
    "gzip with a wrong sum": Answer(ok(ZIPPED[:-8] + bytes(8), GZIP), MALFORMED),
    "gzip cut short": Answer(ok(ZIPPED[:-9], GZIP), MALFORMED, unlike_aiohttp="it passes a part on as the whole"),
    "deflate cut short": Answer(ok(zlib.compress(NOISE[:99])[:-9], DEFLATE), MALFORMED),
    "brotli": Answer(ok(b"hi", b"Content-Encoding: br"), MALFORMED),
    # Limits
    "one byte over": Answer(ok(NOISE + b"a"), TOO_LARGE),
    "endless body": Answer(head() + NOISE * 2, TOO_LARGE),
    "gzip bomb": Answer(ok(gzip.compress(bytes(20_000_000)), GZIP), TOO_LARGE),
    "deflate bomb": Answer(ok(zlib.compress(bytes(20_000_000)), DEFLATE), TOO_LARGE),
    "header of 70 kB": Answer(ok(b"hi", b"X-Long: " + b"a" * 70_000), MALFORMED),
    "endless header": Answer(b"HTTP/1.1 200 OK\r\nX-Long: " + b"a" * 300_000, MALFORMED),
    "endless headers": Answer(b"HTTP/1.1 200 OK\r\n" + b"X-Many: aaaaaaaaaa\r\n" * 15_000, MALFORMED),
    "endless 1xx": Answer(head(status=b"HTTP/1.1 100 Continue") * 12_000, MALFORMED, unlike_aiohttp="it reads on"),
    # Refusals stand, whatever becomes of their bodies
    "404": good(head(LENGTH, status=NOT_FOUND) + b"hi", status=404),
    "404 in gzip": good(ok(ZIPPED, GZIP, status=b"404 No"), status=404),
    "404 without end": last(head(status=NOT_FOUND) + NOISE, NOISE[:16_384], 404),
    "404 cut short": last(head(LENGTH, status=NOT_FOUND) + b"h", b"", 404, closes=True),
    "404 in broken gzip": good(ok(b"hi", GZIP, status=b"404 No"), b"", 404),
    "redirect": good(ok(b"hi", b"Location: /elsewhere", status=b"307 Go"), status=307),
    # More than was asked for
    "a second answer": last(HI + ok(b"no")),
    "the start of a second answer": last(HI + b"HT"),
    "more body than its length": last(HI + b" there", unlike_aiohttp=SURPLUS),
    "bytes after the last chunk": last(head(CHUNKED) + chunks(b"hi") + b"\0", unlike_aiohttp=SURPLUS),
    # Broken
    "silence": Answer(b"", LOST, closes=True),
    "half a status line": Answer(b"HTTP/1.1 20", LOST, closes=True),
    "half a head": Answer(b"HTTP/1.1 200 OK\r\nContent-Le", LOST, closes=True),
    "half a body": Answer(HI[:-1], LOST, closes=True),
    "no last chunk": Answer(head(CHUNKED) + chunks(b"hi", end=b""), LOST, closes=True),
    "two codings, cut short": Answer(head(b"Transfer-Encoding: identity", CHUNKED) + b"2\r\nh", LOST, closes=True),
    "space before a colon, no last chunk": Answer(
        head(CHUNKED.replace(b":", b" :")) + b"1\r\nh\r\n", LOST, closes=True
    ),
    "space before a colon, half a body": Answer(head(b"Content-Length : 2") + b"h", LOST, closes=True),
    "no end to the trailers": Answer(head(CHUNKED) + chunks(b"hi", end=b"0\r\n"), LOST, closes=True),
    "not HTTP": Answer(b"SSH-2.0-OpenSSH_9.2\r\n", MALFORMED),
    "status of four digits": Answer(head(LENGTH, status=b"HTTP/1.1 2000 OK") + b"hi", MALFORMED),
    "negative length": Answer(head(b"Content-Length: -2") + b"hi", MALFORMED),
    "two lengths": Answer(head(LENGTH, b"Content-Length: 3") + b"hi!", MALFORMED),
    "length and chunks": Answer(head(LENGTH, CHUNKED) + chunks(b"hi"), MALFORMED),
    "bad chunk size": Answer(head(CHUNKED) + b"zz\r\nhi\r\n", LOST, unlike_aiohttp="it depends on the packets"),
    "chunk longer than its size": Answer(head(CHUNKED) + b"1\r\nhi\r\n", LOST, unlike_aiohttp="as above"),
}
