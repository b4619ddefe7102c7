import sys

from torchverdict.cli import main

sys.exit(main())
