"""Loads what a vision-language checkpoint has besides a tokenizer."""

from typing import Any

from transformers import (
    PROCESSOR_MAPPING,
    AutoProcessor,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
    ProcessorMixin,
)

from rollout_grpc.model.loading import Checkpoint, one_line
from rollout_grpc.multimodal.processing import ImageReader
from rollout_grpc.tokenization.tokenizer import NO_VISION, TextCodec


def load_preprocessors(checkpoint: Checkpoint) -> tuple[TextCodec, ImageReader | None]:
    """What reads text, and what reads images. If nothing does, `codec.image_refusal` says why."""
    source, config = checkpoint.source, checkpoint.config
    tokenizer, template = checkpoint.load_tokenizer(), None
    images, refusal = None, NO_VISION
    if checkpoint.has_vision:
        try:
            images, refusal = ImageReader(load_processor(source, config, **checkpoint.options)), ""
        except Exception as error:  # A processor may lack files, packages or an image token.
            refusal = (
                "The server takes no images, since it cannot use the model's processor "
                f"(which needs rollout-grpc[vision]): {one_line(error)}"
            )
        template = None if tokenizer is None else parts_template(checkpoint, tokenizer)
    codec = TextCodec(
        tokenizer,
        model_type=config.model_type,
        chat_template=template,
        image_refusal=refusal,
    )
    return codec, images


def load_processor(source: str, config: PreTrainedConfig, **options: Any) -> Any:
    try:
        return AutoProcessor.from_pretrained(source, **options)
    except (ImportError, OSError, TypeError, ValueError):
        kind: Any = PROCESSOR_MAPPING.get(type(config), None)
        if kind is None or "video_processor" not in kind.get_attributes():
            raise
    return without_video(kind).from_pretrained(
        source, video_processor=None, revision=options.get("revision", "main")
    )


def without_video(kind: Any) -> Any:
    """The processor class, less the part that cannot be loaded without torchvision."""
    attributes = [name for name in kind.get_attributes() if name != "video_processor"]

    class Base(ProcessorMixin):
        @classmethod
        def get_attributes(cls) -> list[str]:
            return [*attributes]

        def __init__(self, *parts: Any, **named: Any) -> None:
            named.pop("video_processor", None)
            initialise: Any = super().__init__
            initialise(*parts[: len(attributes)], **named)

    return type(kind.__name__, (kind, Base), {})


def parts_template(checkpoint: Checkpoint, tokenizer: PreTrainedTokenizerBase) -> str | None:
    """The checkpoint's chat template, if it takes a message's content as a list of parts."""
    try:
        saved = ProcessorMixin.get_processor_dict(checkpoint.source, revision=checkpoint.revision)
        template = saved[0].get("chat_template")
    except OSError:
        template = None
    template = checkpoint.chat_template or template or tokenizer.chat_template
    template = template.get("default") if isinstance(template, dict) else template
    chat: Any = [{"role": "user", "content": [{"type": "text", "text": "one\ntwo"}]}]
    try:
        text = tokenizer.apply_chat_template(chat, chat_template=template, tokenize=False)
    except Exception:  # A template is a program, and may raise anything.
        return None
    return str(template) if "one\ntwo" in text else None
