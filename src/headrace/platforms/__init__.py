"""What headrace's Python code needs from the operating system, with a module for each system.

Generated code has its own such modules, in `backends/cpu/system/`, since it is also compiled for
other systems than the one that it is made on.
"""

import sys

if sys.platform == "win32":
    from headrace.platforms import windows as system
elif sys.platform == "darwin":
    from headrace.platforms import macos as system
else:
    from headrace.platforms import linux as system

__all__ = ["system"]
