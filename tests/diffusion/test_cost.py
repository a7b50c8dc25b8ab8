from dataclasses import replace

import pytest
import torch
from tiny_models import TINY
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from dcs_fscil.core.provenance import provenance
from dcs_fscil.core.randomness import stream
from dcs_fscil.core.settings import GeneratorSettings, SamplerSettings
from dcs_fscil.diffusion.cost import (
    activation_bytes,
    count_flops,
    guided_flops,
    particle_bytes,
    unguided_flops,
)
from dcs_fscil.diffusion.full_size import load_full_size
from dcs_fscil.diffusion.sampler import sample
from dcs_fscil.diffusion.stable import RESERVE

CPU, META = torch.device("cpu"), torch.device("meta")


def tiny(device, guidance=2, last_noise=0):
    generator = load_full_size(
        GeneratorSettings(size=16, steps=3, guidance=guidance), ["otter"], device, TINY
    )
    noise = generator.schedule.noise.clamp(min=last_noise)
    generator.schedule = replace(generator.schedule, noise=noise)
    return generator


def brightness(images, rows):
    return {"brightness": images.mean((1, 2, 3))}


def flops_of_sampling(generator, settings, reward):
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        sample(generator, ["otter"], [stream(0)], settings, 16, reward)
    return counter.get_total_flops()


@pytest.mark.parametrize(
    ("generator", "sampler"),
    [({}, {}), ({"guidance": 1}, {}), ({"last_noise": 1e-3}, {}), ({}, {"eta": 0}), ({}, {"gamma": 0})],
)
def test_the_formula_gives_what_the_sampler_spends(generator, sampler, precision):
    settings, real, meta = (
        SamplerSettings(particles=3, **sampler),
        tiny(CPU, **generator),
        tiny(META, **generator),
    )
    flops = count_flops(meta, "otter")
    assert guided_flops(flops, meta.schedule, settings) == flops_of_sampling(real, settings, brightness)
    assert unguided_flops(flops, meta.schedule) == flops_of_sampling(real, SamplerSettings(particles=1), None)


@pytest.mark.parametrize(("room", "chunk"), [(0.5, 1), (1.5, 1), (2.9, 2), (5, 4), (100, 6)])
def test_the_chunk_follows_the_free_memory_and_changes_no_image(monkeypatch, room, chunk):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)

    def drawn(free):
        monkeypatch.setattr("dcs_fscil.diffusion.full_size.free_memory", lambda device: free)
        generator, sizes, settings = tiny(CPU), [], SamplerSettings(particles=6, alpha=1)
        key = provenance(schedule=generator.schedule)
        generator.vae.decoder.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
        return sample(generator, ["otter"], [stream(0)], settings, 16, brightness).images, max(sizes), key

    images, largest, key = drawn(RESERVE + int(room * particle_bytes(tiny(CPU), "otter")))
    ample_images, _, ample_key = drawn(10**12)
    assert largest == chunk and key == ample_key
    torch.testing.assert_close(images, ample_images, atol=1e-3, rtol=0)


@pytest.mark.parametrize("device", [META, CPU])
def test_activations_are_counted_once_and_weights_not_at_all(device):
    with device:
        network = torch.nn.Sequential(torch.nn.Linear(10, 20), torch.nn.ReLU(), torch.nn.Linear(20, 5))
    assert activation_bytes(network, torch.empty(3, 10, device=device)) == 4 * 3 * (10 + 20)


def test_attention_holds_no_matrix_of_all_pairs():
    tokens = torch.empty(1, 1, 1000, 8, device=META)
    held = activation_bytes(lambda x: torch.nn.functional.scaled_dot_product_attention(x, x, x), tokens)
    assert 2 * tokens.nbytes <= held < 3 * tokens.nbytes
