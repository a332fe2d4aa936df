import os
import sys

import pytest

from released.installation import Installation
from support import commands


class ThisCode(Installation):
    """Runs the commands that end in this process, which is quicker."""

    def run(self, *arguments):
        ran = commands.keepgate(*arguments)
        assert ran.code in (0, 3), ran.err
        return ran.out


@pytest.fixture
def keepgate():
    main = "import sys; from keepgate.cli.main import main; sys.exit(main())"
    return ThisCode([sys.executable, "-c", main], dict(os.environ))
