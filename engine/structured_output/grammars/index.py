"""Builds llguidance's index of the vocabulary, which is a trie of the tokens' bytes."""

from pathlib import Path

from llguidance import LLTokenizer, TokenizerWrapper

from pagemill.engine.checkpoint.vocabulary import byte_reader, read_tokenizer


def index_vocabulary(folder: Path, size: int) -> LLTokenizer | None:
    """Builds the index, or returns None if the folder has no tokenizer.

    Only tokens marked special are hidden from grammars, so `<tool_call>` is matched as the text that it spells.
    """
    tokenizer = read_tokenizer(folder)
    if tokenizer is None:
        return None
    tokenizer.encode_special_tokens = True
    encode, bytes_of = tokenizer.encode, byte_reader(tokenizer)
    added = tokenizer.get_added_tokens_decoder()
    # Each request has its own stop tokens, so llguidance gets an end token that lies beyond the mask.
    spellings = [*map(bytes_of, range(size)), b"<end>"]

    class Vocabulary:
        tokens = spellings
        eos_token_id, bos_token_id = size, None
        special_token_ids = (*(number for number, token in added.items() if token.special and number < size), size)

        def __call__(self, text: str) -> list[int]:
            """Tokenises text that a grammar forces. If the tokenizer alters the text, single bytes are used instead."""
            ids = encode(text, add_special_tokens=False).ids
            if b"".join(map(bytes_of, ids)) == text.encode():
                return ids
            return [single_bytes[byte] for byte in text.encode() if byte in single_bytes]

    single_bytes = {spelling[0]: token for token, spelling in enumerate(spellings) if len(spelling) == 1}
    index = LLTokenizer(TokenizerWrapper(Vocabulary()))
    spellings.clear()  # The index has its own copy, and every worker would inherit this one.
    return index
