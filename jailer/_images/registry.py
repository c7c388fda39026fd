"""Images in a registry. oras builds the addresses and answers the registry's challenges.

Its own request loop is not used: that one has no timeout, and retries a refused login for two minutes.
"""

from __future__ import annotations

import contextlib
import ipaddress
import re
from contextlib import AbstractContextManager
from http.cookiejar import DefaultCookiePolicy
from typing import Any
from urllib.parse import urlsplit

import oras.auth  # type: ignore[import-untyped]
import oras.container  # type: ignore[import-untyped]
import oras.defaults  # type: ignore[import-untyped]
import requests
import urllib3
from requests.adapters import HTTPAdapter

from .._base.errors import PolicyError, SetupError
from .._policy.image_reference import Reference
from . import manifests
from .login import find_login
from .manifests import Blob, Recipe
from .streams import Readable, digest_of

TIMEOUT = 60  # seconds of silence
_RESUMES = 3
_MAX_SMALL_BODY = 1024 * 1024
_MANIFEST_TYPES = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)


class RegistrySource:
    """Downloads the documents and layers of one image, and logs in if the registry asks."""

    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        self._host, repository, self._login_key = locate(reference)
        self._container = oras.container.Container("unnamed", registry=self._host)
        self._container.repository = repository  # its parser would take a dotted first part for a host
        self._scheme = "https"
        self._session = _Session()
        self._authorization: dict[str, str] = {}
        self._login_fault: SetupError | None = None

    def close(self) -> None:
        self._session.close()

    def recipe(self) -> Recipe:
        version = self._reference.version
        top = Blob(version, version if self._reference.pinned else None, 0)
        data = manifests.read_verified(self.open_manifest(top), top)
        return manifests.follow(self, data, top.digest or digest_of(data))

    def open_manifest(self, blob: Blob) -> AbstractContextManager[Readable]:
        address = self._container.manifest_url(blob.location)
        return contextlib.closing(_Download(self, address, {"Accept": ", ".join(_MANIFEST_TYPES)}))

    def open_blob(self, blob: Blob) -> AbstractContextManager[Readable]:
        # A descriptor's own "urls" are ignored: an image does not choose which hosts the caller contacts.
        return contextlib.closing(_Download(self, self._container.get_blob_url(blob.location), {}))

    def get(self, address: str, headers: dict[str, str]) -> requests.Response:
        try:
            response = self._send(address, headers)
            # A challenge from a host that we were redirected to must not be given the login.
            if response.status_code == 401 and urlsplit(response.url)[:2] == (self._scheme, self._host):
                response.close()
                if self._answer(response):
                    response = self._send(address, headers)
        except requests.exceptions.SSLError as error:
            raise SetupError(
                f"no trusted connection to {self._host}: {_root_cause(error)}; "
                "for a private certificate authority, set REQUESTS_CA_BUNDLE"
            ) from None
        except requests.exceptions.InvalidHeader:  # its message quotes the token
            raise SetupError(f"{self._host} sent a malformed challenge or token") from None
        except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
            raise SetupError(f"cannot reach {self._host}: {_root_cause(error)}") from None
        if response.status_code in (200, 206):
            return response
        response.close()
        if response.status_code in (401, 403):
            raise self._login_fault or PolicyError(
                f"{self._host} refused access: check the name, or run `docker login {self._login_key}`"
            )
        if response.status_code == 404 and "/manifests/" in address:
            raise PolicyError(f"{self._host} has no such image or tag (to name a path, start it with ./)")
        hint = ": it limits the rate of pulls, so log in or wait" if response.status_code == 429 else ""
        raise SetupError(f"{self._host} answered HTTP {response.status_code} for {address}{hint}")

    def _send(self, address: str, headers: dict[str, str]) -> requests.Response:
        headers = {**headers, **self._authorization, "Accept-Encoding": "identity"}
        try:
            return self._session.get(f"{self._scheme}://{address}", headers=headers, stream=True)
        except requests.exceptions.SSLError as error:
            # As in Docker, a registry on this machine may speak plain HTTP.
            if self._scheme == "http" or not is_loopback(f"//{self._host}") or "CERTIFICATE" in str(error):
                raise
        self._scheme = "http"
        self._session.plain_loopback = True
        return self._send(address, headers)

    def _answer(self, challenge: requests.Response) -> bool:
        login = None
        try:
            login = find_login(self._login_key)
        except SetupError as error:
            self._login_fault = error  # a public image needs no login, so this matters only if refused
        basic = challenge.headers.get("WWW-Authenticate", "").lower().startswith("basic")
        if basic and login is None:
            return False
        kind = "basic" if basic else "token"
        backend = oras.auth.get_auth_backend(kind, self._session, self._scheme == "http")
        if login is not None:
            backend.set_basic_auth(*login)
        try:
            self._authorization, answered = backend.authenticate_request(challenge, {})
        except (AttributeError, requests.JSONDecodeError):
            raise SetupError(f"{self._host} sent a malformed challenge or token") from None
        return bool(answered)


def locate(reference: Reference) -> tuple[str, str, str]:
    """The host to ask, the repository there, and the key under which Docker keeps the login."""
    default = oras.defaults.registry
    if reference.registry and reference.registry not in (default.index_name, default.index_hostname):
        return reference.registry, reference.repository, reference.registry
    repository = reference.repository if "/" in reference.repository else f"library/{reference.repository}"
    return default.default_v2_registry["host"], repository, default.index_server


def is_loopback(url: str) -> bool:
    try:
        host = urlsplit(url).hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _root_cause(error: BaseException) -> str:
    """The innermost error. The outer ones quote the address, which for a redirect holds a signed token."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    return re.sub(r"\?\S+", "", str(error))[:300] or type(error).__name__


class _Session(requests.Session):
    """The rules for every request, which covers redirects and the requests that oras makes for tokens."""

    def __init__(self) -> None:
        super().__init__()
        self.plain_loopback = False
        self.auth = lambda request: request  # or else ~/.netrc would replace the Authorization header
        self.cookies.set_policy(DefaultCookiePolicy(allowed_domains=[]))
        retry = urllib3.Retry(
            connect=1,
            read=1,
            other=0,
            status=3,
            status_forcelist=(500, 502, 503, 504),
            backoff_factor=0.2,
            raise_on_status=False,
            respect_retry_after_header=False,
        )
        for scheme in ("https://", "http://"):
            self.mount(scheme, HTTPAdapter(max_retries=retry))

    def send(self, request: requests.PreparedRequest, **options: Any) -> requests.Response:
        url = request.url or ""
        local = is_loopback(url)
        if not url.startswith("https://") and not (local and self.plain_loopback):
            raise SetupError(f"the registry points to {urlsplit(url).hostname} without TLS, which is refused")
        if local:
            options["proxies"] = {}
        small = not options.get("stream")
        request.hooks = {"response": [lambda response, **_: self._cap(response, small)]}
        return super().send(request, **{**options, "timeout": TIMEOUT})

    @staticmethod
    def _cap(response: requests.Response, small: bool) -> None:
        """requests reads the whole body of a redirect or a token into memory, so read it first, bounded."""
        if small or response.is_redirect:
            body = b""
            for chunk in response.iter_content(64 * 1024):
                body += chunk
                if len(body) > _MAX_SMALL_BODY:
                    response.close()
                    raise SetupError("the registry sent a token or a redirect of unreasonable size")
            response._content = body


class _Download:
    """The body of a response, taken up again where it stopped if the connection breaks."""

    def __init__(self, source: RegistrySource, address: str, headers: dict[str, str]) -> None:
        self._source = source
        self._address = address
        self._headers = headers
        self._position = 0
        self._resumes = 0
        self._response = source.get(address, headers)

    def close(self) -> None:
        self._response.close()

    def read(self, size: int, /) -> bytes:
        while True:
            try:
                data = self._response.raw.read(size, decode_content=False)
            except urllib3.exceptions.HTTPError as error:
                self._resume(error)
            else:
                self._position += len(data)
                return data

    def _resume(self, error: Exception) -> None:
        self._response.close()
        self._resumes += 1
        if self._resumes <= _RESUMES:
            headers = {**self._headers, "Range": f"bytes={self._position}-"}
            self._response = self._source.get(self._address, headers)
            if self._response.status_code == 206 or self._position == 0:
                return
        raise SetupError(f"the download broke off after {self._position} bytes: {_root_cause(error)}")
