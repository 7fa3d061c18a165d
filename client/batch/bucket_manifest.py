"""The manifest of a batch whose folder is in a bucket.

A run works on a temporary copy. New records go to the journal as the run goes, and manifest.jsonl
is written once, at its end. Nothing on the local disk is needed to resume.
"""

import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from tempfile import TemporaryFile
from typing import IO, Any

from ...api.object_path import ObjectPath
from ...api.object_store import StoreError
from ..result import Output
from .journal import Journal
from .manifest import NAME, Manifest

# In a `writing` record: none of its files existed before, so any that exists is the new one.
FILES_ARE_NEW = "files_are_new"


class BucketManifest(Manifest):
    """An open manifest in a bucket. Making one stops any other batch in that folder."""

    folder: ObjectPath

    def __init__(self, folder: ObjectPath, file: IO[bytes]) -> None:
        self._journal = Journal(folder)
        _download_records(folder, self._journal, file)
        self._sizes = folder.sizes()
        super().__init__(folder, file)
        self._committed = file.seek(0, os.SEEK_END)  # the bucket has the records before this offset
        if not self._journal.is_empty:
            self._untidy = True
        self._adopt_written_rows()

    def store(
        self, record: dict[str, Any], outputs: Mapping[str, Output], old_files: Mapping[str, None]
    ) -> None:
        files = {**old_files, **record["files"]}
        files_are_new = not any(name in self._sizes for name in files)
        self.append(record | {"status": "writing", "files": files, FILES_ARE_NEW: files_are_new})
        self._commit()
        for name, output in outputs.items():
            self._write_output(name, output.data)
        for name in old_files.keys() - outputs.keys():
            (self.folder / name).delete()
            self._sizes.pop(name, None)
        self.append(record)
        if not files_are_new:  # otherwise a later run can tell, so this goes with the next row
            self._commit()

    def file_names(self) -> Iterable[str]:
        return self._sizes.keys()

    def has_file(self, name: str) -> bool:
        return (self.folder / name).exists()

    @contextmanager
    def replace_file(self, name: str) -> Iterator[IO[bytes]]:
        with TemporaryFile() as file:
            yield file
            self._commit()
            (self.folder / name).upload(file)

    def tidy(self) -> None:
        super().tidy()
        self._journal.clear()

    def _size(self, name: str) -> int | None:
        return self._sizes.get(name)

    def _commit(self) -> None:
        """Send the new records to the journal. Raise ManifestError if another batch took over."""
        self._file.seek(self._committed)
        records = self._file.read()
        self._journal.append(records)
        self._committed += len(records)

    def _write_output(self, name: str, data: bytes) -> None:
        path = self.folder / name
        if not path.create(data):
            self._commit()  # the file is the row's old one, unless another batch has taken over
            path.write_bytes(data)
        self._sizes[name] = len(data)

    def _adopt_written_rows(self) -> None:
        """Mark as done the rows whose files all arrived just before a run was killed."""
        unfinished = [number for number, entry in self.entries.items() if entry.model is None]
        for number in unfinished:
            record = self.record(number)
            if not record.pop(FILES_ARE_NEW, False):
                continue
            files = {name: size for name, size in record["files"].items() if size is not None}
            if self._are_whole(files):
                self.append(record | {"status": "done", "files": files})


@contextmanager
def open_bucket_manifest(folder: ObjectPath) -> Iterator[BucketManifest]:
    """Take the folder for one batch. After an exception, its records stay in the journal."""
    with TemporaryFile() as file:
        manifest = BucketManifest(folder, file)
        yield manifest
        manifest.tidy()


def _download_records(folder: ObjectPath, journal: Journal, file: IO[bytes]) -> None:
    """Fill a file with manifest.jsonl and then the journal.

    They are read in the other order, since a run that is ending moves records from the journal
    to manifest.jsonl.
    """
    with TemporaryFile() as journal_copy:
        while True:
            try:
                journal.copy_to(journal_copy)
                break
            except StoreError as error:
                if not error.missing:
                    raise
                journal_copy.seek(0)
                journal_copy.truncate()
        if (folder / NAME).exists():
            (folder / NAME).download(file)
            _end_last_line(file)
        journal_copy.seek(0)
        shutil.copyfileobj(journal_copy, file)


def _end_last_line(file: IO[bytes]) -> None:
    """Add the newline that an editor may have left out."""
    if file.tell() == 0:
        return
    file.seek(-1, os.SEEK_END)
    if file.read(1) != b"\n":
        file.write(b"\n")
