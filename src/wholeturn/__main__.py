import sys

from wholeturn.cli import main

sys.exit(main())
