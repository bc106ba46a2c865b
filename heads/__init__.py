"""Draft heads. The names listed here are what a new kind of head is written with; docs/heads.md
shows how.
"""

from drafthead.heads.base import AutoregressiveHead, ParallelHead
from drafthead.heads.kinds import register

__all__ = ["AutoregressiveHead", "ParallelHead", "register"]
