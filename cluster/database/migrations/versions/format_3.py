"""Adds responses, conversations, files and batches."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision, down_revision = "3", "2"

_TYPES: dict[str, Any] = {"text": sa.Text, "int": sa.Integer, "big": sa.BigInteger, "time": sa.Double}
_TYPES |= {"bytes": sa.LargeBinary, "bool": sa.Boolean}

# Each table's columns and indexes. A * marks a part of the primary key, and a ? a column that may be null.
_TABLES = {
    "responses": (
        "key*:text tenant:text id?:text parent?:text conversation?:text conversation_end?:int status?:text "
        "last_event?:int saved_at?:time document?:bytes output:bytes input:bytes",
        ("tenant id key", "parent", "saved_at"),
    ),
    "events": ("key*:text last*:int content:bytes pieces:bytes", ()),
    "conversations": (
        "id*:text tenant:text created_at:time saved_at:time end:int length:int size:int metadata:bytes",
        ("saved_at",),
    ),
    "items": (
        "conversation*:text position*:int tenant:text id:text document:bytes",
        ("tenant id conversation",),
    ),
    "files": (
        "id*:text tenant:text purpose:text size:big created_at:time expires_at:time name?:bytes",
        ("tenant id", "expires_at"),
    ),
    "batches": (
        "id*:text tenant:text status:text input_file:text input_size:int output_seconds:int total:int "
        "completed:int failed:int expires_at:time due_at:time ended_at?:time document:bytes",
        ("tenant id", "due_at", "status id", "input_file"),
    ),
    "batch_rows": ("batch*:text position*:int has_failed:bool text:bytes", ()),
    "jobs": (
        "id*:text subject:text tenant:text weights:text is_part:bool owner?:text attempt:int created_at:time "
        "task:bytes",
        ("subject owner id", "owner is_part id", "is_part tenant", "is_part created_at"),
    ),
    "workers": ("ingress*:text seen_at:time", ()),
}


def upgrade() -> None:
    op.bulk_insert(op.create_table("podline_storage_format", _column("number*:int")), [{"number": 3}])
    for name, (columns, indexes) in _TABLES.items():
        op.create_table(table := f"podline_{name}", *map(_column, ["server*:text", *columns.split()]))
        for names in map(str.split, indexes):
            op.create_index(f"{table}_by_{'_'.join(names)}", table, ["server", *names])


def _column(written: str) -> sa.Column:
    name, _, kind = written.partition(":")
    return sa.Column(name.rstrip("*?"), _TYPES[kind], primary_key="*" in name, nullable="?" in name)
