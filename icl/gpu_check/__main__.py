import sys

from icl.gpu_check import main

sys.exit(main())
