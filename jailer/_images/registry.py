"""Images in a registry, by the OCI distribution specification and Docker's token authentication."""

from __future__ import annotations

import base64
import contextlib
import re
from contextlib import AbstractContextManager
from urllib.parse import urlencode

import oras.defaults  # type: ignore[import-untyped]
import requests
import urllib3

from .._base.errors import JailerError, PolicyError, SetupError
from .._base.units import KIB
from .._policy.image_reference import Reference
from . import manifests
from .challenges import parse_challenges
from .login import find_login
from .manifests import Blob, Recipe
from .streams import Readable, digest_of
from .transport import PIECE, NoTls, Transport, host_of, is_loopback, origin, read_small, root_cause

_RESUMES = 3
_MAX_CHALLENGE = 16 * KIB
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
        self._host, self._repository, self._login_key = locate(reference)
        self._scheme: str | None = None  # until the registry has answered
        self._transport = Transport()
        self._authorization: str | None = None
        self._login_fault: SetupError | None = None

    def close(self) -> None:
        self._transport.close()

    def recipe(self) -> Recipe:
        version = self._reference.version
        top = Blob(version, version if self._reference.pinned else None, 0)
        data = manifests.read_verified(self.open_manifest(top), top)
        return manifests.follow(self, data, top.digest or digest_of(data))

    def open_manifest(self, blob: Blob) -> AbstractContextManager[Readable]:
        accept = {"Accept": ", ".join(_MANIFEST_TYPES)}
        return contextlib.closing(_Download(self, f"{self._repository}/manifests/{blob.location}", accept))

    def open_blob(self, blob: Blob) -> AbstractContextManager[Readable]:
        # A descriptor's own "urls" are ignored: an image does not choose which hosts the caller contacts.
        return contextlib.closing(_Download(self, f"{self._repository}/blobs/{blob.location}", {}))

    def get(self, path: str, headers: dict[str, str]) -> requests.Response:
        response = self._send(path, headers)
        if self._is_challenge(response):
            response.close()
            self._authorization = self._answer(response)
            response = self._send(path, headers)
        if response.status_code in (200, 206):
            return response
        response.close()
        if response.status_code in (401, 403):
            raise self._refusal()
        if response.status_code == 404 and "Accept" in headers:
            raise PolicyError(f"{self._host} has no such image or tag (to name a path, start it with ./)")
        raise SetupError(f"{host_of(response.url)} answered HTTP {response.status_code} for {path}")

    def _send(self, path: str, headers: dict[str, str]) -> requests.Response:
        address = f"{self._host}/v2/{path}"
        if self._scheme is None:
            self._scheme = "https"
            try:
                return self._transport.get(f"https://{address}", headers, None)
            except NoTls:
                # As in Docker, a registry on this machine may speak plain HTTP.
                if not is_loopback(f"https://{address}"):
                    raise
            self._scheme, self._transport.plain_loopback = "http", True
        return self._transport.get(f"{self._scheme}://{address}", headers, self._authorization)

    def _is_challenge(self, response: requests.Response) -> bool:
        # A challenge from a host that we were redirected to must not be given the login.
        return response.status_code == 401 and origin(response.url) == origin(
            f"{self._scheme}://{self._host}"
        )

    def _answer(self, response: requests.Response) -> str:
        """The Authorization header that the challenge asks for."""
        if "WWW-Authenticate" not in response.headers:  # some registries send theirs only from the top
            self._authorization = None
            with contextlib.closing(self._send("", {})) as top:
                response = top if self._is_challenge(top) else response
        header = response.headers.get("WWW-Authenticate", "")
        if len(header) > _MAX_CHALLENGE:
            raise self._malformed()
        challenges = parse_challenges(header)
        if challenges and not challenges.keys() & {"bearer", "basic"}:
            raise SetupError(f"{self._host} asks for a kind of login that is neither Bearer nor Basic")
        login = basic = None
        try:
            login = find_login(self._login_key)
        except SetupError as error:
            self._login_fault = error  # a public image needs no login, so this matters only if refused
        if login:
            basic = "Basic " + base64.b64encode(":".join(login).encode(errors="replace")).decode()
        if "bearer" in challenges and ("realm" in challenges["bearer"] or "basic" not in challenges):
            return "Bearer " + self._fetch_token(challenges["bearer"], login[0] if login else None, basic)
        if basic and "basic" in challenges:
            return basic
        raise self._refusal()

    def _fetch_token(self, challenge: dict[str, str], user: str | None, basic: str | None) -> str:
        realm = challenge.get("realm", "").partition("#")[0]
        if not realm:
            raise self._malformed()
        # A challenge may name no scope, or several with spaces between them.
        scopes = dict.fromkeys([f"repository:{self._repository}:pull", *challenge.get("scope", "").split()])
        fields = [("service", challenge.get("service")), ("account", user), *(("scope", s) for s in scopes)]
        query = urlencode([field for field in fields if field[1]], errors="replace")
        url = realm if "://" in realm else f"{self._scheme}://{realm}"
        response = self._transport.get(f"{url}{'&' if '?' in url else '?'}{query}", {}, basic)
        if response.status_code != 200:
            response.close()
            if response.status_code in (401, 403):
                raise self._refusal()
            raise SetupError(f"the token service {host_of(url)} answered HTTP {response.status_code}")
        body = read_small(response)
        try:
            answer = manifests.parse(body, dict, "the token")
        except SetupError:  # its message may quote the token
            raise self._malformed() from None
        token = answer.get("token") or answer.get("access_token")
        if not isinstance(token, str) or not re.fullmatch("[ -~]+", token):
            raise self._malformed()
        return token

    def _refusal(self) -> JailerError:
        return self._login_fault or PolicyError(
            f"{self._host} refused access: check the name, or run `docker login {self._login_key}`"
        )

    def _malformed(self) -> SetupError:
        return SetupError(f"{self._host} sent a malformed challenge or token")


def locate(reference: Reference) -> tuple[str, str, str]:
    """The host to ask, the repository there, and the key under which Docker keeps the login."""
    default = oras.defaults.registry
    if reference.registry and reference.registry not in (default.index_name, default.index_hostname):
        return reference.registry, reference.repository, reference.registry
    repository = reference.repository if "/" in reference.repository else f"library/{reference.repository}"
    return default.default_v2_registry["host"], repository, default.index_server


class _Download:
    """The body of a response, taken up again where it stopped if the connection breaks."""

    def __init__(self, source: RegistrySource, path: str, headers: dict[str, str]) -> None:
        self._source = source
        self._path = path
        self._headers = headers
        self._position = 0
        self._resumes = 0
        self._response = source.get(path, headers)

    def close(self) -> None:
        self._response.close()

    def read(self, size: int, /) -> bytes:
        while True:
            try:
                data = self._response.raw.read(min(size, PIECE), decode_content=False)
            except urllib3.exceptions.HTTPError as error:
                cause = root_cause(error)
            else:
                self._position += len(data)
                return data
            self._resume(cause)

    def _resume(self, cause: str) -> None:
        self._response.close()
        self._resumes += 1
        if self._resumes <= _RESUMES:
            headers = {**self._headers, "Range": f"bytes={self._position}-"}
            self._response = self._source.get(self._path, headers)
            if self._response.status_code == 206 or self._position == 0:
                return
        raise SetupError(f"the download broke off after {self._position} bytes: {cause}")
