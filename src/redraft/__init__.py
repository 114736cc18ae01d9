"""Celery workers that generate, score and retry until a draft meets your quality bar.

__init__.pyi lists the public names. Each is imported when it is first used, so a producer loads no
graph and no model SDK.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
