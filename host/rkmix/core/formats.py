"""Stored files. Each carries a version, and one from a newer rkmix is refused."""

from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json

from rkmix.core.files import write_atomically
from rkmix.errors import InputError

FORMAT_VERSION = 3  # of run folders and exports
Record = TypeVar("Record")


def check_version(path: Path, found: object, known: int) -> None:
    """Comes before any other check, since a newer file may differ in anything."""
    if isinstance(found, int) and found > known:
        raise InputError(
            f"{path} has version {found}, and this rkmix reads version {known}. Upgrade rkmix."
        )


def check_fingerprint(
    stored: Mapping[str, str], found: Mapping[str, str], what: str, remedy: str
) -> None:
    """Both hold hashes by the name of a part. Only the parts of `found` are compared."""
    if changed := [part for part in found if found[part] != stored.get(part)]:
        raise InputError(f"{what} with different {', '.join(changed)}. {remedy}")


def save_record(path: Path, record: object) -> None:
    write_atomically(path, to_json(record, indent=1))


def parse_record(content: str | bytes, kind: type[Record], path: Path, remedy: str) -> Record:
    """`kind` is a dataclass whose field `version` has the current one as its default."""
    try:
        found = TypeAdapter(dict[str, object]).validate_json(content).get("version")
        check_version(path, found, vars(kind)["version"])
        return TypeAdapter(kind).validate_json(content)
    except ValidationError as error:
        fault = error.errors()[0]
        reason = f"{'.'.join(map(str, fault['loc']))} {fault['msg']}".strip()
        raise InputError(f"{path} is damaged or of another kind ({reason}). {remedy}") from error


def holds_record(path: Path, kind: type[object]) -> bool:
    try:
        load_record(path, kind)
    except (InputError, FileNotFoundError):
        return False
    return True


def load_record(path: Path, kind: type[Record]) -> Record:
    remedy = "Restore it, or write it again with another --out."
    return parse_record(path.read_bytes(), kind, path, remedy)
