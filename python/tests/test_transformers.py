import pytest
import torch

import shardwell

transformers = pytest.importorskip("transformers")
SIZES = {"hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 4, "num_key_value_heads": 2}
GREEDY = {"max_new_tokens": 8, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}


def tiny(kind, device="cpu", **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, vocab_size=99, num_hidden_layers=2, **SIZES, **settings)
    return transformers.AutoModelForCausalLM.from_config(config).to(device).eval()


@pytest.mark.parametrize(("kind", "settings"), [("llama", {}), ("mistral", {"sliding_window": 12})])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_restored_prefix_gives_the_same_tokens(kind, settings, device):
    from shardwell.transformers import PrefixCache

    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    model, passes = tiny(kind, device, **settings), []
    prompt = torch.randint(3, 99, (1, 40), device=device)
    with shardwell.open("16MiB") as store:
        PrefixCache(store, model, "m", chunk=8).generate(prompt, **GREEDY)
        cache = PrefixCache(store, model, "m", chunk=8)
        model.model.embed_tokens.register_forward_hook(lambda _, ids, __: passes.append(ids[0].shape[1]))
        for ids, computed in [(prompt, 8), (torch.cat([prompt[:, :20], prompt], 1), 44), (prompt[:, :1], 1)]:
            expected = model.generate(ids, attention_mask=torch.ones_like(ids), **GREEDY)
            passes.clear()
            got = cache.generate(ids, **GREEDY)
            assert passes[0] == computed and torch.equal(got.sequences, expected.sequences)
            torch.testing.assert_close(got.logits, expected.logits)
        with pytest.raises(shardwell.InvalidArgumentError, match="one prompt"):
            cache.generate(prompt.expand(2, -1))
        with pytest.raises(shardwell.InvalidArgumentError, match="padding"):
            cache.generate(prompt, attention_mask=(prompt > 50).long())
