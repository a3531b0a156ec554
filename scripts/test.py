"""Set up the environment and run the tests. Arguments go to pytest, which starts in tests/.

`@quick.txt` chooses the quick selection.
"""

import subprocess
import sys

import environment

environment.prepare_environment()
sys.exit(subprocess.call([str(environment.PYTHON), "-m", "pytest", *sys.argv[1:]], cwd=environment.ROOT / "tests"))
