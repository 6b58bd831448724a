import sys

from c2dropout.cli import main

sys.exit(main())
