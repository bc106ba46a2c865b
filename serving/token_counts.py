"""Answers the routes that need the tokenizer alone. They take llama-server's fields and vLLM's."""

from drafthead.serving.protocol import ApiError, ChatBody, Fields, Json, TokenIds
from drafthead.serving.requests import prompt_of, refusing
from drafthead.serving.served_model import ServedModel
from drafthead.targets.chat.template import Template


class TokenizeBody(Fields):
    content: str | None = None  # llama-server's name, with which special tokens are not added
    prompt: str | None = None  # vLLM's, with which they are
    add_special: bool | None = None
    add_special_tokens: bool | None = None


class DetokenizeBody(Fields):
    tokens: TokenIds


def tokenize_body(given: Json) -> TokenizeBody | ChatBody:
    if len(given.keys() & {"content", "prompt", "messages"}) != 1:
        raise ApiError(400, "give one of content, prompt and messages, and only one.", "content")
    return ChatBody.parse(given) if "messages" in given else TokenizeBody.parse(given)


def tokenize(model: ServedModel, body: TokenizeBody | ChatBody) -> Json:
    if isinstance(body, ChatBody):
        tokens = prompt_of(model, body).tokens
    else:
        flags = (body.add_special, body.add_special_tokens, body.content is None)
        with refusing("prompt" if body.content is None else "content"):
            special_tokens = next(flag for flag in flags if flag is not None)
            tokens = Template(model.target).plain(body.content or body.prompt or "", special_tokens)
    return {"tokens": tokens, "count": len(tokens), "max_model_len": model.max_length}


def detokenize(model: ServedModel, body: DetokenizeBody) -> Json:
    target = model.target
    with refusing("tokens"):
        tokens = Template(target).encode(body.tokens) if body.tokens else []
    text = target.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
    return {"content": text, "prompt": text}


def count_tokens(model: ServedModel, body: ChatBody) -> Json:
    return {"input_tokens": len(prompt_of(model, body).tokens)}
