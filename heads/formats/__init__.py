"""Other projects' layouts.

Each kind's file holds both directions; docs/export.md describes them.
"""

from drafthead.heads.formats.engines.support import ENGINES, check_engine

__all__ = ["ENGINES", "check_engine"]
