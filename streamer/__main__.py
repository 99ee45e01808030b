import sys

from dsv41_stream.tools.cli import main

sys.exit(main())
