"""SmoothQuant (Xiao et al., 2023): move range from x's loud channels into the weight."""

from torch import Tensor

from labkit.quant.transforms.base import FittedTransform, LayerTransform, Stats


class Smoothing(LayerTransform):
    """Its value is alpha, the share of each channel's range that the weight takes."""

    keyword, noun, participle = "smooth", "smoothing", "smoothed"
    help = "SmoothQuant's α; 0 turns it off"
    needs_peaks = True
    exportable = True
    between, symbol, usual = (0, 1), "α", 0.5

    def fit(self, x_peak: Tensor | None, weight_peak: Tensor | None) -> FittedTransform:
        assert x_peak is not None and weight_peak is not None
        return scale_channels(smoothing_factors(x_peak, weight_peak, self.value))


def smoothing_factors(x_peak: Tensor, weight_peak: Tensor, alpha: float) -> Tensor:
    """Return x_peak^alpha / weight_peak^(1 - alpha) for each channel, as float32 [K]."""
    factors = x_peak.double() ** alpha / weight_peak.double() ** (1 - alpha)
    # A channel that is zero on either side has no range to trade.
    return factors.where((x_peak > 0) & (weight_peak > 0), 1.0).float()


def scale_channels(factors: Tensor) -> FittedTransform:
    """Make the transform that divides x by positive factors [K], and multiplies the weight."""
    return FittedTransform(
        activations=lambda x: x / factors.to(x.device),
        weight=lambda weight: weight * factors,
        stats=lambda before: Stats(before.low / factors, before.high / factors),
    )
