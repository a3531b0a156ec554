"""Mutual TLS credentials and the invitation file. Each node trusts only its peer's certificate, and no CA."""

import json
import os
import subprocess
import tempfile
from datetime import datetime, timedelta, timezone
from ipaddress import IPv4Address
from pathlib import Path
from typing import NamedTuple

DEFAULT_PORT = 8189  # ComfyUI's default port + 1
REQUIRED_PACKAGES = "distributed cryptography"  # needed on both nodes

_JSON_KEYS = ("address", "key", "certificate", "trusted")  # in the order of the fields of Credentials
_MAX_BYTES = 1 << 16
_CERTIFICATE_VALIDITY = timedelta(days=3650)  # before and after the current time, because the nodes' clocks may differ


class Credentials(NamedTuple):
    """One node's TLS credentials. An invitation file contains the remote node's."""

    address: str  # host:port of the ComfyUI node
    key: str
    certificate: str
    peer_certificate: str


class StoredCredentials(NamedTuple):
    """Both nodes' credentials, stored on the ComfyUI node so that an invitation is valid until it is withdrawn."""

    local: Credentials
    remote: Credentials


def get_store_path(user_directory: Path) -> Path:
    """Return the credentials path. ComfyUI serves user directories over HTTP, except those that start with `__`."""
    return user_directory / "__plumbline" / "invitation.json"


def parse_address(text: str) -> str:
    """Validate `text` and return host:port. Without an explicit address, Dask would probe the internet for one."""
    host, _, port = text.strip().partition(":")
    invalid_address = ValueError(
        f"'{text[:50]}' is not a valid unicast IPv4 address[:port]. Enter this machine's, such as 192.168.1.20."
    )
    try:
        address, port_number = IPv4Address(host), int(port or DEFAULT_PORT)
    except ValueError:
        raise invalid_address from None
    if port_number not in range(1, 1 << 16) or address.is_unspecified or address.is_multicast:
        raise invalid_address
    if address.is_global:
        raise ValueError(f"{address} is a public internet address. Enter this machine's LAN or VPN address.")
    return f"{address}:{port_number}"


def create_invitation(address: str, file: Path, store_path: Path) -> Credentials:
    """Write the invitation to `file`, and return the local credentials. Those stored for `address` are reused."""
    address = parse_address(address)
    if file.exists() and not _is_invitation(file):
        raise ValueError(f"{file} exists, and is not an invitation. Specify another file.")
    if (stored := load_stored_credentials(store_path)) is None or stored.local.address != address:
        local_key, local_certificate = _generate_key_and_certificate("ComfyUI")
        remote_key, remote_certificate = _generate_key_and_certificate("guest")
        stored = StoredCredentials(
            Credentials(address, local_key, local_certificate, remote_certificate),
            Credentials(address, remote_key, remote_certificate, local_certificate),
        )
    _write_private_json(file, dict(zip(_JSON_KEYS, stored.remote, strict=True)))
    store_path.parent.mkdir(parents=True, exist_ok=True)
    _write_private_json(store_path, stored)
    return stored.local


def load_stored_credentials(store_path: Path) -> StoredCredentials | None:
    try:
        return StoredCredentials(*(Credentials(*credentials) for credentials in json.loads(store_path.read_bytes())))
    except (OSError, ValueError, TypeError):
        return None


def read_invitation(file: Path) -> Credentials:
    try:
        with file.open("rb") as stream:
            content = json.loads(stream.read(_MAX_BYTES))
        if content.keys() != set(_JSON_KEYS):
            raise ValueError
        credentials = Credentials(*(content[key] for key in _JSON_KEYS))
        return credentials._replace(address=parse_address(credentials.address))
    except OSError as error:
        raise ValueError(f"{file} cannot be read ({error.strerror}). Specify the file that `invite` wrote.") from None
    except (ValueError, TypeError, AttributeError):
        raise ValueError(f"{file} is not an invitation, or is corrupt. Copy the file that `invite` wrote.") from None


def _is_invitation(file: Path) -> bool:
    try:
        return bool(read_invitation(file))
    except ValueError:
        return False


def _write_private_json(file: Path, content: object) -> None:
    """Write `content` atomically, restricting access to the owner first. Windows ignores the mode, and needs an ACL."""
    descriptor, temporary_path = tempfile.mkstemp(dir=file.parent)
    try:
        with os.fdopen(descriptor, "w") as stream:
            if os.name == "nt":
                owner_only_flags = ["/inheritance:r", "/grant:r", f"{os.getlogin()}:F"]
                subprocess.run(["icacls", temporary_path, *owner_only_flags], check=True, capture_output=True)
            json.dump(content, stream, indent=1)
        Path(temporary_path).replace(file)
    finally:
        Path(temporary_path).unlink(missing_ok=True)


def _generate_key_and_certificate(name: str) -> tuple[str, str]:
    """Return a new private key and its self-signed certificate, in PEM format."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(timezone.utc)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"Plumbline {name}")])
    serial = x509.random_serial_number()
    builder = x509.CertificateBuilder(
        subject, subject, key.public_key(), serial, now - _CERTIFICATE_VALIDITY, now + _CERTIFICATE_VALIDITY
    )
    certificate = builder.add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return private.decode(), certificate.sign(key, hashes.SHA256()).public_bytes(pem).decode()
