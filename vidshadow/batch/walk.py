"""Lists the files of an input tree. Only sidecars, system files and what the patterns exclude are omitted."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from vidshadow.batch.records import FileResult
from vidshadow.media.images import IMAGE_FORMATS

VIDEO_SUFFIXES = str.split(
    ".3g2 .3gp .3gpp .apng .asf .avi .dav .divx .dv .f4v .flv .gif .ivf .m1v .m2p .m2t .m2ts .m2v .m4v .mjpeg .mjpg "
    ".mkv .mod .mov .mp4 .mpe .mpeg .mpg .mts .mxf .nut .ogm .ogv .ps .qt .rm .rmvb .tod .ts .vob .webm .wmv .wtv "
    ".y4m .264 .265 .h264 .h265 .hevc"
)
MEDIA_SUFFIXES = {*VIDEO_SUFFIXES, *IMAGE_FORMATS}
CAMERA_RAW_SUFFIXES = str.split(".arw .braw .cr2 .cr3 .crm .dng .gpr .nef .nrw .orf .pef .r3d .raf .rw2 .srw")
SIDECAR_SUFFIXES = str.split(
    ".aae .dop .pp3 .xmp "  # Photo editors' settings
    ".ass .idx .srt .ssa .sub .vtt "  # Subtitles
    ".bdm .bdmv .bim .bup .clpi .cpi .ifo .lrf .lrv .moi .mpl .mpls .thm "  # Cameras' indexes, proxies and thumbnails
    ".jgw .json .md5 .mhl .nfo .pgw .sha256 .tfw .xml"  # Metadata and checksums
)
SYSTEM_NAME_PREFIXES = (
    *("._", ".DS_Store", ".fseventsd", ".Spotlight-V100", ".TemporaryItems", ".Trash", "__MACOSX"),
    *("$RECYCLE.BIN", "System Volume Information", "Thumbs.db", "desktop.ini", "@eaDir", ".vidshadow"),
)


@dataclass(frozen=True)
class InputTree:
    """Patterns are shell-style and case-insensitive, and match a file's name or its path relative to `root`."""

    root: Path
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()

    def iter_entries(self, *excluded_directories: Path) -> Iterator[Path | FileResult]:
        """Yield the relative path of each media file, and a result for each entry that cannot be processed.

        The order is deterministic. Symbolic links are followed last and no directory is visited twice, so a cycle
        terminates and a file is listed under its real path. `excluded_directories` are not visited.
        """
        excluded = [directory.resolve() for directory in excluded_directories]
        visited, roots = set(excluded), [self.root]
        for root in roots:
            if (real_root := root.resolve()) in visited or any(map(real_root.is_relative_to, excluded)):
                continue
            visited.add(real_root)
            errors: list[OSError] = []
            for directory, directory_names, file_names in os.walk(root, onerror=errors.append):
                children = self._list_candidates(directory, directory_names)
                directory_names.clear()
                for child in children:
                    if child.resolve() in visited:
                        continue
                    if child.name.startswith("."):
                        if self._is_included(child):
                            yield FileResult(self._get_relative_name(child), "", "ignored", "hidden directory")
                    elif child.is_symlink():
                        roots.append(child)
                    else:
                        visited.add(child.resolve())
                        directory_names.append(child.name)
                for path in self._list_candidates(directory, file_names):
                    if self._is_included(path) and path.suffix.lower() not in SIDECAR_SUFFIXES:
                        yield self._classify_file(path)
            for error in errors:
                name = self._get_relative_name(Path(error.filename))
                yield FileResult(name, "", "failed", f"cannot list the directory: {error.strerror}")

    def _classify_file(self, path: Path) -> Path | FileResult:
        if path.name.startswith("."):
            reason = "hidden file"
        elif path.suffix.lower() in MEDIA_SUFFIXES:
            return path.relative_to(self.root)
        elif path.suffix.lower() in CAMERA_RAW_SUFFIXES:
            reason = "camera raw is not supported: export it as TIFF or ProRes first"
        else:
            reason = "not a known video or photo extension"
        return FileResult(self._get_relative_name(path), "", "ignored", reason)

    def _list_candidates(self, directory: str, names: list[str]) -> list[Path]:
        paths = (Path(directory, name) for name in sorted(names) if not name.startswith(SYSTEM_NAME_PREFIXES))
        return [path for path in paths if not self._matches_any(path, self.exclude)]

    def _is_included(self, path: Path) -> bool:
        return not self.include or self._matches_any(path, self.include)

    def _matches_any(self, path: Path, patterns: tuple[str, ...]) -> bool:
        return any(
            fnmatchcase(name.casefold(), pattern.casefold().rstrip("/"))
            for pattern in patterns
            for name in (path.name, self._get_relative_name(path))
        )

    def _get_relative_name(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()
