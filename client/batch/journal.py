"""A log in a bucket, where an object can be neither appended to nor locked.

The log is a series of numbered objects, each written only if its number is free. A run starts by
writing a claim at the next number, and claims are never deleted. An earlier run that is still alive
then finds its next number taken, and stops. So a killed run leaves no lock to wait for.

Every other object holds manifest records. Reading a record twice does no harm, because a row's last
record counts.
"""

import json
import re
import secrets
from contextlib import suppress
from typing import IO

from ...api.object_path import ObjectPath
from ...api.object_store import StoreError
from .manifest import ManifestError

FOLDER = ".journal"
FORMAT_VERSION = 1
PART_NAME = re.compile(r"(\d{12})\.jsonl")
CLAIM_START = b'{"claim": '
# So many small parts are replaced by one. Each record is thus uploaded twice.
PARTS_PER_MERGE = 256


class Journal:
    """The records that are not yet in a batch's manifest.jsonl. Making one claims the folder."""

    def __init__(self, batch_folder: ObjectPath) -> None:
        self._batch_folder = batch_folder
        self._folder = batch_folder / FOLDER
        self._parts: list[int] = []  # in order, without the claims and the small parts
        self._small_parts: dict[int, bytes] = {}  # written since the last merge
        self._last_number = self._claim()

    @property
    def is_empty(self) -> bool:
        return not self._parts and not self._small_parts

    def copy_to(self, file: IO[bytes]) -> None:
        """Append the earlier runs' records to a file.

        If the previous run is just deleting some, this raises a StoreError that is `missing`.
        """
        self._parts = []
        for number in self._stored_numbers():
            if number >= self._last_number:
                break
            data = self._path(number).read_bytes()
            if data.startswith(CLAIM_START):
                self._check_claim(data)
            else:
                file.write(data)
                self._parts.append(number)

    def append(self, records: bytes) -> None:
        """Store some records, or none. Raise ManifestError if a later run has the folder."""
        if len(self._small_parts) < PARTS_PER_MERGE:
            number = self._write_next(records)
            self._small_parts[number] = records
            return
        merged = b"".join(self._small_parts.values()) + records
        self._parts.append(self._write_next(merged))
        replaced = list(self._small_parts)
        self._small_parts = {}
        undeleted = self._delete(replaced)
        self._parts = sorted(self._parts + undeleted)

    def clear(self) -> None:
        """Delete the records, once manifest.jsonl holds them. Nothing may be appended later."""
        self._delete([*self._parts, *self._small_parts])

    def _claim(self) -> int:
        claim = {"claim": secrets.token_hex(16), "format_version": FORMAT_VERSION}
        data = json.dumps(claim).encode() + b"\n"
        highest = max(self._stored_numbers(), default=0)
        while True:
            number = highest + 1
            while not self._path(number).create(data):
                number += 1
            # The number may have been free only because a live run had just merged that part.
            highest = max(self._stored_numbers(), default=number)
            if highest <= number:
                return number

    def _check_claim(self, data: bytes) -> None:
        if json.loads(data).get("format_version") != FORMAT_VERSION:
            raise ManifestError(f"{self._folder} has a newer format; upgrade Quadtone to read it")

    def _write_next(self, data: bytes) -> int:
        if not self._path(self._last_number + 1).create(data):
            raise ManifestError(
                f"another batch has started on {self._batch_folder}, so this one stops"
            )
        self._last_number += 1
        return self._last_number

    def _delete(self, numbers: list[int]) -> list[int]:
        """Delete parts, and return those that are left, which cost only room.

        The oldest go first, so that an old record never outlasts a newer one of its row.
        """
        deleted = 0
        with suppress(StoreError):
            for number in numbers:
                self._path(number).delete()
                deleted += 1
        return numbers[deleted:]

    def _stored_numbers(self) -> list[int]:
        matches = map(PART_NAME.fullmatch, self._folder.sizes())
        return sorted(int(match[1]) for match in matches if match)

    def _path(self, number: int) -> ObjectPath:
        return self._folder / f"{number:012}.jsonl"
