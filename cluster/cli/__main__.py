"""`python -m podline.cluster.cli`."""

import sys

from podline.cluster.cli.main import main

sys.exit(main())
