"""Reads and writes heads in other projects' layouts.

Each kind's file in `layouts` holds both directions.
"""

from drafthead.heads.formats.engines.support import ENGINES, check_engine

__all__ = ["ENGINES", "check_engine"]
