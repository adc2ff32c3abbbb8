"""torchvision's ResNet as a function of its weights, under torchvision's names."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torchvision.models.resnet import Bottleneck, ResNet

from harness.runtime.protocol import Tensors

MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def skeleton(
    blocks: list[int], classes: int, norm: Callable[[int], nn.Module] = nn.BatchNorm2d
) -> nn.Module:
    """Build the module without values, drawing nothing from the generator that threads share."""
    with torch.device("meta"):
        return ResNet(Bottleneck, blocks, classes, norm_layer=norm)


class Network:
    """Each rank needs its own network, because a call lends the weights to the module."""

    def __init__(self, blocks: list[int], classes: int) -> None:
        self._module = skeleton(blocks, classes, _BatchNorm)
        self.parameters = [name for name, _ in self._module.named_parameters()]
        self.statistics = [name for name, _ in self._module.named_buffers()]

    def initial_weights(self, seed: int, zero_init_residual: bool) -> Tensors:
        """Draw weights from torchvision's distributions, with a private generator."""
        generator, weights = torch.Generator().manual_seed(seed), {}
        for name, blank in self._module.state_dict().items():
            values = weights[name] = torch.zeros(blank.shape)
            if values.dim() == 4:
                nn.init.kaiming_normal_(values, 0, "fan_out", "relu", generator)
            elif name.startswith("fc."):
                limit = self._module.get_parameter("fc.weight").shape[1] ** -0.5
                values.uniform_(-limit, limit, generator=generator)
            elif name.endswith(("weight", "running_var")):
                values.fill_(0 if zero_init_residual and name.endswith("bn3.weight") else 1)
        return weights

    def logits(self, state: Tensors, images: Tensor) -> Tensor:
        """Return logits for evaluation, using the running statistics."""
        return self._call(state, images, training=False)[0]

    def training_logits(self, state: Tensors, images: Tensor) -> tuple[Tensor, Tensors]:
        """Return logits from this batch's statistics, and the updated running ones."""
        logits, weights = self._call(state, images, training=True)
        return logits, {name: weights[name] for name in self.statistics}

    def _call(self, state: Tensors, images: Tensor, training: bool) -> tuple[Tensor, Tensors]:
        # functional_call writes a buffer that the module rebinds back into this dictionary.
        weights = {name: state[name] for name in (*self.parameters, *self.statistics)}
        module = self._module.train(training)
        return torch.func.functional_call(module, weights, (images,)).float(), weights


def normalised(images: Tensor) -> Tensor:
    """Normalise uint8 [batch, height, width, 3] images. Floats are normalised already."""
    if images.is_floating_point():
        return images
    mean, deviation = (torch.tensor(values).to(images.device) for values in (MEAN, DEVIATION))
    return ((images.float() / 255 - mean) / deviation).permute(0, 3, 1, 2)


class _BatchNorm(nn.BatchNorm2d):
    """Keeps PyTorch's running variance on every backend. XLA's own leaves out n / (n - 1)."""

    running_mean: Tensor
    running_var: Tensor
    momentum: float

    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        self.num_batches_tracked = None

    def forward(self, values: Tensor) -> Tensor:
        if not self.training:
            return super().forward(values)
        # In fp32, as autocast would run `batch_norm`.
        output, mean, inverse_deviation = torch.native_batch_norm(
            values.float(), self.weight, self.bias, None, None, True, 0.0, self.eps
        )
        count = values.numel() // self.num_features
        variance = (inverse_deviation.detach() ** -2 - self.eps) * (count / (count - 1))
        self.running_mean = self.running_mean.lerp(mean.detach(), self.momentum)
        self.running_var = self.running_var.lerp(variance, self.momentum)
        return output
