"""A histogram of each channel, as SVG, which is sharp at any width and takes the page's theme."""

from collections.abc import Sequence

import numpy as np

from nbloader.reports import markup

_BINS = 48
_HEIGHT = 100
_CHANNELS = {"R": "#e5534b", "G": "#3fa654", "B": "#4489e8"}


def histogram(images: Sequence[np.ndarray], sizes: Sequence[tuple[int, ...]]) -> markup.Html:
    """Of HWC values as the model gets them, on one scale. `sizes` are the samples' heights and widths."""
    channels = np.concatenate([image.transpose(2, 0, 1).reshape(3, -1) for image in images], axis=1)
    is_finite = np.isfinite(channels)
    channels = channels.astype(np.float32) if is_finite.all() else np.where(is_finite, channels, 0)
    low, high = float(channels.min()), float(channels.max())
    bins = ((channels - low) * (_BINS / (high - low or 1))).astype(np.intp).clip(max=_BINS - 1)
    counts = np.array([np.bincount(each, minlength=_BINS) for each in bins])
    top = min(
        counts.max(), 3 * np.percentile(counts[counts > 0], 85)
    )  # a spike of fill must not flatten the rest
    charts = [
        _chart(name, colour, (each / top).clip(max=1), values)
        for (name, colour), each, values in zip(_CHANNELS.items(), counts, channels, strict=True)
    ]
    size = "{1}×{0} pixels".format(*sizes[0]) if len(sizes) == 1 else "several sizes"
    flaws = "" if is_finite.all() else " Some values are NaN or infinite."
    about = markup.muted(f"The model gets {size}, with values from {low:.3g} to {high:.3g}.{flaws}")
    grid = "display:grid;grid-template-columns:repeat(3,minmax(0,1fr));gap:12px;margin-top:4px"
    return markup.tag("div", about, markup.tag("div", *charts, style=grid), style="font-size:12px")


def _chart(name: str, colour: str, shares: np.ndarray, values: np.ndarray) -> markup.Html:
    outline = "".join(f"V{_HEIGHT * (1 - share):.0f}h1" for share in shares)
    svg = markup.Html(
        f'<svg viewBox="0 0 {_BINS} {_HEIGHT}" preserveAspectRatio="none" '
        f'style="border-bottom:{markup.RULE}">'
        f'<path d="M0 {_HEIGHT}{outline}V{_HEIGHT}Z" fill="{colour}" opacity=".8"/></svg>'
    )
    figures = (f"mean {values.mean():.2f},", f"std {values.std():.2f}")
    words = [markup.tag("b", name, style=f"color:{colour}"), *map(markup.muted, figures)]
    return markup.tag("div", svg, markup.tag("div", *words, style="display:flex;flex-wrap:wrap;gap:0 4px"))
