"""The sampler's settings, and those of the decoding loop."""

from dataclasses import dataclass

from options import option
from sampling import Sampling


@dataclass
class SamplingParams(Sampling):
    max_new_tokens: int = option(100, "maximum tokens to generate", 0, 2**24)
    logprobs: bool = option(False, "report the model's log-probability of each token")
    speculate: int = option(12, "maximum draft tokens verified in one forward pass", 0, 64)
    use_cache: bool = option(True, "use the KV cache; off recomputes the sequence for every token")
    batch_size: int = option(32, "sequences generated concurrently", 1)
    compile: str = option("auto", "auto compiles in the background", choices=("auto", "on", "off"))
