"""The cases: each file here is a table."""

import importlib
import pkgutil

TABLES = {
    module.name: importlib.import_module(f"{__name__}.{module.name}").CASES
    for module in pkgutil.iter_modules(__path__)
}
