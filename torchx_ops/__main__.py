import sys

from torchx_ops.cli import main

sys.exit(main())
