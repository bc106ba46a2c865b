import sys

from drafthead.cli import main

sys.exit(main())
