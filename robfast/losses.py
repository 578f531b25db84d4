"""The public path of the losses, for attacks of your own."""

from robfast.core.losses import *  # noqa: F403
