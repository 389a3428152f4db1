"""Short chats that a served release must answer, and what it answered."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, JsonValue, PositiveInt

from cluster.documents import Value


def _inline(url: str) -> str:
    if not url.startswith("data:"):
        raise ValueError("give the media itself, as a data: URL, so that the check fetches nothing")
    return url


class InlineMedia(Value):
    url: Annotated[str, AfterValidator(_inline)]


class Audio(Value):
    data: str  # In base64.
    format: str


class TextPart(Value):
    type: Literal["text"]
    text: str


class ImagePart(Value):
    type: Literal["image_url"]
    image_url: InlineMedia


class VideoPart(Value):
    type: Literal["video_url"]
    video_url: InlineMedia


class AudioPart(Value):
    type: Literal["input_audio"]
    input_audio: Audio


Part = Annotated[TextPart | ImagePart | VideoPart | AudioPart, Field(discriminator="type")]


class Message(Value):
    role: Literal["system", "user", "assistant"]
    content: str | tuple[Part, ...]


class Canary(Value):
    messages: tuple[Message, ...] = Field(min_length=1)
    expect: str | None = Field(None, min_length=1)  # The answer must hold this, in any case.
    max_tokens: PositiveInt = 64
    chat_template_kwargs: dict[str, JsonValue] | None = None

    def request(self) -> dict[str, Any]:
        """The body for /v1/chat/completions. It overrides the sampling of generation_config.json."""
        greedy = {"temperature": 0, "repetition_penalty": 1.0}
        return self.model_dump(mode="json", exclude={"expect"}, exclude_none=True) | greedy

    def is_met_by(self, answer: "Answer") -> bool:
        return answer.refusal is None and (self.expect or "").casefold() in answer.text.casefold()


class Answer(Value):
    text: str = ""
    stopped: bool = False  # By itself, before max_tokens.
    tokens: int = 0
    refusal: str | None = None  # Why the server would not take the request.
