"""Which of DeepSeek's revisions a file holds. Their weights differ, and their shapes do not."""

import re

from dsv41_stream.common.published import pulled_revision
from dsv41_stream.runtime.gguf.files import ModelFiles

SEPTEMBER = "september"
REVISION_1017 = "1017"
SOURCE_COMMITS = {  # in DeepSeek's repository
    SEPTEMBER: "df42c109f1defefcbfcedbe7d905718a12266e40",
    REVISION_1017: "1bae0e1088993b9b82de08f59de5be5a34e42170",
}
_NAMING_KEYS = ("version", "name", "basename", "base_model.0.name")
_SAYS_1017 = re.compile(r"(?<!\d)1017(?!\d)")
_FILE_NAME_SAYS_1017 = re.compile(r"flash-1017(?!\d)", re.IGNORECASE)  # a bare 1017 may be a date


def marked_revision(files: ModelFiles) -> str | None:
    """The revision that a file's source commit, `pull`, or its names show, in that order."""
    source = files.metadata.get("general.source.revision")
    for revision, commit in SOURCE_COMMITS.items():
        if isinstance(source, str) and source.lower() == commit:
            return revision
    if pulled := pulled_revision(files.path):
        return pulled

    names = [files.metadata.get(f"general.{key}") for key in _NAMING_KEYS]
    if any(isinstance(name, str | int) and _SAYS_1017.search(str(name)) for name in names):
        return REVISION_1017
    if any(_FILE_NAME_SAYS_1017.search(path.name) for path in (files.path, files.path.resolve())):
        return REVISION_1017
    return None
