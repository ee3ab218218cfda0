import sys

from sessinit.cli.main import main

sys.exit(main())
