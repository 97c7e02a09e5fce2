"""Captures a loader's copies, and credits each to the parameter whose `weight_loader` made it."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from ._types import CaptureResult, RecordedCopy, UnsupportedReshard

Manifest = Iterable[tuple[str, Any, Sequence[int]]]
Loader = Callable[..., Any] | None


def build_lazy_weights(manifest: Manifest) -> dict[str, Any]:
    from ..._lazy import Recorder, placeholders

    return placeholders(manifest, Recorder(UnsupportedReshard))


def convert_source_weights(convert_native_to_hf: Loader, manifest: Manifest) -> dict[str, Any]:
    from ..._lazy import LazyWeight

    weights = build_lazy_weights(manifest)
    converted = weights if convert_native_to_hf is None else dict(convert_native_to_hf(weights))
    if made := [name for name, weight in converted.items() if not isinstance(weight, LazyWeight)]:
        raise UnsupportedReshard(
            f"the conversion makes {made[0]!r} from something other than a published tensor"
        )
    return converted


def capture_geometry(model: Any, manifest: Manifest, default_weight_loader: Loader = None) -> CaptureResult:
    return capture_weights(model, build_lazy_weights(manifest), default_weight_loader)


def capture_weights(
    model: Any, weights: Mapping[str, Any], default_weight_loader: Loader = None
) -> CaptureResult:
    from ..._lazy import LazyWeight, run_loader

    recorders = {id(w.recorder): w.recorder for w in weights.values() if isinstance(w, LazyWeight)}
    if len(recorders) > 1 or not all(isinstance(weight, LazyWeight) for weight in weights.values()):
        raise ValueError("the weights must all come from one call of build_lazy_weights")
    result = CaptureResult()
    if not weights:
        return result
    [recorder] = recorders.values()

    def record(items: Iterable[tuple[str, Any]]) -> None:
        recorder.copies.clear()
        run_loader(model.load_weights, items)
        for copy in recorder.copies:
            if copy.loader is None:
                result.unattributed += 1
                continue
            place = (
                copy.target.storage_offset(),
                tuple(copy.target.shape),
                copy.target.stride(),
                copy.target.dtype,
            )
            result.copies.append(RecordedCopy(copy.source, copy.calls, copy.loader, *place))

    with _crediting(model, recorder, default_weight_loader):
        try:
            record(weights.items())
        except UnsupportedReshard:
            for name, weight in weights.items():
                try:
                    record([(name, weight)])
                except UnsupportedReshard as error:
                    result.unsupported_reasons.setdefault(weight.source, str(error))
    result.unsupported = list(result.unsupported_reasons)
    return result


@contextlib.contextmanager
def _crediting(model: Any, recorder: Any, default: Loader) -> Iterator[None]:
    def wrap(name: str, loader: Callable[..., Any]) -> Callable[..., Any]:
        def load(*args: Any, **kwargs: Any) -> Any:
            outer, recorder.loader = recorder.loader, name
            try:
                return loader(*args, **kwargs)
            finally:
                recorder.loader = outer

        return load

    with contextlib.ExitStack() as restore:
        for name, parameter in model.named_parameters():
            own = getattr(parameter, "weight_loader", None)
            if loader := own or default:
                had_one = hasattr(parameter, "weight_loader")
                parameter.weight_loader = wrap(name, loader)
                if had_one:
                    restore.callback(setattr, parameter, "weight_loader", own)
                else:
                    restore.callback(delattr, parameter, "weight_loader")
        yield
