"""From the name of a network to its backbone."""

from keras_fc.vision.errors import DataError, causes
from keras_fc.vision.settings import Settings
from keras_fc.vision.training import backbones
from keras_fc.vision.training.backbones import Backbone

# By name, since the clients that raise them come only with KerasHub.
DOWNLOAD_ERRORS = {"ConnectionError", "LocalEntryNotFoundError", "TransportError", "URLError"}


def load_backbone(settings: Settings) -> Backbone:
    network, size = settings.network, settings.image_size
    if callable(network):
        return network(size)
    try:
        if network in backbones.APPLICATIONS:
            return backbones.from_application(network, size, settings.weights)
        from keras_fc.vision.training import presets

        return presets.from_preset(str(network), size)
    except ImportError as error:
        raise DataError(
            f"The network {network} needs KerasHub, which can't be imported: {error}. Install the "
            "`vision` extra, or give --network resnet50."
        ) from error
    except Exception as error:  # Downloads and KerasHub's loaders raise errors of many kinds.
        if DOWNLOAD_ERRORS & {kind.__name__ for e in causes(error) for kind in type(e).__mro__}:
            raise DataError(
                f"The download of the network {network} failed. The first run needs an internet "
                f"connection: check it, and repeat the command. {error}"
            ) from error
        raise DataError(
            f"The network {network} can't be used. It must be {', '.join(backbones.APPLICATIONS)} "
            f"or a KerasHub image preset that states its normalisation. {error}"
        ) from error
