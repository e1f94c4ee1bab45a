"""The logger whose level scripts set."""

import logging

logger = logging.getLogger("torchair")
