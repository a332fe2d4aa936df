import sys

from keepgate.cli.main import main

sys.exit(main())
