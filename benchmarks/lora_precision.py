"""The fraction of a small-magnitude LoRA update that survives in a layer's bf16 output, with the CPU kernels."""

import argparse

from common import print_header, print_row

# isort: split
import torch

from harness.layers import KINDS, emulate_blackwell_kernels, measure_retained_fractions

MAGNITUDES = (1e-4, 3e-4, 1e-3, 1e-2)  # of the update, relative to the weight


def predict_retained_fraction(divisor: float, magnitude: float, output_std: float) -> float:
    """Return the fraction for normal outputs that are divided by `divisor`, rounded to bf16 and multiplied back.

    It is the density of the products near the rounding boundaries, as a Fourier series.
    """
    steps = 2 ** torch.arange(-6, 3, dtype=torch.float64).repeat_interleave(128) / 128
    outputs = divisor * steps * torch.arange(128, 256).repeat(9)
    probabilities, spacings = steps * (-0.5 * (outputs / output_std) ** 2).exp(), 2 ** outputs.log2().floor() / 128
    frequencies = 2 * torch.pi * torch.arange(1, 40)[:, None]
    terms = (frequencies * (outputs / spacings - 0.5)).cos() * (
        -0.5 * (frequencies * magnitude * output_std / spacings) ** 2
    ).exp()
    return float((probabilities * (1 + 2 * terms.sum(0))).sum() / probabilities.sum())


def search_divisors() -> None:
    """Print the best divisors. An error at magnitude 0.01% has half the weight of one at 0.03%."""

    def compute_error(divisor: float) -> float:
        cases = (
            (magnitude, weight, output_std)
            for magnitude, weight in ((1e-4, 0.5), (3e-4, 1))
            for output_std in (1, 1.26, 1.59)
        )
        return max(
            weight * abs(predict_retained_fraction(divisor, magnitude, output_std) - 1)
            for magnitude, weight, output_std in cases
        )

    print_header("Divisor", *(f"{magnitude:.2%}" for magnitude in MAGNITUDES))
    for divisor in sorted(torch.arange(1.02, 1.98, 0.0007, dtype=torch.float64).tolist(), key=compute_error)[:5]:
        print_row(
            f"{divisor:.4f}", *(f"{predict_retained_fraction(divisor, magnitude, 1):.3f}" for magnitude in MAGNITUDES)
        )


@torch.inference_mode()
def measure_formats() -> None:
    print_header("Format", *(f"{magnitude:.2%}" for magnitude in MAGNITUDES))
    with emulate_blackwell_kernels():
        for weight_format in KINDS:
            print_row(
                weight_format,
                *(
                    f"{fraction:.3f}"
                    for fraction in measure_retained_fractions(weight_format, MAGNITUDES, tokens=16384)
                ),
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--search", action="store_true", help="list the best divisors for lora/adapters.py")
    (search_divisors if parser.parse_args().search else measure_formats)()
