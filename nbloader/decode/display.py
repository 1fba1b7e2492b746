"""Makes deep pixels, and those of many bands, fit a screen."""

import numpy as np

_MOST_SAMPLED = 256 * 256
_SPARED = 0.5  # per cent at each end, so that a few hot or missing pixels do not set the stretch


def stretch(pixels: np.ndarray) -> tuple[np.ndarray, str]:
    """Returns HWC pixels as uint8 with one band or three, and a caption that says what was done, if anything.

    Floats that use much of 0 to 1 are shown as they are.
    """
    bands, captions = pixels.shape[2], []
    if bands not in (1, 3):
        pixels = pixels[:, :, : 3 if bands > 3 else 1]
        captions.append(f"{'bands 1 to 3' if bands > 3 else 'band 1'} of {bands}")
    if pixels.dtype == np.uint8:
        return np.ascontiguousarray(pixels), ", ".join(captions)

    step = max(int((pixels.shape[0] * pixels.shape[1] / _MOST_SAMPLED) ** 0.5), 1)
    sample = pixels[::step, ::step].astype(np.float64)
    sample = sample[np.isfinite(sample)]
    least, most = (float(sample.min()), float(sample.max())) if sample.size else (0.0, 0.0)
    low, high = 0.0, 1.0
    if least < 0 or most > 1 or least < most < 0.25:
        low, high = np.percentile(sample, (_SPARED, 100 - _SPARED)).tolist()
        if low == high:
            low, high = (least, most) if least < most else (min(least, 0), max(most, 0))
        captions.append(f"stretched {number(low)} to {number(high)}")
    with np.errstate(over="ignore", invalid="ignore"):
        levels = (pixels.astype(np.float32) - low) * (255 / (high - low))
    return np.nan_to_num(levels).clip(0, 255).round().astype(np.uint8, order="C"), ", ".join(captions)


def number(value: float) -> str:
    """Writes a stored value briefly, as in 1,200 or 0.0312."""
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"
