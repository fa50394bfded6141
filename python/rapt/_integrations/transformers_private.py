"""All that rapt takes from Transformers, most of which its makers do not promise to keep."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import transformers
from packaging.version import Version

from rapt._torch.private import can_read_closures, constant_when_compiled

FLOOR = "5.4"

if Version(transformers.__version__).release < Version(FLOOR).release:
    raise ImportError(
        f"rapt.transformers needs Transformers {FLOOR} or later, and found "
        f"{transformers.__version__}; pip install 'transformers>={FLOOR}' upgrades it"
    )

from transformers import AttentionInterface, Cache, PreTrainedModel, masking_utils  # noqa: E402
from transformers.generation import continuous_batching  # noqa: E402

__all__ = ["PreTrainedModel"]

Pattern = Callable[..., Any]

CAUSAL: Pattern = masking_utils.causal_mask_function
BIDIRECTIONAL: Pattern = masking_utils.bidirectional_mask_function

# Transformers builds patterns as closures. For each kind: its factory, and what a closure holds.
_FACTORIES = {
    "all": ("and_masks", "mask_functions"),
    "any": ("or_masks", "mask_functions"),
    "window behind": ("sliding_window_overlay", "sliding_window"),
    "window around": ("sliding_window_bidirectional_overlay", "sliding_window"),
    "chunks": ("chunked_overlay", "chunk_size", "left_padding"),
    "blocks": ("blockwise_overlay", "block_sequence_ids"),
    "documents": ("packed_sequence_mask_function", "packed_sequence_mask"),
    "by position": ("remap_positions_for_packed_sequence", "mask_function", "position_ids"),
}
# All that one factory makes share their code. An older release lacks some factories.
_PATTERN_CODES = {
    kind: code
    for kind, (factory, *held) in _FACTORIES.items()
    if hasattr(masking_utils, factory)
    for code in getattr(masking_utils, factory).__code__.co_consts
    if inspect.iscode(code) and code.co_freevars == tuple(held)
}

INTERFACE_NAMES = frozenset({"ALL_ATTENTION_FUNCTIONS", "AttentionInterface"})

# Under any attention but Transformers' own, these leave out the padding mask.
_UNSERVED_LAYERS = {"MiniMaxM3VLIndexer": "its sparse layers would not be told of padding"}

# Where "sdpa" is their default, these read their mask as booleans without asking for its type.
_BOOLEAN_READERS = ("nemotron_asr_streaming_encoder", "gemma4_audio")

# Each changes the result in one of Transformers' own back ends, and rapt does not serve it.
_UNSERVED_ARGUMENTS = (
    "output_attentions",
    "head_mask",
    "layer_head_mask",
    "block_indices",
    "cache",
)

Hook = Callable[[Any, str], None]


def register(name: str, attend: Callable[..., Any], make_mask: Callable[..., Any]) -> None:
    AttentionInterface.register(name, attend)
    masking_utils.AttentionMaskInterface.register(name, make_mask)


def _wrapping(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces a function by the decorated one, which gets the original as its first argument."""

    def replace(wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def replacement(*arguments: Any, **named: Any) -> Any:
            return wrapper(original, *arguments, **named)

        setattr(owner, name, replacement)

    return replace


def watch_building(name: str, before: Hook, after: Hook) -> None:
    """Calls these round the building of each model that has the attention `name`."""

    @_wrapping(PreTrainedModel, "get_correct_attn_implementation")
    def choose(original: Any, model: Any, *arguments: Any, **named: Any) -> str:
        chosen: str = original(model, *arguments, **named)
        if chosen == name:
            before(model, name)
        return chosen

    @_wrapping(PreTrainedModel, "post_init")
    def finish(original: Any, model: Any) -> None:
        if model.config._attn_implementation == name:
            after(model, name)
        original(model)


def attention_class_tables(model_type: type) -> list[dict[str, type]]:
    """Where some older models list a class for each attention that they know."""
    modules = (sys.modules.get(each.__module__) for each in model_type.__mro__)
    return [
        table
        for module in modules
        for name, table in getattr(module, "__dict__", {}).items()
        if name.endswith("ATTENTION_CLASSES") and isinstance(table, dict) and "eager" in table
    ]


def unserved_layer(kinds: set[type]) -> str | None:
    """Why a model with layers of these classes cannot use rapt."""
    names = {kind.__name__ for kind in kinds}
    return next((reason for name, reason in _UNSERVED_LAYERS.items() if name in names), None)


def allow_continuous_batching(name: str) -> None:
    """Has continuous batching treat `name` as flash attention, which it tells by name alone.

    Other attentions, and everything outside continuous batching, are left as they are.
    """
    setup: Any = getattr(continuous_batching, "initialization", None)
    if not hasattr(setup, "ensure_block_table_is_available"):
        return  # in such a release, continuous batching refuses the name

    @_wrapping(continuous_batching.ContinuousBatchingManager, "switch_to_cb_friendly_attn")
    def switch(original: Any, manager: Any, model: Any, *arguments: Any, **named: Any) -> None:
        # A model that cannot take flash attention may need the masks that it would go without.
        if model.config._attn_implementation != name or not model._supports_flash_attn:
            original(manager, model, *arguments, **named)

    @_wrapping(setup, "is_flash_attention_requested")
    def is_flash(original: Any, config: Any, *arguments: Any, **named: Any) -> bool:
        return bool(config._attn_implementation == name or original(config, *arguments, **named))

    @_wrapping(setup, "ensure_block_table_is_available")
    def keep_table(original: Any, config: Any, *arguments: Any, **named: Any) -> None:
        if config._attn_implementation != name or not all(
            setup.ATTN_TYPE_TO_ALLOCATOR[kind].supports_block_table
            for kind in setup.group_layers_by_attn_type(config)
        ):
            original(config, *arguments, **named)


def unserved_argument(arguments: dict[str, Any]) -> str | None:
    """The first that would change attention. A `Cache` is already in the keys; a paged one not."""
    for name in _UNSERVED_ARGUMENTS:
        given = arguments.get(name)
        if given is not None and given is not False and not isinstance(given, Cache):
            return name
    return None


def boolean_mask(request: dict[str, Any]) -> Any:
    """The dense mask of "sdpa", also where that would go without one."""
    never_skip = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return masking_utils.sdpa_mask(**request | never_skip)


def sdpa_leaves_causality_to_layers(request: dict[str, Any]) -> bool:
    """Whether the model's default is "sdpa", and that makes no mask for this causal request."""
    may_skip = request.get("allow_is_causal_skip") and request["q_length"] == request["kv_length"]
    if not may_skip or defaults_to_eager(request.get("config")):
        return False
    return masking_utils.sdpa_mask(**request) is None


def take_apart(pattern: Any) -> tuple[str | None, list[Any]]:
    """The kind of a pattern that is a closure, and what it holds. None stands for any other."""
    if can_read_closures():
        for kind, code in _PATTERN_CODES.items():
            if getattr(pattern, "__code__", None) is code:
                return kind, [cell.cell_contents for cell in pattern.__closure__]
    return None, []


def _descendants(parent: Any) -> list[Any]:
    return [each for child in parent.__subclasses__() for each in (child, *_descendants(child))]


@functools.cache
def _has_no_sdpa(config_type: Any) -> bool:
    """Whether the models of this config have no "sdpa".

    The config of a part may have no model of its own. The models defined beside it then decide.
    """
    models = [each for each in _descendants(PreTrainedModel) if each.config_class is not None]
    package = config_type.__module__.rpartition(".")[0]
    own = [each for each in models if each.config_class is config_type]
    beside = [each for each in models if package and each.__module__.startswith(f"{package}.")]
    return bool(own or beside) and not any(each._supports_sdpa for each in own or beside)


@constant_when_compiled
def _type_defaults_to_eager(config_type: Any) -> bool:
    """An older compiler takes a class for a constant, but not a config."""
    return _has_no_sdpa(config_type)


def defaults_to_eager(config: Any) -> bool:
    return _type_defaults_to_eager(type(config))


def reads_booleans(config: Any) -> bool:
    listed = getattr(config, "model_type", None) in _BOOLEAN_READERS
    return listed and not defaults_to_eager(config)
