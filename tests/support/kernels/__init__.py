"""Each operator written again from the vendor's formulas, in NumPy, with faults to switch on.

Nothing here uses labkit. Without a fault these are the model's oracle; with one, they are the
wrong kernels that a diagnosis has to explain.
"""

import importlib
import pkgutil

for module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{module.name}")
