"""The warm command."""

import time

from bnn.cli import options


def warm(
    net: options.NetArgument,
    device: options.DeviceOption = None,
    profile: options.ProfileOption = None,
    kernel: options.KernelOption = None,
    precision: options.PrecisionOption = None,
    random_weights: options.RandomWeightsFlag = False,
    as_json: options.JsonFlag = False,
) -> None:
    """Compile, into the cache, all that any batch size will need."""
    started = time.perf_counter()
    from dataclasses import asdict

    from bnn.api import load
    from bnn.report.output import facts, json_text, print_text, progress_bar
    from bnn.scheduler import warming

    loaded = load(
        net, device, profile, kernel=kernel, precision=precision, random_weights=random_weights
    )
    with loaded, progress_bar(len(warming.variants(loaded)), "plans") as advance:
        warmed = warming.warm(loaded, advance)
    seconds = time.perf_counter() - started
    rows = [
        ("net", net),
        ("cache", warmed.cache),
        ("fits", ", ".join(warmed.processors)),
        ("kernels", f"{warmed.compiled:,} compiled, {warmed.found:,} already there"),
        ("time", f"{seconds:.1f} s"),
    ]
    about = {"net": net, **asdict(warmed), "seconds": seconds}
    print_text(json_text(about) if as_json else facts(rows))
