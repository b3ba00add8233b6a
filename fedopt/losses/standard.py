"""The loss that suits the data, where none is named."""

from fedopt.data.description import Description
from fedopt.losses.base import Loss
from fedopt.losses.classification import CrossEntropy
from fedopt.losses.model_loss import ModelLoss
from fedopt.losses.regression import Squared
from fedopt.losses.survival import Cox


def default_loss(description: Description) -> Loss:
    if description.encoding.get("targets") == "structured":  # only the model knows what they mean
        return ModelLoss().as_default()
    if "event" in description.encoding:
        return Cox().as_default()
    return (CrossEntropy() if description.classes else Squared()).as_default()
