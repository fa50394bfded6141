"""All that rapt takes from Transformers, most of which its makers do not promise to keep."""

import functools
from collections.abc import Callable
from typing import Any

import transformers
from packaging.version import Version

FLOOR = "5.4"

if Version(transformers.__version__).release < Version(FLOOR).release:
    raise ImportError(
        f"rapt.transformers needs Transformers {FLOOR} or later, and found "
        f"{transformers.__version__}; pip install 'transformers>={FLOOR}' upgrades it"
    )

from transformers import AttentionInterface, Cache, PreTrainedModel, masking_utils  # noqa: E402

Pattern = Callable[..., Any]

OPEN = 1 << 62
CAUSAL: Pattern = masking_utils.causal_mask_function
BIDIRECTIONAL: Pattern = masking_utils.bidirectional_mask_function

# Transformers builds patterns as closures. All that one factory makes share their code.
_ALL_OF = masking_utils.and_masks().__code__
_WINDOW_BEHIND = masking_utils.sliding_window_overlay(1).__code__
_WINDOW_AROUND = masking_utils.sliding_window_bidirectional_overlay(1).__code__

# Where "sdpa" is their default, these read their mask as booleans without asking for its type.
_BOOLEAN_READERS = ("nemotron_asr_streaming_encoder", "gemma4_audio")

# Each changes the result in one of Transformers' own back ends, and rapt does not serve it.
_UNSERVED_ARGUMENTS = (
    "output_attentions", "head_mask", "layer_head_mask", "indices", "block_indices",
    "cu_seq_lens_q", "cu_seq_lens_k", "cache", "block_table", "k_cache", "v_cache",
    "cache_seqlens", "read_index", "write_index",
)  # fmt: skip


def register(name: str, attend: Callable[..., Any], make_mask: Callable[..., Any]) -> None:
    AttentionInterface.register(name, attend)
    masking_utils.AttentionMaskInterface.register(name, make_mask)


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


def _captured(pattern: Any) -> Any:
    (cell,) = pattern.__closure__
    return cell.cell_contents


def reach_of(pattern: Pattern) -> tuple[int, int] | None:
    """How far to the left and right a query sees, or None if the pattern is no band."""
    if pattern is CAUSAL:
        return OPEN, 0
    if pattern is BIDIRECTIONAL:
        return OPEN, OPEN
    code = getattr(pattern, "__code__", None)
    if code is _WINDOW_BEHIND:
        return _captured(pattern) - 1, OPEN
    if code is _WINDOW_AROUND:
        return _captured(pattern), _captured(pattern)
    if code is not _ALL_OF:
        return None
    left = right = OPEN
    for part in _captured(pattern):
        if (reach := reach_of(part)) is None:
            return None
        left, right = min(left, reach[0]), min(right, reach[1])
    return left, right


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


def defaults_to_eager(config: Any) -> bool:
    return _has_no_sdpa(config.__class__)


def reads_booleans(config: Any) -> bool:
    listed = getattr(config, "model_type", None) in _BOOLEAN_READERS
    return listed and not defaults_to_eager(config)
