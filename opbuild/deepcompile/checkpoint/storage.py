"""The files of one save, on any fsspec file system, and their checksums."""

from __future__ import annotations

import contextlib
import glob
import io
import os
import re
import zipfile
import zlib
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from typing import Any, TypedDict, cast

from fsspec import AbstractFileSystem, url_to_fs
from fsspec.implementations.local import LocalFileSystem
from torch.distributed.checkpoint.filesystem import (
    FileSystemBase,
    FileSystemReader,
    FileSystemWriter,
)
from torch.distributed.checkpoint.metadata import Metadata

from opbuild.errors import InputError

StrPath = str | os.PathLike[str]

_BLOCK = 16 << 20
_SCHEME = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+:/")  # pathlib leaves one slash of a URL's two


class Checksum(TypedDict):
    bytes: int
    crc32: int


def is_url(path: StrPath) -> bool:
    text = os.fspath(path)
    return bool(_SCHEME.match(text)) or "://" in text


@dataclass(frozen=True)
class Location:
    fs: AbstractFileSystem
    path: str

    @staticmethod
    def of(path: StrPath) -> Location:
        text = os.fspath(path)
        if not is_url(text):
            return Location(LocalFileSystem(), os.path.join(os.getcwd(), text))
        if "://" not in text:
            raise InputError(
                f"'{text}' looks like a URL that went through pathlib, which drops a slash.\n"
                f"  Pass the URL as a str, or write './{text}' for a local folder."
            )
        try:
            location = Location(*url_to_fs(text))
        except (ImportError, ValueError) as error:
            raise InputError(
                f"fsspec cannot open '{text}': {error}.\n"
                "  Install the package for that protocol, such as s3fs or gcsfs, or pass a folder."
            ) from error
        if not location.is_local and glob.has_magic(location.path):
            raise InputError(
                f"fsspec would take '{text}' as a pattern, and remove whatever matches it.\n"
                "  Choose a name without *, ? or [."
            )
        return location

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    def __truediv__(self, name: str) -> Location:
        return Location(self.fs, f"{self.path.rstrip('/')}/{name}")

    def __str__(self) -> str:
        return self.path if self.is_local else str(self.fs.unstrip_protocol(self.path))

    def open(self, mode: str = "rb") -> Any:
        return self.fs.open(self.path, mode)

    def size(self) -> int | None:
        self.fs.invalidate_cache()  # another rank may have written it
        try:
            return int(self.fs.size(self.path))
        except FileNotFoundError:
            return None


class _SummingStream:
    def __init__(self, raw: Any) -> None:
        self.raw, self.checksum = raw, Checksum(bytes=0, crc32=0)
        self.failure: OSError | None = None
        self.flush, self.close = raw.flush, raw.close

    def write(self, data: Any) -> int:
        try:
            self.raw.write(data)
        except OSError as error:
            self.failure = self.failure or error
            raise
        count = memoryview(data).nbytes
        self.checksum["bytes"] += count
        self.checksum["crc32"] = zlib.crc32(data, self.checksum["crc32"])
        return count

    def tell(self) -> int:
        return self.checksum["bytes"]

    def fileno(self) -> int:
        self.raw.flush()  # torch asks in order to fsync, and does not flush its metadata first
        return int(self.raw.fileno())


class SaveFiles(FileSystemBase):
    """What `torch.distributed.checkpoint` reads and writes through. Notes what was written."""

    def __init__(self, folder: Location) -> None:
        self.folder, self.fs = folder, folder.fs
        self.written: dict[str, Checksum] = {}

    def writer(self) -> FileSystemWriter:
        writer: Any = FileSystemWriter(self.folder.path, sync_files=self.folder.is_local)
        writer.fs, writer.path = self, self.folder.path
        return cast(FileSystemWriter, writer)

    def reader(self) -> FileSystemReader:
        reader: Any = FileSystemReader(self.folder.path)
        reader.fs, reader.path = self, self.folder.path
        return cast(FileSystemReader, reader)

    @contextlib.contextmanager
    def create_stream(self, path: StrPath, mode: str) -> Generator[io.IOBase, None, None]:
        with self.fs.open(path, mode) as raw:
            if "r" in mode:
                yield raw
                return
            stream = _SummingStream(raw)
            try:
                yield cast(io.IOBase, stream)
            except RuntimeError as error:  # torch.save reports a full disk as "unexpected pos"
                raise stream.failure or error from None
        self.written[os.path.basename(path)] = stream.checksum

    def rename(self, path: StrPath, new_path: StrPath) -> None:
        self.fs.mv(path, new_path)
        self.written[os.path.basename(new_path)] = self.written.pop(os.path.basename(path))

    def concat_path(self, path: StrPath, suffix: str) -> str:
        return f"{path}/{suffix}"

    def init_path(self, path: StrPath) -> StrPath:
        return path

    def mkdir(self, path: StrPath) -> None:
        self.fs.makedirs(path, exist_ok=True)

    def exists(self, path: StrPath) -> bool:
        return bool(self.fs.exists(path))

    def rm_file(self, path: StrPath) -> None:
        self.fs.rm_file(path)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: StrPath) -> bool:
        return True


def damaged(file: Location, evidence: str) -> InputError:
    return InputError(
        f"{file} is damaged, so opbuild could not read the checkpoint: {evidence}.\n"
        "  Nothing was loaded. Copy the checkpoint again, or resume from another one."
    )


def check_files(folder: Location, checksums: Mapping[str, Checksum], rank: int, world: int) -> None:
    """Compare this rank's share of the files with what was written."""
    for name in sorted(checksums)[rank::world]:
        file, expected, crc32 = folder / name, checksums[name], 0
        if (size := file.size()) != expected["bytes"]:
            found = "it is missing" if size is None else f"it has {size} bytes"
            raise damaged(file, f"{found}, and {expected['bytes']} were written")
        with file.open() as stream:
            while block := stream.read(_BLOCK):
                crc32 = zlib.crc32(block, crc32)
        if crc32 != expected["crc32"]:
            raise damaged(file, "its checksum is not the one that was written")


def check_records(folder: Location, metadata: Metadata, rank: int, world: int) -> None:
    """Format 1 lists no checksums. But each record is a zip archive, which has its own."""
    records = list(metadata.storage_data.values())
    for record in records[rank::world]:
        file = folder / record.relative_path
        try:
            data = file.fs.cat_file(file.path, record.offset, record.offset + record.length)
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                for member in archive.infolist():
                    if member.CRC:  # torch.serialization.set_crc32_options(False) leaves zeros
                        archive.read(member)
        except Exception as error:  # zipfile has many ways to say that a header is wrong
            raise damaged(file, f"at byte {record.offset}, {error!r}") from error
