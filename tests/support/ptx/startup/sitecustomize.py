"""With this folder on PYTHONPATH, a process installs the emulator once it has imported the module that claims a GPU.

Any sooner would load torch into processes that don't need it, and keep a rank from joining in time.
"""

import sys
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path


class InstallingLoader(SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        sys.path.append(str(Path(__file__).parents[4]))
        from tests.support.ptx.driver import install

        install()


class Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != "tensorfold.backends.cuda.gpu":
            return None
        spec = PathFinder.find_spec(name, path)
        spec.loader = InstallingLoader(name, spec.origin)
        return spec


sys.meta_path.insert(0, Finder)
