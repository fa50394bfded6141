"""Any model type of Transformers from a tiny config, under "rapt" and under its default."""

import copy
import inspect
import itertools

import torch

from harness.tiny_models import batch

MATCHES, REFUSED, NOT_BUILT = "matches", "is refused at load", "has no tiny config"
MOST_VALUES = 3e7
VOCABULARY = 128

WIDTHS = (
    "hidden_size d_model n_embd embed_dim dim emb_dim embedding_size projection_dim hidden_dim "
    "intermediate_size ffn_dim d_ff n_inner encoder_ffn_dim decoder_ffn_dim ffn_hidden_size "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size mlp_dim "
    "intermediate_size_mlp dense_intermediate_size expert_ffn_hidden_size word_embed_proj_dim "
    "out_hidden_size q_lora_rank kv_lora_rank"
)
HEADS = (
    "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads"
)
DEPTHS = (
    "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers depth "
    "num_decoder_layers num_encoder_layers"
)
EXPERTS = "num_experts num_local_experts n_routed_experts moe_num_experts"
SIZES = {
    name: size
    for names, size in (
        (WIDTHS, 64), (HEADS, 4), (DEPTHS, 2), (EXPERTS, 4),
        ("num_key_value_heads num_kv_heads num_experts_per_tok moe_topk index_n_heads", 2),
        ("head_dim d_kv v_head_dim index_head_dim", 16), ("qk_rope_head_dim qk_nope_head_dim", 8),
        ("n_group topk_group first_k_dense_replace", 1), ("rotary_dim", 8),
        ("sliding_window attention_chunk_size index_topk", 4),
        ("vocab_size vocab_size_per_layer_input decoder_vocab_size", VOCABULARY),
    )
    for name in names.split()
}  # fmt: skip


def layers_to_keep(config):
    """The first of each type, and at least two."""
    types = getattr(config, "layer_types", None) or []
    return sorted({0, 1, *(types.index(each) for each in types)})[:4]


def sizes_with_whole_heads(numbers):
    """Two heads of their real size, which rotary sections and the like must add up to."""
    hidden, heads = numbers.get("hidden_size", 64), max(numbers.get("num_attention_heads", 1), 1)
    kept = {name for name in SIZES if name.endswith(("head_dim", "rotary_dim", "index_topk"))}
    widths = dict.fromkeys(WIDTHS.split(), 2 * min(hidden // heads, 256))
    return {name: SIZES[name] for name in SIZES.keys() - kept} | widths | {"num_attention_heads": 2}


def tiny_settings(config, whole_heads):
    fields = config.to_dict()
    numbers = {name: value for name, value in fields.items() if type(value) is int}
    sizes = sizes_with_whole_heads(numbers) if whole_heads else SIZES
    tiny = {name: min(value, sizes[name]) for name, value in numbers.items() if name in sizes}
    if whole_heads:  # some configs have no default for these
        unset = ("head_dim", "num_experts_per_tok", "num_experts", "moe_intermediate_size")
        tiny |= {name: SIZES[name] for name in unset if fields.get(name, 0) is None}
    if numbers.get("num_key_value_heads", 0) == numbers.get("num_attention_heads"):
        tiny["num_key_value_heads"] = tiny["num_attention_heads"]
    if "qk_rope_head_dim" in numbers and numbers.get("head_dim") == numbers["qk_rope_head_dim"]:
        tiny["head_dim"] = tiny["qk_rope_head_dim"]
    if (layers := numbers.get("num_hidden_layers", 0)) > 2:
        kept = layers_to_keep(config)
        tiny["num_hidden_layers"] = len(kept)
        for name, value in fields.items():
            if isinstance(value, list) and len(value) == layers:
                tiny[name] = [value[layer] for layer in kept]
    spare_tokens = itertools.count(100)
    for name, value in numbers.items():
        if name.endswith(("token_id", "token_index")) and value >= VOCABULARY:
            tiny[name] = next(spare_tokens)
    if "image_size" in numbers and "patch_size" in numbers and "depths" not in fields:
        tiny["image_size"] = 3 * numbers["patch_size"]
    if isinstance(fields.get("initializer_range"), float):
        tiny["initializer_range"] = 0.1  # so that the weights of the keys differ
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            tiny[name] = tiny_settings(part, whole_heads) | {"model_type": part.model_type}
    return tiny


def build(config, attention):
    import transformers

    torch.manual_seed(0)
    settings = {"attn_implementation": attention, "dtype": torch.float32}
    return transformers.AutoModel.from_config(copy.deepcopy(config), **settings).eval()


def likely_inputs(model):
    """Text with an image or a sound, and then each alone."""
    text = batch("cpu", "none")
    text["input_ids"] = text["input_ids"] % 20 + 4
    text["attention_mask"][1, -3:] = text["attention_mask"][2, :2] = 0
    vision = getattr(model.config, "vision_config", None) or model.config
    side = getattr(vision, "image_size", 64)
    sides = (side, side) if isinstance(side, int) else tuple(side or (64, 64))
    generator = torch.Generator().manual_seed(0)
    bins = getattr(model.config, "num_mel_bins", 80)
    shapes = [
        ("pixel_values", (3, getattr(vision, "num_channels", 3), *(min(n, 256) for n in sides))),
        ("input_values", (3, 2000)),
        ("input_features", (3, 40, bins)),
        ("input_features", (3, bins, 2 * getattr(model.config, "max_source_positions", 20))),
    ]
    names = inspect.signature(model.forward).parameters
    base = {}
    if "decoder_input_ids" in names:
        base["decoder_input_ids"] = text["input_ids"][:, :5]
    text = text if "input_ids" in names else {}
    others = [
        {name: torch.randn(size, generator=generator)} for name, size in shapes if name in names
    ]
    return [base | each for each in (*(other | text for other in others), text, *others)]


@torch.no_grad()
def first_output(model, inputs):
    torch.manual_seed(0)
    outputs = model(**inputs)
    outputs = outputs.values() if isinstance(outputs, dict) else [outputs]
    output = next(each for each in outputs if torch.is_tensor(each) and each.is_floating_point())
    valid = inputs.get("attention_mask")
    return output[valid.bool()] if valid is not None and output.shape[:2] == valid.shape else output


def tiny_trial(model_type, whole_heads):
    """A config, inputs and their output under the default attention; or None if none runs."""
    import transformers

    try:
        kind = transformers.CONFIG_MAPPING[model_type]
        config = kind(**tiny_settings(kind(), whole_heads))
        with torch.device("meta"):
            outline = build(config, None)
        if sum(each.numel() for each in (*outline.parameters(), *outline.buffers())) > MOST_VALUES:
            return None
        model = build(config, None)
        candidates = likely_inputs(model)
    except Exception:  # these sizes do not suit it, or it needs another package
        return None
    for inputs in candidates:
        try:
            if (output := first_output(model, inputs)).isfinite().all() and output.any():
                return config, inputs, output
        except Exception:  # it needs other inputs
            continue
    return None


def outcome_of(model_type):
    """One of the three above, or else what is wrong."""
    import rapt.transformers

    if (trial := tiny_trial(model_type, False) or tiny_trial(model_type, True)) is None:
        return NOT_BUILT
    config, inputs, want = trial
    try:
        model = build(config, "rapt")
    except ValueError as error:
        return REFUSED if 'cannot use attn_implementation="rapt"' in str(error) else repr(error)
    try:
        with rapt.record() as calls:
            got = first_output(model, inputs)
    except Exception as error:
        return repr(error)
    if not calls:
        return "never calls rapt"
    error = (got - want).norm() / want.norm()
    return MATCHES if error < 1e-4 else f"differs by {error:.1e}"
